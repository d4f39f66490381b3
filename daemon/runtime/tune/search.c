#include "daemon/runtime/tune/search.h"

#include "daemon/base/clock.h"
#include "daemon/base/log.h"
#include "daemon/runtime/tune/trial.h"
#include "proto/error.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define SCREENING_ROUNDS 3
#define MAX_ROUNDS 25
#define MAX_FINALISTS 4
#define FINALIST_MARGIN 1.15 /* times the best screening */
#define NOISE 0.01           /* by which the default must be beaten */
#define GPU_SCATTER 10       /* µs, however long the kernel */

static const struct {
    const char *name;
    int64_t budget; /* for screening one unit */
    size_t rounds;
} efforts[] = {
    [EFFORT_RAPID] = {"rapid", 3 * SECOND, 5},
    [EFFORT_NORMAL] = {"normal", 15 * SECOND, 11},
    [EFFORT_EXHAUSTIVE] = {"exhaustive", 120 * SECOND, MAX_ROUNDS},
};

struct entrant {
    struct schedule schedule;
    struct launcher *launcher;
    double time;    /* infinite once it is out */
    double fastest; /* in its screening */
    bool is_default;
    double samples[MAX_ROUNDS];
};

struct search {
    struct search_request request;
    struct trial *trial;
    struct entrant general, entrants[MAX_CANDIDATES + 2];
    size_t count;
    double best;
};

const char *effort_name(enum effort effort) {
    return efforts[effort].name;
}

static bool search_is_abandoned(const struct search *search) {
    return *search->request.stream->abandoned;
}

static void search_enter(struct search *search, const struct schedule *schedule) {
    for (size_t i = 0; i < search->count; i++)
        if (memcmp(&search->entrants[i].schedule, schedule, sizeof *schedule) == 0)
            return;
    search->entrants[search->count] =
        (struct entrant){.schedule = *schedule, .time = INFINITY, .is_default = search->count == 0};
    search->count++;
}

static void search_gather(struct search *search, const struct key *family) {
    const struct search_request *request = &search->request;
    struct schedule nearest, candidates[MAX_CANDIDATES];
    search_enter(search, &search->general.launcher->schedule);
    if (cache_nearest_schedule(request->engine->cache, family, request->unit->bytes_moved.at_hand,
                               &nearest) &&
        schedule_fits(request->plan, request->unit, &nearest))
        search_enter(search, &nearest);
    size_t count = schedule_candidates(request->plan, request->unit, request->effort, candidates);
    for (size_t i = 0; i < count; i++)
        search_enter(search, &candidates[i]);
}

static void entrant_pass_over(struct entrant *entrant, const struct gpufuse_error *error) {
    char schedule[SCHEDULE_TEXT_SIZE];
    schedule_format(&entrant->schedule, schedule);
    if (error->code != GPUFUSE_ERROR_CANCELLED)
        log_write(LOG_INFO, "the tuner passes over %s: %s", schedule, error->message);
    launcher_release(entrant->launcher);
    entrant->launcher = NULL;
    entrant->time = INFINITY;
}

/* The first run may pay for loading the kernel, so it takes a second to write one off as slow. */
static void search_screen(struct search *search, struct entrant *entrant) {
    struct gpufuse_error error;
    for (int round = 0; entrant->launcher && round <= SCREENING_ROUNDS; round++) {
        double time;
        if (!trial_time(search->trial, entrant->launcher, &time, &error)) {
            entrant_pass_over(entrant, &error);
            return;
        }
        entrant->time = fmin(entrant->time, time);
        if (round > 0 && entrant->time > 2 * search->best)
            break;
    }
    entrant->fastest = entrant->time;
    search->best = fmin(search->best, entrant->time);
}

/* All are built before any is timed: on a CPU device the compiler would disturb the timings. */
static void search_screen_wave(struct search *search, struct entrant *wave, size_t count) {
    const struct search_request *request = &search->request;
    struct gpufuse_error error;
    for (size_t i = 0; i < count; i++) {
        wave[i].launcher =
            launcher_start(request->engine->programs, request->plan, request->unit,
                           &wave[i].schedule, tier_to_tune(request->plan),
                           stream_urgency(request->stream), request->stream->origin, &error);
        if (!wave[i].launcher)
            entrant_pass_over(&wave[i], &error);
    }
    for (size_t i = 0; i < count; i++)
        if (wave[i].launcher && !launcher_finish(wave[i].launcher, &error))
            entrant_pass_over(&wave[i], &error);
    for (size_t i = 0; i < count; i++)
        search_screen(search, &wave[i]);
}

