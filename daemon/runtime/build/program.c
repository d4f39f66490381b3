#include "daemon/runtime/build/program.h"

#include "daemon/base/allocate.h"
#include "daemon/base/clock.h"
#include "daemon/cache/cache.h"

#include <sched.h>
#include <string.h>

#define MAX_WIDTH 32

struct programs {
    struct build_context context;
    struct workers *builders;
    struct compile_helpers *helpers;
    size_t width;
    struct task warming;
    _Atomic uint64_t compiles, foreground_compiles, cache_hits;

    pthread_mutex_t lock;
    pthread_cond_t built;
    struct table table;
    struct list idle; /* the longest unused first */
    size_t idle_count;
};

void program_keep(struct program *program) {
    struct programs *programs = program->programs;
    pthread_mutex_lock(&programs->lock);
    bool cached = program->cached;
    program->cached = program->wanted = true;
    pthread_mutex_unlock(&programs->lock);
    if (cached)
        return;
    struct cached_kernel kernel = {.key = program->entry.key,
                                   .name = program->name,
                                   .source = program->source,
                                   .options = programs->context.device->options,
                                   .binary = program->binary,
                                   .size = program->binary_size,
                                   .build_ms = program->build_ms};
    if (program->binary)
        cache_store_kernel(programs->context.cache, &kernel);
    free(program->binary);
    program->binary = NULL;
}

static bool program_load(struct program *program) {
    const struct build_context *context = &program->programs->context;
    size_t size;
    unsigned char *binary = cache_load_binary(context->cache, &program->entry.key, &size);
    program->handle = binary ? build_from_binary(context->device, binary, size) : NULL;
    free(binary);
    program->cached = program->handle != NULL;
    program->programs->cache_hits += program->cached;
    return program->cached;
}

static bool program_compile(struct program *program, struct gpufuse_error *error) {
    struct programs *programs = program->programs;
    int64_t start = clock_now();
    struct build build;
    compile_helpers_build(programs->helpers, workers_load(programs->builders), program->name,
                          program->source, &build, error);
    program->handle = build.handle;
    program->binary = build.binary;
    program->binary_size = build.size;
    program->build_ms = (double)(clock_now() - start) / MILLISECOND;
    pthread_mutex_lock(&programs->lock);
    bool wanted = program->wanted;
    pthread_mutex_unlock(&programs->lock);
    programs->compiles++;
    programs->foreground_compiles += wanted;
    if (program->handle && wanted)
        program_keep(program);
    return program->handle != NULL;
}

static void program_build(struct task *task) {
    struct program *program = CONTAINER_OF(task, struct program, task);
    struct programs *programs = program->programs;
    const struct build_context *context = &programs->context;
    struct gpufuse_error error;
    int64_t start = clock_now();
    struct watch *watch = watch_claim(context->watchdog, WATCH_BUILD);
    watch_start(watch, &program->entry.key);
    bool built = program_load(program) || program_compile(program, &error);
    watch_return(watch);
    trace_record(context->trace, program->origin, "build", program->name, start, clock_now());
    if (!built && (program->failure = malloc(sizeof error)))
        *program->failure = error;

    pthread_mutex_lock(&programs->lock);
    program->state = built ? PROGRAM_READY : PROGRAM_FAILED;
    if (!built) /* the cause may pass, so whoever asks next tries afresh */
        table_remove(&programs->table, &program->entry);
    pthread_cond_broadcast(&programs->built);
    pthread_mutex_unlock(&programs->lock);
    program_release(program);
}

static void program_destroy(struct program *program) {
    if (program->handle)
        clReleaseProgram(program->handle);
    free(program->failure);
    free(program->binary);
    free(program->source);
    free(program->name);
    free(program);
}

static struct program *program_start(struct programs *programs, const struct key *key,
                                     const struct kernel *kernel, struct origin origin) {
    struct program *program = calloc(1, sizeof *program);
    if (!program)
        return NULL;
    *program = (struct program){.entry.key = *key,
                                .name = strdup(kernel->name),
                                .source = strdup(kernel->source),
                                .programs = programs,
                                .references = 1, /* the build's own */
                                .origin = origin};
    if (!program->name || !program->source) {
        program_destroy(program);
        return NULL;
    }
    list_init(&program->idle);
    table_insert(&programs->table, &program->entry);
    workers_post_spare(programs->builders, &program->task, program_build);
    return program;
}

