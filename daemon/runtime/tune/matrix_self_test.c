#include "daemon/runtime/tune/matrix_self_test.h"

#include "daemon/base/allocate.h"
#include "daemon/base/log.h"
#include "daemon/graph/primitives/scalar.h"
#include "daemon/runtime/models/model.h"
#include "proto/dtype.h"

#include <string.h>

#define SIDE 256
#define ELEMENTS (SIDE * SIDE)

static const char *const step_names[] = {"portable", "mma", "wgmma"};

const char *matrix_step_name(enum matrix_step step) {
    return step_names[step];
}

bool matrix_step_parse(const char *name, enum matrix_step *step) {
    for (*step = MATRIX_PORTABLE; *step <= MATRIX_WGMMA; (*step)++)
        if (strcmp(name, step_names[*step]) == 0)
            return true;
    return false;
}

struct proof {
    const struct engine *engine;
    struct share share;
    struct stream stream;
    struct plan *plan;
    struct place *places;
    enum gpufuse_dtype dtype;       /* of the factors */
    uint64_t matrices[3][ELEMENTS]; /* the two factors, and the device's product */
};

/* Any byte; or a whole number from -2 to 2, so that every sum is exact in f16, in any order. */
static int factor_element(enum gpufuse_dtype dtype, size_t factor, size_t index) {
    uint64_t bits = (factor * ELEMENTS + index + 1) * 0x9e3779b97f4a7c15U;
    int span = dtype == GPUFUSE_I8 ? 256 : 5;
    return (int)((bits ^ bits >> 29) * 0xbf58476d1ce4e5b9U >> 32 & 0xffff) % span - span / 2;
}

static enum gpufuse_dtype product_dtype(const struct proof *proof) {
    return proof->dtype == GPUFUSE_I8 ? GPUFUSE_I32 : proof->dtype;
}

static bool product_is_right(const struct proof *proof) {
    enum gpufuse_dtype dtype = product_dtype(proof);
    for (size_t i = 0; i < ELEMENTS; i++) {
        int sum = 0;
        for (size_t k = 0; k < SIDE; k++)
            sum += factor_element(proof->dtype, 0, i / SIDE * SIDE + k) *
                   factor_element(proof->dtype, 1, k * SIDE + i % SIDE);
        if (element_real(dtype, element_load(dtype, proof->matrices[2], i)) != sum)
            return false;
    }
    return true;
}

static bool proof_run_unit(struct proof *proof, const struct unit *unit,
                           struct gpufuse_error *error) {
    const struct engine *engine = proof->engine;
    struct schedule schedule = schedule_default(proof->plan, unit);
    struct launcher *launcher =
        launcher_start(engine->programs, proof->plan, unit, &schedule, TIER_GENERAL,
                       URGENCY_CANDIDATE, proof->stream.origin, error);
    struct memory **scratch = &proof->places[PLACE_SCRATCH].memory;
    struct job job = {.stream = &proof->stream, .places = proof->places};
    memory_release(*scratch);
    *scratch =
        launcher ? memory_allocate(engine->allocator, NULL, launcher->scratch_bytes.at_hand, error)
                 : NULL;
    bool ran = *scratch && launcher_finish(launcher, error) &&
               (job.routine = routine_create(engine->errands, &launcher, 1, error)) &&
               scheduler_run(engine->scheduler, &job, NULL, error);
    routine_release(job.routine);
    launcher_release(launcher);
    return ran;
}

static bool proof_run(struct proof *proof, struct gpufuse_error *error) {
    const struct engine *engine = proof->engine;
    const struct plan *plan = proof->plan;
    struct transfer download = {.kind = TRANSFER_DOWNLOAD,
                                .bytes = dtype_bytes(product_dtype(proof), (size_t)ELEMENTS),
                                .host = proof->matrices[2]};
    for (size_t i = 0; i < plan->buffer_count; i++) {
        const struct plan_buffer *buffer = &plan->buffers[i];
        struct transfer start = {.kind = TRANSFER_UPLOAD,
                                 .bytes = buffer->count.at_hand * dtype_size(buffer->dtype)};
        start.host =
            buffer->role == BUFFER_INPUT ? proof->matrices[buffer->port] : (void *)buffer->data;
        start.kind = start.host ? TRANSFER_UPLOAD : TRANSFER_CLEAR;
        start.memory = proof->places[PLACE_BUFFERS + i].memory =
            memory_allocate(engine->allocator, NULL, start.bytes, error);
        if (!start.memory || !scheduler_transfer(engine->scheduler, &proof->stream, &start, error))
            return false;
        if (buffer->role == BUFFER_OUTPUT)
            download.memory = start.memory;
    }
    for (size_t i = 0; i < plan->unit_count; i++)
        if (!proof_run_unit(proof, &plan->units[i], error))
            return false;
    return scheduler_transfer(engine->scheduler, &proof->stream, &download, error) &&
           (product_is_right(proof) ||
            error_set(error, GPUFUSE_ERROR_DEVICE, "its product is wrong"));
}

