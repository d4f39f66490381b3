#include "daemon/runtime/dispatch/staging.h"

#include <string.h>

#define ALIGNMENT 256
#define CACHE_LINE 64

static uint64_t aligned(uint64_t bytes) {
    return (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
}

static uint64_t part_bytes(enum hold_part part, uint64_t bytes) {
    return part == HOLD_FAULTS ? bytes : aligned(bytes);
}

/* A parcel keeps the alignment that it was planned for, wherever it goes. */
static uint64_t parcel_lead(const struct parcel *parcel) {
    return parcel->offset % ALIGNMENT;
}

static enum hold_part parcel_part(const struct parcel *parcel, const struct hold *hold,
                                  bool is_output) {
    if (!parcel->host || parcel->bytes >= hold->large_bytes)
        return HOLD_REST;
    return is_output ? HOLD_DOWN : HOLD_UP;
}

void room_add_bytes(struct room *room, enum hold_part part, uint64_t bytes) {
    room->bytes[part] += part_bytes(part, bytes);
}

void room_add_parcel(struct room *room, const struct hold *hold, const struct parcel *parcel,
                     bool is_output) {
    room_add_bytes(room, parcel_part(parcel, hold, is_output), parcel_lead(parcel) + parcel->bytes);
    room->parcel_count++;
}

uint64_t room_in_likeness(const struct room *room) {
    return room->bytes[HOLD_UP] + aligned(room->bytes[HOLD_FAULTS]) + room->bytes[HOLD_DOWN];
}

uint64_t room_in_all(const struct room *room) {
    return room_in_likeness(room) + room->bytes[HOLD_REST];
}

bool hold_reserve(struct hold *hold, const struct room *room) {
    size_t each = 2 * sizeof(struct transfer) + sizeof(struct delivery);
    return buffer_reserve(&hold->lists, (room->parcel_count + 1) * each);
}

void hold_start(struct hold *hold, const struct room *room, struct memory *memory, char *likeness) {
    hold->memory = memory;
    hold->likeness = likeness;
    for (uint64_t part = 0, at = 0; part < HOLD_PART_COUNT; at += aligned(room->bytes[part++]))
        hold->begins[part] = hold->ends[part] = at;
    hold->before = (struct transfer *)hold->lists.data;
    hold->after = hold->before + room->parcel_count + 1;
    hold->deliveries = (struct delivery *)(hold->after + room->parcel_count + 1);
    hold->before_count = hold->after_count = hold->delivery_count = 0;
}

uint64_t hold_take(struct hold *hold, enum hold_part part, uint64_t bytes) {
    uint64_t offset = hold->ends[part];
    hold->ends[part] += part_bytes(part, bytes);
    return offset;
}

struct place hold_take_fault_word(struct hold *hold) {
    uint64_t offset = hold_take(hold, HOLD_FAULTS, sizeof(uint32_t));
    memset(hold->likeness + offset, 0, sizeof(uint32_t));
    return (struct place){.memory = hold->memory, .offset = (int64_t)(offset / sizeof(uint32_t))};
}

static struct transfer hold_transfer_of(const struct hold *hold, const struct parcel *parcel,
                                        uint64_t offset, bool is_output) {
    struct transfer transfer =
        parcel_transfer(parcel, is_output ? TRANSFER_DOWNLOAD : TRANSFER_UPLOAD);
    if (!parcel->host) {
        transfer.kind = TRANSFER_COPY;
        transfer.source = is_output ? hold->memory : parcel->memory;
        transfer.source_offset = is_output ? offset : parcel->offset;
    }
    if (parcel->host || !is_output) {
        transfer.memory = hold->memory;
        transfer.offset = offset;
    }
    return transfer;
}

struct place hold_take_parcel(struct hold *hold, const struct job *job, const struct parcel *parcel,
                              bool is_output) {
    enum hold_part part = parcel_part(parcel, hold, is_output);
    uint64_t lead = parcel_lead(parcel),
             offset = hold_take(hold, part, lead + parcel->bytes) + lead;
    if (part == HOLD_UP)
        memcpy(hold->likeness + offset, parcel->host, parcel->bytes);
    else if (part == HOLD_DOWN)
        hold->deliveries[hold->delivery_count++] = (struct delivery){
            .job = job, .host = parcel->host, .offset = offset, .bytes = parcel->bytes};
    else if (is_output)
        hold->after[hold->after_count++] = hold_transfer_of(hold, parcel, offset, true);
    else
        hold->before[hold->before_count++] = hold_transfer_of(hold, parcel, offset, false);
    return parcel_place(parcel, hold->memory, offset);
}

/* Of a part and the next. It has no bytes if both are empty. */
static struct transfer hold_transfer_from(const struct hold *hold, enum hold_part first,
                                          enum transfer_kind kind) {
    enum hold_part second = first + 1;
    uint64_t begin = hold->begins[hold->ends[first] > hold->begins[first] ? first : second];
    uint64_t end = hold->ends[hold->ends[second] > hold->begins[second] ? second : first];
    return (struct transfer){.kind = kind,
                             .memory = hold->memory,
                             .offset = begin,
                             .bytes = end > begin ? end - begin : 0,
                             .host = hold->likeness + begin,
                             .pinned = true};
}

void hold_close(struct hold *hold) {
    struct transfer up = hold_transfer_from(hold, HOLD_UP, TRANSFER_UPLOAD);
    struct transfer down = hold_transfer_from(hold, HOLD_FAULTS, TRANSFER_DOWNLOAD);
    if (up.bytes > 0)
        hold->before[hold->before_count++] = up;
    if (down.bytes > 0)
        hold->after[hold->after_count++] = down;
}

/* Rewrites a byte of each line as it is. */
void hold_claim_outputs(const struct hold *hold) {
    for (size_t i = 0; i < hold->delivery_count; i++) {
        volatile char *bytes = hold->deliveries[i].host;
        for (uint64_t at = 0; at < hold->deliveries[i].bytes; at += CACHE_LINE)
            bytes[at] = bytes[at];
    }
}

bool job_suits_holds(const struct job *job) {
    return job->routine && job->before_count + job->after_count == 0 &&
           job->upload_count + job->download_count == job->parcel_count;
}

struct place parcel_place(const struct parcel *parcel, struct memory *memory, uint64_t offset) {
    return (struct place){.memory = memory,
                          .offset =
                              (int64_t)((offset + parcel->first_element) / parcel->element_size)};
}

void job_stage_alone(struct job *job) {
    for (size_t i = 0; i < job->parcel_count; i++) {
        const struct parcel *parcel = &job->parcels[i];
        if (parcel->place)
            *parcel->place = parcel_place(parcel, parcel->memory, parcel->offset);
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