struct program *program_request(struct programs *programs, const struct kernel *kernel,
                                enum urgency urgency, struct origin origin,
                                struct gpufuse_error *error) {
    struct hasher hasher;
    device_start_key(programs->context.device, &hasher, "program");
    hasher_add_text(&hasher, kernel->source);
    struct key key = hasher_finish(&hasher);
    if (!watchdog_allows(programs->context.watchdog, &key, error))
        return NULL;

    pthread_mutex_lock(&programs->lock);
    struct table_entry *entry = table_find(&programs->table, &key);
    struct program *program = entry ? CONTAINER_OF(entry, struct program, entry)
                                    : program_start(programs, &key, kernel, origin);
    if (program && program->references++ == 0) {
        list_remove(&program->idle);
        programs->idle_count--;
    }
    if (program && urgency == URGENCY_JOB) {
        program->wanted = true;
        workers_hasten(programs->builders, &program->task);
    }
    pthread_mutex_unlock(&programs->lock);
    if (!program)
        error_out_of_memory(error);
    return program;
}

bool program_await(struct program *program, struct gpufuse_error *error) {
    struct programs *programs = program->programs;
    pthread_mutex_lock(&programs->lock);
    while (program->state == PROGRAM_BUILDING)
        pthread_cond_wait(&programs->built, &programs->lock);
    bool wanted = program->wanted;
    pthread_mutex_unlock(&programs->lock);
    if (program->state == PROGRAM_READY) {
        if (wanted)
            program_keep(program);
        return true;
    }
    if (!program->failure)
        return error_out_of_memory(error);
    return error_set(error, program->failure->code, "%s: %s; the daemon's log has the details",
                     program->name, program->failure->message);
}

void program_release(struct program *program) {
    if (!program)
        return;
    struct programs *programs = program->programs;
    struct program *victim = NULL;
    pthread_mutex_lock(&programs->lock);
    if (--program->references == 0) {
        victim = program;
        if (program->state == PROGRAM_READY && program->cached) {
            list_append(&programs->idle, &program->idle);
            bool full = programs->idle_count >= programs->context.settings->programs;
            victim = full ? CONTAINER_OF(list_take(&programs->idle), struct program, idle) : NULL;
            programs->idle_count += !full;
        }
    }
    if (victim && victim->state == PROGRAM_READY)
        table_remove(&programs->table, &victim->entry);
    pthread_mutex_unlock(&programs->lock);
    if (victim)
        program_destroy(victim);
}

static void programs_warm(struct task *task) {
    build_warm_up(CONTAINER_OF(task, struct programs, warming)->context.device);
}

struct programs *programs_create(const struct build_context *context, struct gpufuse_error *error) {
    struct programs *programs = allocate(1, sizeof *programs, error);
    if (!programs)
        return NULL;
    cpu_set_t cores;
    size_t width = sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : MAX_WIDTH;
    programs->context = *context;
    programs->width = context->device->is_simulator ? 1 : width < MAX_WIDTH ? width : MAX_WIDTH;
    pthread_mutex_init(&programs->lock, NULL);
    pthread_cond_init(&programs->built, NULL);
    list_init(&programs->idle);
    programs->builders = workers_create("builder", programs->width, error);
    if (programs->builders)
        programs->helpers = compile_helpers_create(
            context->device, context->settings, context->helper_setup, programs->width - 1, error);
    if (!programs->helpers) {
        programs_free(programs);
        return NULL;
    }
    if (!device_uses_host_cores(context->device))
        workers_post_spare(programs->builders, &programs->warming, programs_warm);
    return programs;
}

void programs_free(struct programs *programs) {
    if (!programs)
        return;
    workers_free(programs->builders);
    compile_helpers_free(programs->helpers);
    for (struct list *link; (link = list_take(&programs->idle));)
        program_destroy(CONTAINER_OF(link, struct program, idle));
    table_free(&programs->table);
    free(programs);
}

struct program_counts programs_count(struct programs *programs) {
    pthread_mutex_lock(&programs->lock);
    struct program_counts counts = {programs->compiles, programs->foreground_compiles,
                                    programs->cache_hits, programs->table.count};
    pthread_mutex_unlock(&programs->lock);
    return counts;
}

void programs_reset_counts(struct programs *programs) {
    programs->compiles = programs->foreground_compiles = programs->cache_hits = 0;
}

const struct device *programs_device(const struct programs *programs) {
    return programs->context.device;
}

size_t programs_width(const struct programs *programs) {
    return programs->width;
}