/* Running out of memory says nothing of the step, so it is not remembered. */
static bool proof_decide(struct proof *proof, const char *name, struct gpufuse_error *error) {
    const struct plan *plan = proof->plan;
    const struct engine *engine = proof->engine;
    struct key key;
    bool passed;
    if (!family_key(engine->device, plan, &plan->units[plan->unit_count - 1], &key, error))
        return false;
    if (cache_find_proof(engine->cache, &key, &passed))
        return passed || error_set(error, GPUFUSE_ERROR_DEVICE, "it failed before, on this driver");
    size_t count = PLACE_BUFFERS + plan->buffer_count;
    if (!(proof->places = allocate(count, sizeof *proof->places, error)))
        return false;
    passed = proof_run(proof, error);
    if (passed || error->code == GPUFUSE_ERROR_DEVICE)
        cache_store_proof(engine->cache, &key, name, passed);
    for (size_t i = 0; i < count; i++)
        memory_release(proof->places[i].memory);
    free(proof->places);
    return passed;
}

static bool target_passes(const struct engine *engine, struct target target, const char *name,
                          enum gpufuse_dtype dtype, struct gpufuse_error *error) {
    struct binding factor = {.dtype = dtype, .shape = {.rank = 2, .dims = {SIDE, SIDE}}};
    struct plan_request request = {.target = &target, .inputs = (struct binding[]){factor, factor}};
    struct graph *graph =
        graph_of_operator(dtype == GPUFUSE_I8 ? "MatMulInteger" : "MatMul", 2, dtype, 2, error);
    struct proof *proof = graph ? allocate(1, sizeof *proof, error) : NULL;
    bool passed = proof && (proof->plan = plan_build(graph, &request, error));
    if (passed) {
        proof->engine = engine;
        proof->dtype = dtype;
        proof->stream = (struct stream){.kind = STREAM_CHORES, .share = &proof->share};
        for (size_t factor_index = 0; factor_index < 2; factor_index++)
            for (size_t i = 0; i < ELEMENTS; i++)
                element_store(dtype, proof->matrices[factor_index], i,
                              element_of(dtype, factor_element(dtype, factor_index, i)));
        passed = proof_decide(proof, name, error);
        plan_free(proof->plan);
    }
    free(proof);
    if (graph)
        graph_free(graph);
    return passed;
}

static bool matrix_self_test_step(const struct engine *engine, enum matrix_step step,
                                  struct gpufuse_error *error) {
    struct target target = engine->device->target;
    target.matrix = step;
    target.has_copy_engine = false;
    return target_passes(engine, target, matrix_step_name(step), GPUFUSE_F16, error);
}

/* With one compute unit, the product is one work-group that stays for several tiles. */
static void test_copy_engine(const struct engine *engine, struct target *target) {
    struct target lone = *target;
    struct gpufuse_error error;
    lone.compute_units = 1;
    if (target_passes(engine, lone, "copy engine", GPUFUSE_F16, &error))
        return;
    target->has_copy_engine = false;
    log_write(LOG_WARNING, "the copy engine failed its self-test, so it is not used: %s",
              error.message);
}

static bool type_passes(const struct engine *engine, const struct target *target, const char *name,
                        enum gpufuse_dtype dtype) {
    struct gpufuse_error error;
    bool passed = target_passes(engine, *target, name, dtype, &error);
    if (!passed)
        log_write(LOG_WARNING, "%s failed its self-test, so it is not used: %s", name,
                  error.message);
    return passed;
}

/* Tiles beyond the local memory that the driver reports are a liberty, which it may refuse. */
static bool small_tiles_pass(const struct engine *engine, struct target *target,
                             const struct gpufuse_error *refusal) {
    size_t large = target->tile_bytes;
    struct gpufuse_error error;
    if (large <= target->local_bytes)
        return false;
    target->tile_bytes = target->local_bytes;
    if (!matrix_self_test_step(engine, MATRIX_MMA, &error)) {
        target->tile_bytes = large;
        return false;
    }
    log_write(LOG_WARNING, "large tiles failed their self-test, so tiles of %zu KB are used: %s",
              target->tile_bytes >> 10, refusal->message);
    return true;
}

void matrix_self_test_run(const struct engine *engine, struct target *target) {
    enum matrix_step *best = &target->matrix;
    struct gpufuse_error error;
    for (enum matrix_step step = MATRIX_MMA; step <= MATRIX_WGMMA && step <= *best; step++) {
        if (matrix_self_test_step(engine, step, &error) ||
            (step == MATRIX_MMA && small_tiles_pass(engine, target, &error)))
            continue;
        *best = step - 1;
        log_write(LOG_WARNING, "the matrix step %s failed its self-test, so %s is used: %s",
                  matrix_step_name(step), matrix_step_name(*best), error.message);
        break;
    }
    if (*best > MATRIX_PORTABLE && target->multiplies_bytes)
        target->multiplies_bytes = type_passes(engine, target, "mma of bytes", GPUFUSE_I8);
    if (*best > MATRIX_PORTABLE && target->multiplies_doubles)
        target->multiplies_doubles = type_passes(engine, target, "mma of f64", GPUFUSE_F64);
    if (*best == MATRIX_WGMMA && target->has_copy_engine)
        test_copy_engine(engine, target);
}
