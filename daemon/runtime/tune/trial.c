#include "daemon/runtime/tune/trial.h"

#include "daemon/base/allocate.h"
#include "proto/dtype.h"

#include <math.h>
#include <string.h>

#define PATTERN_LENGTH 65521 /* a prime, so that no two rows of a tensor come out alike */
#define CHUNK_BYTES (4 * MIB)

struct trial {
    const struct engine *engine;
    struct stream *stream;
    struct quota *quota;
    const struct plan *plan;
    const struct unit *unit;
    struct place *places;
    struct memory **references; /* by access, for those that write */
    struct memory *sweep;       /* cleared before a timing, to push all else out of the cache */
    char *chunks;               /* two of CHUNK_BYTES */
};

/* How many elements come before the first, with its alignment as the plan was told. */
static int64_t buffer_lead(const struct plan_buffer *buffer) {
    int64_t vector = 16 / (int64_t)dtype_size(buffer->dtype);
    return (vector - 1 - buffer->lowest.at_hand) / vector * vector + buffer->unaligned;
}

static uint64_t buffer_room(const struct plan_buffer *buffer) {
    return (uint64_t)(buffer_lead(buffer) + buffer->highest.at_hand + 1) *
           dtype_size(buffer->dtype);
}

/* Wide integers that may be indices are zero. A job's own tensors are none, unless they are
 * checked. */
static union element made_up_element(const struct plan *plan, const struct plan_buffer *buffer,
                                     uint64_t *state) {
    enum gpufuse_dtype dtype = buffer->dtype;
    bool is_bound = buffer->role == BUFFER_INPUT || buffer->role == BUFFER_OUTPUT;
    bool may_index = dtype_size(dtype) > 2 && (plan->may_fault || !is_bound);
    *state = *state * 6364136223846793005U + 1442695040888963407U;
    uint32_t bits = (uint32_t)(*state >> 32);
    if (dtype_is_float(dtype))
        return (union element){.real = bits / 2147483648.0 - 1};
    if (dtype == GPUFUSE_BOOL)
        return (union element){.integer = bits >> 31};
    return (union element){.integer = may_index ? 0 : bits >> 25};
}

/* Uploads a pattern, and has the device double it until the buffer is full. */
static bool trial_fill(struct trial *trial, size_t index, struct gpufuse_error *error) {
    const struct plan_buffer *buffer = &trial->plan->buffers[index];
    struct memory *memory = trial->places[PLACE_BUFFERS + index].memory;
    uint64_t room = buffer_room(buffer), size = dtype_size(buffer->dtype), state = index + 1;
    struct transfer transfers[64] = {
        {.kind = TRANSFER_UPLOAD, .memory = memory, .bytes = room, .host = (void *)buffer->data}};
    if (buffer->role != BUFFER_TABLE) {
        uint64_t length = room / size < PATTERN_LENGTH ? room / size : PATTERN_LENGTH;
        for (size_t i = 0; i < length; i++)
            element_store(buffer->dtype, trial->chunks, i,
                          made_up_element(trial->plan, buffer, &state));
        transfers[0].host = trial->chunks;
        transfers[0].bytes = length * size;
    }
    struct job job = {.stream = trial->stream, .before = transfers, .before_count = 1};
    for (uint64_t full = transfers[0].bytes; full < room; full *= 2)
        transfers[job.before_count++] =
            (struct transfer){.kind = TRANSFER_COPY,
                              .memory = memory,
                              .offset = full,
                              .bytes = room - full < full ? room - full : full,
                              .source = memory};
    return scheduler_run(trial->engine->scheduler, &job, NULL, error);
}

static struct memory *trial_allocate(struct trial *trial, uint64_t bytes,
                                     struct gpufuse_error *error) {
    struct allocator *allocator = trial->engine->allocator;
    /* What no one asked for must not crowd out what they do. */
    if (!trial->quota && bytes > allocator_spare_bytes(allocator) / 4) {
        error_set(error, GPUFUSE_ERROR_MEMORY, "there is too little device memory to spare");
        return NULL;
    }
    return memory_allocate(allocator, trial->quota, bytes, error);
}