static void search_screen_all(struct search *search) {
    const struct search_request *request = &search->request;
    bool background = request->stream->kind == STREAM_BACKGROUND;
    size_t width = background ? 1 : programs_width(request->engine->programs);
    int64_t budget = efforts[request->effort].budget, end = clock_now() + budget;
    for (size_t at = 0; at < search->count && clock_now() < end && !search_is_abandoned(search);
         at += width) {
        double time_spent = 1 - (double)(end - clock_now()) / (double)budget;
        request->progress(request->context, fmax((double)at / (double)search->count, time_spent));
        search_screen_wave(search, &search->entrants[at],
                           search->count - at < width ? search->count - at : width);
    }
    request->progress(request->context, 1);
}

static int compare_times(const void *a, const void *b) {
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

static int compare_entrants(const void *a, const void *b) {
    const struct entrant *x = a, *y = b;
    double times[] = {x->time * (1 - NOISE * x->is_default), y->time * (1 - NOISE * y->is_default)};
    return compare_times(&times[0], &times[1]);
}

static void entrant_take_median(struct entrant *entrant, size_t rounds) {
    qsort(entrant->samples, rounds, sizeof(double), compare_times);
    entrant->time = entrant->launcher ? entrant->samples[rounds / 2] : INFINITY;
}

/* Leaves the entrants in order of merit. */
static bool search_hold_final(struct search *search, struct gpufuse_error *error) {
    struct entrant *entrants = search->entrants, *general = &search->general;
    qsort(entrants, search->count, sizeof *entrants, compare_entrants);
    size_t count = 0, rounds = efforts[search->request.effort].rounds;
    while (count < MAX_FINALISTS && count < search->count &&
           entrants[count].time <= FINALIST_MARGIN * search->best)
        count++;
    for (size_t round = 0; round < rounds; round++) {
        if (!trial_time(search->trial, general->launcher, &general->samples[round], error))
            return false;
        for (struct entrant *entrant = entrants; entrant < entrants + count; entrant++)
            if (entrant->launcher &&
                !trial_time(search->trial, entrant->launcher, &entrant->samples[round], error))
                entrant_pass_over(entrant, error);
    }
    entrant_take_median(general, rounds);
    for (size_t i = 0; i < count; i++)
        entrant_take_median(&entrants[i], rounds);
    qsort(entrants, count, sizeof *entrants, compare_entrants);
    return true;
}

/* The general kernel stays only if it is faster by more than the timings scatter. */
static struct entrant *search_pick(struct search *search) {
    struct gpufuse_error error;
    double slowest = search->general.samples[efforts[search->request.effort].rounds - 1];
    double most = FINALIST_MARGIN * slowest;
    if (!search->request.engine->device->is_cpu)
        most = fmin(most, (1 + NOISE) * slowest + GPU_SCATTER);
    for (size_t i = 0; i < search->count; i++) {
        struct entrant *entrant = &search->entrants[i];
        if (!entrant->launcher || fmin(entrant->time, entrant->fastest) > most)
            continue;
        if (trial_check(search->trial, entrant->launcher, &error))
            return entrant;
        entrant_pass_over(entrant, &error);
    }
    return &search->general;
}

static bool search_begin(struct search *search, struct gpufuse_error *error) {
    const struct search_request *request = &search->request;
    struct entrant *general = &search->general;
    general->schedule = schedule_default(request->plan, request->unit);
    search->trial = trial_create(request->engine, request->stream, request->quota, request->plan,
                                 request->unit, error);
    if (search->trial)
        general->launcher = launcher_start(
            request->engine->programs, request->plan, request->unit, &general->schedule,
            TIER_GENERAL, stream_urgency(request->stream), request->stream->origin, error);
    return general->launcher &&
           launcher_finish_or_replace(&general->launcher, request->plan, request->unit, error) &&
           trial_set_reference(search->trial, general->launcher, error);
}

static struct launcher *search_find(struct search *search, struct tuning *tuning,
                                    struct gpufuse_error *error) {
    const struct search_request *request = &search->request;
    if (!family_key(request->engine->device, request->plan, request->unit, &tuning->family,
                    error) ||
        !search_begin(search, error))
        return NULL;
    search_gather(search, &tuning->family);
    search_screen_all(search);
    if (!search_hold_final(search, error))
        return NULL;
    struct entrant *winner = search_pick(search);
    struct program *program = winner->launcher->launches[0].program;
    tuning->kernel = program->entry.key;
    tuning->name = program->name;
    tuning->kind = unit_kind_name(request->unit->kind);
    tuning->level = effort_name(request->effort);
    tuning->schedule = winner->launcher->schedule;
    tuning->bytes_moved = request->unit->bytes_moved.at_hand;
    tuning->before_us = search->general.time;
    tuning->after_us = winner->time;
    winner->launcher->references++;
    return winner->launcher;
}

struct launcher *search_run(const struct search_request *request, struct tuning *tuning,
                            struct gpufuse_error *error) {
    struct search search = {.request = *request, .best = INFINITY};
    struct launcher *winner = search_find(&search, tuning, error);
    for (size_t i = 0; i < search.count; i++)
        launcher_release(search.entrants[i].launcher);
    launcher_release(search.general.launcher);
    trial_free(search.trial);
    return winner;
}
