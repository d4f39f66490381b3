#include "daemon/runtime/tune/tuner.h"

#include "daemon/base/allocate.h"
#include "daemon/base/log.h"
#include "daemon/runtime/tune/search.h"

#define MAX_PROMOTED 64

struct outcome {
    struct tuning tuning;
    struct launcher *launcher;
};

struct position {
    const struct tune_request *request;
    const struct unit *unit;
};

/* Progress is counted in hundredths of a unit, of which screening is the first ninety. */
static void position_report(void *context, double screened) {
    const struct position *position = context;
    const struct tune_request *request = position->request;
    const struct plan *plan = request->executable->plan;
    size_t first = request->executable->first_run_unit;
    size_t done = 100 * ((size_t)(position->unit - plan->units) - first) + (size_t)(90 * screened);
    if (request->progress)
        request->progress(request->context, done, 100 * (plan->unit_count - first));
}

/* Searches, and records a specialised winner. */
static bool outcome_search(struct outcome *outcome, const struct tune_request *request,
                           const struct unit *unit, struct gpufuse_error *error) {
    const struct engine *engine = request->executable->model->engine;
    struct search_request search = {.engine = engine,
                                    .stream = request->stream,
                                    .quota = request->quota,
                                    .effort = request->effort,
                                    .plan = request->executable->plan,
                                    .unit = unit,
                                    .progress = position_report,
                                    .context =
                                        &(struct position){.request = request, .unit = unit}};
    struct launcher *launcher = outcome->launcher = search_run(&search, &outcome->tuning, error);
    if (!launcher)
        return false;
    if (*request->stream->abandoned) /* the search was cut short, so its winner means nothing */
        return error_set(error, GPUFUSE_ERROR_CANCELLED, "the tuning was cancelled");
    for (size_t i = 0; i < launcher->launch_count; i++)
        program_keep(launcher->launches[i].program);
    if (launcher->tier == TIER_SPECIALISED)
        cache_store_tuning(engine->cache, &outcome->tuning);
    return true;
}

/* Uses a schedule that was found for an equal unit. The buffers differ, so the launcher is new. */
static bool outcome_adopt(struct outcome *outcome, const struct tune_request *request,
                          const struct unit *unit, enum tier tier, struct gpufuse_error *error) {
    const struct executable *executable = request->executable;
    outcome->launcher = launcher_start(
        executable->model->engine->programs, executable->plan, unit, &outcome->tuning.schedule,
        tier, stream_urgency(request->stream), request->stream->origin, error);
    return outcome->launcher && launcher_finish(outcome->launcher, error);
}

static bool tuner_decide(const struct tune_request *request, struct outcome *outcomes, size_t index,
                         struct gpufuse_error *error) {
    const struct executable *executable = request->executable;
    const struct engine *engine = executable->model->engine;
    const struct plan *plan = executable->plan;
    const struct unit *unit = &plan->units[executable->first_run_unit + index];
    struct outcome *outcome = &outcomes[index];
    struct tuning *tuning = &outcome->tuning;
    if (*request->stream->abandoned)
        return error_set(error, GPUFUSE_ERROR_CANCELLED, "the tuning was cancelled");
    if (!unit_key(engine->device, plan, unit, TIER_SPECIALISED, &tuning->key, error))
        return false;
    for (const struct outcome *earlier = outcomes; earlier < outcome; earlier++) {
        if (key_equals(&earlier->tuning.key, &tuning->key) &&
            schedule_fits(plan, unit, &earlier->tuning.schedule)) {
            *tuning = earlier->tuning;
            return outcome_adopt(outcome, request, unit, earlier->launcher->tier, error);
        }
    }
    if (request->stream->kind == STREAM_BACKGROUND &&
        cache_find_schedule(engine->cache, &tuning->key, &tuning->schedule) &&
        schedule_fits(plan, unit, &tuning->schedule))
        return outcome_adopt(outcome, request, unit, TIER_SPECIALISED, error);
    return outcome_search(outcome, request, unit, error);
}

static void tuning_write(const struct tuning *tuning, struct writer *report) {
    char schedule[SCHEDULE_TEXT_SIZE];
    schedule_format(&tuning->schedule, schedule);
    writer_map(report, NULL);
    writer_text(report, "name", tuning->name);
    writer_text(report, "kind", tuning->kind);
    writer_real(report, "before_us", tuning->before_us);
    writer_real(report, "after_us", tuning->after_us);
    writer_text(report, "schedule", schedule);
    writer_end(report);
}

bool tuner_run(const struct tune_request *request, struct writer *report,
               struct gpufuse_error *error) {
    struct executable *executable = request->executable;
    size_t count = executable->plan->unit_count - executable->first_run_unit;
    struct outcome *outcomes = allocate(count, sizeof *outcomes, error);
    bool tuned = outcomes != NULL;
    for (size_t i = 0; tuned && i < count; i++) {
        tuned = tuner_decide(request, outcomes, i, error) &&
                executable_replace(executable, i, outcomes[i].launcher, error);
        if (tuned && report)
            tuning_write(&outcomes[i].tuning, report);
    }
    for (size_t i = 0; outcomes && i < count; i++)
        launcher_release(outcomes[i].launcher);
    free(outcomes);
    return tuned;
}

struct background {
    struct task task;
    struct stream stream;
    struct tune_request request;
};

static void background_run(struct task *task) {
    struct background *background = CONTAINER_OF(task, struct background, task);
    struct gpufuse_error error;
    if (!tuner_run(&background->request, NULL, &error) && error.code != GPUFUSE_ERROR_CANCELLED)
        log_write(LOG_INFO, "background tuning stopped: %s", error.message);
    executable_stop_reading(background->request.executable);
    free(background);
}

static bool executable_is_specialised(struct executable *executable) {
    struct routine *routine = executable_routine(executable);
    bool specialised = true;
    for (size_t i = 0; i < routine->launcher_count; i++)
        specialised &= routine->launchers[i]->tier == TIER_SPECIALISED;
    routine_release(routine);
    return specialised;
}

void tuner_promote(struct background_tuner *tuner, struct executable *executable,
                   enum effort effort) {
    struct account *owner = executable->model->owner;
    executable->is_promoted = executable_is_specialised(executable);
    if (executable->is_promoted || workers_load(tuner->thread) >= MAX_PROMOTED)
        return;
    struct background *background = calloc(1, sizeof *background);
    if (!background)
        return;
    executable->is_promoted = true;
    executable->readers++;
    background->stream = (struct stream){.kind = STREAM_BACKGROUND,
                                         .share = &owner->share,
                                         .origin.user = owner->user,
                                         .abandoned = &tuner->stopping};
    background->request = (struct tune_request){
        .executable = executable, .stream = &background->stream, .effort = effort};
    workers_post(tuner->thread, &background->task, background_run);
}