static bool trial_add_access(struct trial *trial, size_t access, struct gpufuse_error *error) {
    size_t index = trial->unit->accesses[access].buffer;
    const struct plan_buffer *buffer = &trial->plan->buffers[index];
    struct place *place = &trial->places[PLACE_BUFFERS + index];
    if (trial->unit->accesses[access].writes &&
        !(trial->references[access] = trial_allocate(trial, buffer_room(buffer), error)))
        return false;
    if (place->memory)
        return true;
    *place = (struct place){.memory = trial_allocate(trial, buffer_room(buffer), error),
                            .offset = buffer_lead(buffer)};
    return place->memory && trial_fill(trial, index, error);
}

/* NVIDIA reports the size of its first-level caches, so on a GPU this goes by none. */
static uint64_t sweep_bytes(const struct device *device) {
    uint64_t most = device->is_cpu ? 16 * MIB : device->is_simulator ? KIB : 128 * MIB;
    uint64_t wanted = device->is_cpu ? 2 * device->cache_bytes + KIB : device->memory_bytes / 64;
    return wanted < most ? wanted : most;
}

struct trial *trial_create(const struct engine *engine, struct stream *stream, struct quota *quota,
                           const struct plan *plan, const struct unit *unit,
                           struct gpufuse_error *error) {
    struct trial *trial = allocate(1, sizeof *trial, error);
    if (!trial)
        return NULL;
    *trial = (struct trial){
        .engine = engine,
        .stream = stream,
        .quota = quota,
        .plan = plan,
        .unit = unit,
        .places = allocate(PLACE_BUFFERS + plan->buffer_count, sizeof *trial->places, error),
        .references = allocate(unit->access_count, sizeof *trial->references, error),
        .chunks = allocate(2, CHUNK_BYTES, error),
    };
    bool ready = trial->places && trial->references && trial->chunks;
    if (ready && plan->may_fault)
        ready = (trial->places[PLACE_FAULT].memory = trial_allocate(trial, 4, error)) != NULL;
    for (size_t i = 0; ready && i < unit->access_count; i++)
        ready = trial_add_access(trial, i, error);
    if (!ready) {
        trial_free(trial);
        return NULL;
    }
    trial->sweep = trial_allocate(trial, sweep_bytes(engine->device), NULL); /* if there is room */
    return trial;
}

void trial_free(struct trial *trial) {
    if (!trial)
        return;
    for (size_t i = 0; trial->places && i < PLACE_BUFFERS + trial->plan->buffer_count; i++)
        memory_release(trial->places[i].memory);
    for (size_t i = 0; trial->references && i < trial->unit->access_count; i++)
        memory_release(trial->references[i]);
    memory_release(trial->sweep);
    free(trial->places);
    free(trial->references);
    free(trial->chunks);
    free(trial);
}

bool trial_time(struct trial *trial, struct launcher *launcher, double *microseconds,
                struct gpufuse_error *error) {
    struct memory **scratch = &trial->places[PLACE_SCRATCH].memory;
    uint64_t scratch_bytes = launcher->scratch_bytes.at_hand;
    if (scratch_bytes > (*scratch ? (*scratch)->bytes : 0)) {
        memory_release(*scratch);
        if (!(*scratch = trial_allocate(trial, scratch_bytes, error)))
            return false;
    }
    struct transfer sweep = {.kind = TRANSFER_CLEAR,
                             .memory = trial->sweep,
                             .bytes = sweep_bytes(trial->engine->device)};
    struct job job = {.stream = trial->stream,
                      .before = &sweep,
                      .before_count = trial->sweep != NULL,
                      .routine = routine_create(trial->engine->errands, &launcher, 1, error),
                      .places = trial->places,
                      .timed = true};
    int64_t time = 0;
    bool ran = job.routine && scheduler_run(trial->engine->scheduler, &job, &time, error);
    routine_release(job.routine);
    *microseconds = (double)time / 1000;
    return ran;
}

/* From the same start each time, so that what a kernel fails to write shows. */
static bool trial_run_afresh(struct trial *trial, struct launcher *launcher,
                             struct gpufuse_error *error) {
    for (size_t i = 0; i < trial->unit->access_count; i++)
        if (trial->references[i] && !trial_fill(trial, trial->unit->accesses[i].buffer, error))
            return false;
    double time;
    return trial_time(trial, launcher, &time, error);
}

