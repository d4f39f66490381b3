#include "daemon/runtime/tune/tuner.h"

#include "daemon/base/allocate.h"
#include "daemon/runtime/tune/search.h"

struct outcome {
    struct tuning tuning;
    struct launcher *winner; /* of a search, which keeps its programs built */
};

static bool is_run_unit(const struct tuner *tuner, size_t index) {
    return tuner->plan->units[index].stage == STAGE_RUN;
}

static bool tuner_may_go_on(const struct tuner *tuner, struct gpufuse_error *error) {
    if (!*tuner->request.stream->abandoned)
        return true;
    error_set(error, GPUFUSE_ERROR_CANCELLED, "the tuning was cancelled");
    return false;
}

static bool tuner_begin(struct tuner *tuner, struct gpufuse_error *error) {
    const struct model *model = tuner->request.model;
    const struct plan *plan = tuner->plan = model_plan(model, *tuner->request.job, error);
    bool begun = plan &&
                 (tuner->choices = allocate(plan->unit_count, sizeof(struct choice), error)) &&
                 (tuner->outcomes = allocate(plan->unit_count, sizeof(struct outcome), error));
    for (size_t i = 0; begun && i < plan->unit_count; i++)
        begun = !is_run_unit(tuner, i) || tuning_key(model->engine->device, plan, &plan->units[i],
                                                     &tuner->outcomes[i].tuning.key, error);
    return begun;
}

/* Progress is counted in hundredths of a run unit, of which screening is the first ninety. */
static void tuner_tell_progress(void *context, double screened) {
    const struct tuner *tuner = context;
    size_t first = 0;
    while (!is_run_unit(tuner, first))
        first++;
    if (tuner->request.progress)
        tuner->request.progress(tuner->request.context,
                                100 * (tuner->next - first) + (size_t)(90 * screened),
                                100 * (tuner->plan->unit_count - first));
}

/* For the next unit, and the later ones that equal it. */
static void tuner_choose(struct tuner *tuner, enum tier tier) {
    const struct tuning *tuning = &tuner->outcomes[tuner->next].tuning;
    for (size_t i = tuner->next; i < tuner->plan->unit_count; i++) {
        if (key_equals(&tuner->outcomes[i].tuning.key, &tuning->key) &&
            (i == tuner->next ||
             schedule_fits(tuner->plan, &tuner->plan->units[i], &tuning->schedule))) {
            tuner->choices[i] = (struct choice){.tier = tier, .schedule = tuning->schedule};
            tuner->outcomes[i].tuning = *tuning;
        }
    }
    tuner->has_news = true;
}

static bool tuner_search(struct tuner *tuner, struct gpufuse_error *error) {
    const struct tune_request *request = &tuner->request;
    struct outcome *outcome = &tuner->outcomes[tuner->next];
    struct search_request search = {.engine = request->model->engine,
                                    .stream = request->stream,
                                    .quota = request->quota,
                                    .effort = request->effort,
                                    .plan = tuner->plan,
                                    .unit = &tuner->plan->units[tuner->next],
                                    .progress = tuner_tell_progress,
                                    .context = tuner};
    struct launcher *winner = outcome->winner = search_run(&search, &outcome->tuning, error);
    if (!winner)
        return false;
    if (!tuner_may_go_on(tuner, error)) /* the search was cut short, so its winner means nothing */
        return false;
    for (size_t i = 0; i < winner->launch_count; i++)
        program_keep(winner->launches[i].program);
    if (winner->tier == tier_to_tune(tuner->plan))
        cache_store_tuning(search.engine->cache, &outcome->tuning);
    tuner_choose(tuner, winner->tier);
    return true;
}

static bool tuner_recall(struct tuner *tuner) {
    struct tuning *tuning = &tuner->outcomes[tuner->next].tuning;
    bool is_known =
        tuner->request.thoroughness != TUNE_AFRESH &&
        cache_find_schedule(tuner->request.model->engine->cache, &tuning->key, &tuning->schedule) &&
        schedule_fits(tuner->plan, &tuner->plan->units[tuner->next], &tuning->schedule);
    if (is_known)
        tuner_choose(tuner, tier_to_tune(tuner->plan));
    return is_known;
}

bool tuner_advance(struct tuner *tuner, struct gpufuse_error *error) {
    tuner->has_news = false;
    if (!tuner->plan && !(tuner_may_go_on(tuner, error) && tuner_begin(tuner, error)))
        return false;
    for (bool has_gained = false;; tuner->next++) {
        if (!tuner_may_go_on(tuner, error))
            return false;
        if ((tuner->is_done = tuner->next == tuner->plan->unit_count))
            return true;
        if (!is_run_unit(tuner, tuner->next) || tuner->choices[tuner->next].schedule.work_group ||
            tuner_recall(tuner) || tuner->request.thoroughness == TUNE_NOTHING)
            continue;
        if (has_gained)
            return true;
        if (!tuner_search(tuner, error))
            return false;
        const struct tuning *tuning = &tuner->outcomes[tuner->next].tuning;
        has_gained = tuning->after_us < tuning->before_us;
    }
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

void tuner_report(const struct tuner *tuner, struct writer *report) {
    for (size_t i = 0; i < tuner->plan->unit_count; i++)
        if (is_run_unit(tuner, i))
            tuning_write(&tuner->outcomes[i].tuning, report);
}

void tuner_clear(struct tuner *tuner) {
    for (size_t i = 0; tuner->outcomes && i < tuner->plan->unit_count; i++)
        launcher_release(tuner->outcomes[i].winner);
    free(tuner->outcomes);
    free(tuner->choices);
    plan_free(tuner->plan);
    *tuner = (struct tuner){0};
}
