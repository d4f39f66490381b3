#include "daemon/runtime/build/program.h"

#include "daemon/base/allocate.h"
#include "daemon/base/clock.h"
#include "daemon/base/log.h"
#include "daemon/cache/cache.h"

#include <sched.h>
#include <string.h>

#define MAX_WIDTH 32
#define MAX_LOADERS 8
#define SLOW_LOAD (10 * MILLISECOND) /* the driver's own cache lacked it */
#define LONG_SOURCE (64 << 10)

struct programs {
    struct build_context context;
    struct workers *loaders;
    struct compilers *compilers;
    size_t width;
    _Atomic uint64_t building, compiles, foreground_compiles, cache_hits;
    atomic_bool loads_slowly; /* by the latest short kernel */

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
    struct build *build = &program->order.build;
    struct cached_kernel kernel = {.key = program->entry.key,
                                   .name = program->name,
                                   .source = program->source,
                                   .options = programs->context.device->options,
                                   .binary = build->binary,
                                   .size = build->size,
                                   .build_ms = program->build_ms};
    if (build->binary)
        cache_store_kernel(programs->context.cache, &kernel);
    free(build->binary);
    build->binary = NULL;
}

static void program_settle(struct program *program) {
    struct programs *programs = program->programs;
    const struct order *order = &program->order;
    trace_record(programs->context.trace, order->origin, "build", program->name, order->taken_at,
                 clock_now());
    struct list notices;
    list_init(&notices);
    pthread_mutex_lock(&programs->lock);
    program->handle = order->build.handle;
    program->state = program->handle ? PROGRAM_READY : PROGRAM_FAILED;
    if (!program->handle) /* the cause may pass, so whoever asks next tries afresh */
        table_remove(&programs->table, &program->entry);
    list_move(&notices, &program->notices);
    pthread_cond_broadcast(&programs->built);
    pthread_mutex_unlock(&programs->lock);
    for (struct list *link; (link = list_take(&notices));) {
        struct program_notice *notice = CONTAINER_OF(link, struct program_notice, link);
        notice->tell(notice);
    }
    programs->building--;
    program_release(program);
}

static void program_compiled(struct order *order) {
    struct program *program = CONTAINER_OF(order, struct program, order);
    struct programs *programs = program->programs;
    program->build_ms = (double)(clock_now() - order->taken_at) / MILLISECOND;
    pthread_mutex_lock(&programs->lock);
    bool wanted = program->wanted;
    programs->compiles++;
    programs->foreground_compiles += program->urgency == URGENCY_JOB;
    pthread_mutex_unlock(&programs->lock);
    if (order->build.handle && wanted)
        program_keep(program);
    program_settle(program);
}

static bool program_has_room(struct program *program) {
    struct programs *programs = program->programs;
    pthread_mutex_lock(&programs->lock);
    bool wanted = program->wanted;
    pthread_mutex_unlock(&programs->lock);
    if (pocl_has_room(programs->context.device->pocl, wanted, &program->order.error))
        return true;
    if (wanted)
        log_write(LOG_WARNING, "%s is not built: %s", program->name, program->order.error.message);
    return false;
}

static bool program_load(struct program *program) {
    const struct build_context *context = &program->programs->context;
    struct build *build = &program->order.build;
    build->binary = cache_load_binary(context->cache, &program->entry.key, &build->size);
    struct watch *watch = watch_claim(context->watchdog, WATCH_BUILD);
    watch_start(watch, &program->entry.key);
    int64_t start = clock_now();
    program->cached = build_load(context->device, build);
    if (program->cached && strlen(program->source) <= LONG_SOURCE)
        program->programs->loads_slowly = clock_now() > start + SLOW_LOAD;
    watch_return(watch);
    free(build->binary);
    build->binary = NULL;
    program->programs->cache_hits += program->cached;
    return program->cached;
}

/* A driver whose own cache lacks a convoy takes seconds to load it, and holds up all launches. So
 * while it lacks other kernels, a helper builds the convoy again. */