bool trial_set_reference(struct trial *trial, struct launcher *launcher,
                         struct gpufuse_error *error) {
    bool kept = trial_run_afresh(trial, launcher, error);
    for (size_t i = 0; kept && i < trial->unit->access_count; i++) {
        size_t index = trial->unit->accesses[i].buffer;
        struct transfer copy = {.kind = TRANSFER_COPY,
                                .memory = trial->references[i],
                                .bytes = buffer_room(&trial->plan->buffers[index]),
                                .source = trial->places[PLACE_BUFFERS + index].memory};
        if (copy.memory)
            kept = scheduler_transfer(trial->engine->scheduler, trial->stream, &copy, error);
    }
    return kept;
}

/* Sums taken in another order differ in proportion to their terms, not to their results: so the
 * allowance goes by the elements' usual size as well as by each one's own. */
static bool elements_agree(enum gpufuse_dtype dtype, double tolerance, const char *expected,
                           const char *found, size_t count) {
    size_t size = dtype_size(dtype), sampled = 0;
    double total = 0;
    for (size_t i = 0; i < count; i += 1 + count / 4096) {
        double value = element_load(dtype, expected, i).real;
        total += isfinite(value) ? fabs(value) : 0;
        sampled += isfinite(value) != 0;
    }
    double usual = sampled ? total / (double)sampled : 0;
    for (size_t i = 0; i < count; i++) {
        if (memcmp(expected + i * size, found + i * size, size) == 0)
            continue;
        double a = element_load(dtype, expected, i).real, b = element_load(dtype, found, i).real;
        bool close = isfinite(a) && fabs(a - b) <= tolerance * (fabs(a) + usual);
        if (!close && !(isnan(a) && isnan(b)))
            return false;
    }
    return true;
}

static bool trial_chunks_agree(const struct trial *trial, enum gpufuse_dtype dtype, size_t bytes) {
    const struct graph *graph = trial->plan->graph;
    const char *expected = trial->chunks, *found = trial->chunks + CHUNK_BYTES;
    if (memcmp(expected, found, bytes) == 0)
        return true;
    if (graph->reproducible || !dtype_is_float(dtype))
        return false;
    bool rounded = dtype == GPUFUSE_F16 || graph->precision != PRECISION_FULL;
    double tolerance = dtype == GPUFUSE_BF16 ? 0x1p-6 : rounded ? 0x1p-8 : 0x1p-12;
    return elements_agree(dtype, tolerance, expected, found, bytes / dtype_size(dtype));
}

static bool trial_compare(struct trial *trial, size_t access, struct gpufuse_error *error) {
    size_t index = trial->unit->accesses[access].buffer;
    const struct plan_buffer *buffer = &trial->plan->buffers[index];
    struct memory *written = trial->places[PLACE_BUFFERS + index].memory;
    for (uint64_t at = 0, room = buffer_room(buffer); at < room; at += CHUNK_BYTES) {
        uint64_t bytes = room - at < CHUNK_BYTES ? room - at : CHUNK_BYTES;
        struct transfer downloads[] = {{.kind = TRANSFER_DOWNLOAD,
                                        .memory = trial->references[access],
                                        .offset = at,
                                        .bytes = bytes,
                                        .host = trial->chunks},
                                       {.kind = TRANSFER_DOWNLOAD,
                                        .memory = written,
                                        .offset = at,
                                        .bytes = bytes,
                                        .host = trial->chunks + CHUNK_BYTES}};
        struct job job = {.stream = trial->stream, .before = downloads, .before_count = 2};
        if (!scheduler_run(trial->engine->scheduler, &job, NULL, error))
            return false;
        if (!trial_chunks_agree(trial, buffer->dtype, bytes))
            return error_set(error, GPUFUSE_ERROR_DEVICE, "it disagrees with the general kernel");
    }
    return true;
}

bool trial_check(struct trial *trial, struct launcher *launcher, struct gpufuse_error *error) {
    bool agrees = trial_run_afresh(trial, launcher, error);
    for (size_t i = 0; agrees && i < trial->unit->access_count; i++)
        agrees = !trial->references[i] || trial_compare(trial, i, error);
    return agrees;
}
