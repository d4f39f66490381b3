#include "daemon/runtime/dispatch/staging.h"

#include <string.h>

#define ALIGNMENT 256
#define CACHE_LINE 64

bool job_suits_holds(const struct job *job) {
    return job->routine && job->before_count + job->after_count == 0 &&
           job->upload_count + job->download_count == job->parcel_count;
}

/* A parcel keeps the alignment that it was planned for, wherever it goes. */
static uint64_t parcel_lead(const struct parcel *parcel) {
    return parcel->offset % ALIGNMENT;
}

static uint64_t parcel_room(const struct parcel *parcel) {
    return (parcel_lead(parcel) + parcel->bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
}

uint64_t job_upload_room(const struct job *job) {
    uint64_t room = 0;
    for (size_t i = 0; i < job->upload_count; i++)
        room += parcel_room(&job->parcels[i]);
    return room;
}

uint64_t job_download_room(const struct job *job) {
    uint64_t room = 0;
    for (size_t i = 0; i < job->download_count; i++)
        room += parcel_room(&job_downloads(job)[i]);
    return room;
}

static void parcel_stage(struct parcel *parcel, struct memory *memory, uint64_t offset) {
    parcel->memory = memory;
    parcel->offset = offset;
    if (parcel->place)
        *parcel->place = (struct place){
            .memory = memory,
            .offset = (int64_t)((offset + parcel->first_element) / parcel->element_size)};
}

void job_stage_alone(struct job *job) {
    for (size_t i = 0; i < job->parcel_count; i++)
        parcel_stage(&job->parcels[i], job->parcels[i].memory, job->parcels[i].offset);
}

void job_stage_in_holds(struct job *job, struct hold *up, struct hold *down) {
    for (size_t i = 0; i < job->parcel_count; i++) {
        struct parcel *parcel = &job->parcels[i];
        struct hold *hold = i < job->upload_count ? up : down;
        parcel_stage(parcel, hold->memory, hold->begin + hold->bytes + parcel_lead(parcel));
        hold->bytes += parcel_room(parcel);
        if (i < job->upload_count)
            memcpy(hold->host + parcel->offset, parcel->host, parcel->bytes);
    }
}

/* Rewrites a byte of each line as it is. */
void job_claim_outputs(const struct job *job) {
    for (size_t i = 0; i < job->download_count; i++) {
        const struct parcel *parcel = &job_downloads(job)[i];
        volatile char *bytes = parcel->host;
        for (uint64_t at = 0; at < parcel->bytes; at += CACHE_LINE)
            bytes[at] = bytes[at];
    }
}

void job_unload(const struct job *job, const char *host) {
    for (size_t i = 0; i < job->download_count; i++) {
        const struct parcel *parcel = &job_downloads(job)[i];
        memcpy(parcel->host, host + parcel->offset, parcel->bytes);
    }
}

struct transfer parcel_transfer(const struct parcel *parcel, enum transfer_kind kind) {
    return (struct transfer){.kind = kind,
                             .memory = parcel->memory,
                             .offset = parcel->offset,
                             .bytes = parcel->bytes,
                             .host = parcel->host,
                             .pinned = parcel->pinned};
}

struct transfer hold_transfer(const struct hold *hold, enum transfer_kind kind) {
    return (struct transfer){.kind = kind,
                             .memory = hold->memory,
                             .offset = hold->begin,
                             .bytes = hold->bytes,
                             .host = hold->host + hold->begin};
}