static bool program_would_stall(struct program *program) {
    struct programs *programs = program->programs;
    pthread_mutex_lock(&programs->lock);
    bool can_wait = program->urgency >= URGENCY_AHEAD;
    pthread_mutex_unlock(&programs->lock);
    return can_wait && programs->loads_slowly && programs->context.settings->assistants > 0 &&
           programs->context.device->target.has_convoys && strlen(program->source) > LONG_SOURCE;
}

static void program_fetch(struct task *task) {
    struct program *program = CONTAINER_OF(task, struct program, loading);
    struct programs *programs = program->programs;
    program->order.taken_at = clock_now();
    if (!program_has_room(program) || (!program_would_stall(program) && program_load(program))) {
        program_settle(program);
        return;
    }
    pthread_mutex_lock(&programs->lock);
    compilers_order(programs->compilers, &program->order, program->urgency);
    pthread_mutex_unlock(&programs->lock);
}

static void program_destroy(struct program *program) {
    build_free(&program->order.build);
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
                                .urgency = URGENCY_IDLE_CANDIDATE};
    if (!program->name || !program->source) {
        program_destroy(program);
        return NULL;
    }
    program->order = (struct order){.key = &program->entry.key,
                                    .name = program->name,
                                    .source = program->source,
                                    .origin = origin,
                                    .finish = program_compiled};
    list_init(&program->idle);
    list_init(&program->notices);
    table_insert(&programs->table, &program->entry);
    programs->building++;
    workers_post_spare(programs->loaders, &program->loading, program_fetch);
    return program;
}

static struct key program_key(const struct programs *programs, const struct kernel *kernel) {
    struct hasher hasher;
    device_start_key(programs->context.device, &hasher, "program");
    hasher_add_text(&hasher, kernel->source);
    return hasher_finish(&hasher);
}

bool program_is_at_hand(struct programs *programs, const struct kernel *kernel) {
    struct key key = program_key(programs, kernel);
    pthread_mutex_lock(&programs->lock);
    struct table_entry *entry = table_find(&programs->table, &key);
    bool is_built = entry && CONTAINER_OF(entry, struct program, entry)->state == PROGRAM_READY;
    pthread_mutex_unlock(&programs->lock);
    return is_built || cache_has_kernel(programs->context.cache, &key);
}

/* With the lock held. */
static void program_hasten(struct program *program, enum urgency urgency) {
    program->wanted |= urgency == URGENCY_JOB || urgency == URGENCY_AHEAD;
    if (program->state != PROGRAM_BUILDING || urgency >= program->urgency)
        return;
    program->urgency = urgency;
    if (urgency == URGENCY_JOB)
        workers_hasten(program->programs->loaders, &program->loading);
    compilers_hasten(program->programs->compilers, &program->order, urgency);
}

struct program *program_request(struct programs *programs, const struct kernel *kernel,
                                enum urgency urgency, struct origin origin,
                                struct gpufuse_error *error) {
    struct key key = program_key(programs, kernel);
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
    if (program)
        program_hasten(program, urgency);
    pthread_mutex_unlock(&programs->lock);
    if (!program)
        error_out_of_memory(error);
    return program;
}

bool program_notify(struct program *program, struct program_notice *notice) {
    pthread_mutex_lock(&program->programs->lock);
    bool is_building = program->state == PROGRAM_BUILDING;
    if (is_building)
        list_append(&program->notices, &notice->link);
    pthread_mutex_unlock(&program->programs->lock);
    return is_building;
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
    const struct gpufuse_error *failure = &program->order.error;
    return error_set(error, failure->code, "%s: %s; the daemon's log has the details",
                     program->name, failure->message);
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
    size_t loaders = programs->width < MAX_LOADERS ? programs->width : MAX_LOADERS;
    if ((programs->loaders = workers_create("loader", loaders, error)) &&
        (programs->compilers = compilers_create(&programs->context, programs->width, error)))
        return programs;
    programs_free(programs);
    return NULL;
}

void programs_free(struct programs *programs) {
    if (!programs)
        return;
    workers_free(programs->loaders);
    compilers_free(programs->compilers);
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

struct compilers *programs_compilers(const struct programs *programs) {
    return programs->compilers;
}

bool programs_are_building(const struct programs *programs) {
    return programs->building > 0;
}

size_t programs_width(const struct programs *programs) {
    return programs->width;
}
