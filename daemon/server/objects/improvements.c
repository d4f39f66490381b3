#include "daemon/server/objects/improvements.h"

#include "daemon/base/allocate.h"
#include "daemon/base/clock.h"
#include "daemon/base/log.h"
#include "daemon/runtime/tune/tuner.h"
#include "daemon/server/objects/planning.h"

#include <string.h>

#define MAX_UNDER_WAY 64
#define HOT_PART 3    /* a hot shape has one in so many of its class's jobs */
#define CLASS_HEAT 64 /* times a shape's */

/* While it tunes it keeps no device memory, and finds its workload again by the key. */
struct improvement {
    struct list link;
    struct key key, workload_key;
    struct workloads *workloads;
    struct user *user;
    struct plan_request *request;
    struct planning planning;

    struct model *model; /* as a reader; NULL if it only plans */
    struct tuner tuner;
    struct stream stream;
    struct detour detour;
};

static struct improvement *improvement_of(struct detour *detour) {
    return CONTAINER_OF(detour, struct improvement, detour);
}

/* NULL if it is under way already, or too many are. */
static struct improvement *improvement_create(struct workload *workload, struct user *user,
                                              const struct plan_request *request, struct key key) {
    struct improvements *improvements = &workload->workloads->improvements;
    if (improvements->count >= MAX_UNDER_WAY || improvements->stopping)
        return NULL;
    LIST_EACH(link, &improvements->under_way)
    if (key_equals(&CONTAINER_OF(link, struct improvement, link)->key, &key))
        return NULL;
    struct improvement *improvement = allocate(1, sizeof *improvement, NULL);
    struct plan_request *copy = plan_request_copy(workload->model->graph, request, NULL);
    if (!improvement || !copy) {
        free(improvement);
        free(copy);
        return NULL;
    }
    *improvement = (struct improvement){.key = key,
                                        .workload_key = workload->entry.key,
                                        .workloads = workload->workloads,
                                        .user = user,
                                        .request = copy};
    list_append(&improvements->under_way, &improvement->link);
    improvements->count++;
    return improvement;
}

static void improvement_free(struct detour *detour) {
    struct improvement *improvement = improvement_of(detour);
    improvement->workloads->improvements.count--;
    list_remove(&improvement->link);
    free(improvement->request);
    free(improvement);
}

static void improvement_make(struct improvement *improvement, struct workload *workload,
                             void (*done)(struct planning *)) {
    workload->references++;
    improvement->planning =
        (struct planning){.workload = workload,
                          .order = {.request = improvement->request,
                                    .choices = improvement->tuner.choices,
                                    .wants_convoys = true,
                                    .urgency = URGENCY_AHEAD,
                                    .origin.user = improvement->user->account.user},
                          .gate = &improvement->user->planning,
                          .done = done};
    planning_start(&improvement->planning);
}

static struct improvement *improvement_made(struct planning *planning) {
    if (!planning->executable)
        log_write(LOG_INFO, "planning in the background failed: %s", planning->error.message);
    executable_release(planning->executable);
    workload_release(planning->workload);
    return CONTAINER_OF(planning, struct improvement, planning);
}

/* A plan that suits */

/* If that has not helped, neither would doing it again for every job. */
static void suiting_end(struct planning *planning) {
    struct fitting found = {0};
    if (!plans_find(planning->workload, planning->order.request, &found) ||
        found.fit != FIT_SUITS || found.executable->lacks_convoys)
        planning->workload->plans_ahead_after = clock_now() + 10 * SECOND;
    fitting_clear(&found);
    buffer_free(&found.room);
    improvement_free(&improvement_made(planning)->detour);
}

void improvements_plan(struct workload *workload, struct user *user,
                       const struct plan_request *request) {
    if (clock_now() < workload->plans_ahead_after)
        return;
    struct improvement *improvement =
        improvement_create(workload, user, request, plans_kin_key(workload, request));
    if (improvement)
        improvement_make(improvement, workload, suiting_end);
}

/* Tuning */

static void tuning_clear(struct detour *detour) {
    struct improvement *improvement = improvement_of(detour);
    tuner_clear(&improvement->tuner);
    model_stop_reading(improvement->model);
}

static void tuning_work(struct detour *detour) {
    struct tuner *tuner = &improvement_of(detour)->tuner;
    struct gpufuse_error error;
    if (tuner_advance(tuner, &error))
        return;
    if (error.code != GPUFUSE_ERROR_CANCELLED)
        log_write(LOG_INFO, "background tuning stopped: %s", error.message);
    tuner->is_done = true;
}

static void tuning_resume(struct detour *detour);

static void tuning_go_on(struct improvement *improvement) {
    if (improvement->tuner.is_done)
        detour_start(&improvement->detour, &improvement->user->errands, tuning_clear,
                     improvement_free);
    else
        detour_start(&improvement->detour, &improvement->workloads->improvements.tuning,
                     tuning_work, tuning_resume);
}

static void tuning_made(struct planning *planning) {
    tuning_go_on(improvement_made(planning));
}

static void tuning_resume(struct detour *detour) {
    struct improvement *improvement = improvement_of(detour);
    struct workloads *workloads = improvement->workloads;
    struct table_entry *entry = table_find(&workloads->table, &improvement->workload_key);
    if (entry && improvement->tuner.has_news && !workloads->improvements.stopping)
        improvement_make(improvement, CONTAINER_OF(entry, struct workload, entry), tuning_made);
    else
        tuning_go_on(improvement);
}

/* With tuning off, a hot shape still gets what the cache has for it. */
static bool tuning_start(struct workload *workload, struct user *user, struct plan_request request,
                         enum plan_scope scope) {
    enum tune_mode mode = (enum tune_mode)workload->workloads->plans.settings->tune;
    struct key key = plans_shape_key(workload, &request);
    request.scope = scope;
    struct improvement *improvement = improvement_create(workload, user, &request, key);
    if (!improvement)
        return false;
    struct account *owner = workload->model->owner;
    improvement->model = workload->model;
    improvement->model->readers++;
    improvement->stream = (struct stream){.kind = STREAM_BACKGROUND,
                                          .share = &owner->share,
                                          .origin.user = owner->user,
                                          .abandoned = &workload->workloads->improvements.stopping};
    improvement->tuner.request =
        (struct tune_request){.model = improvement->model,
                              .job = improvement->request,
                              .stream = &improvement->stream,
                              .effort = (enum effort)(MAX(mode, TUNE_RAPID) - TUNE_RAPID),
                              .thoroughness = mode == TUNE_OFF ? TUNE_NOTHING : TUNE_WHAT_IS_NEW};
    tuning_go_on(improvement);
    return true;
}

static struct heat *heat_of(struct workload *workload, const struct plan_request *request) {
    struct key key = plans_shape_key(workload, request);
    uint32_t words[2];
    memcpy(words, key.bytes, sizeof words);
    struct heat *heat = &workload->workloads->improvements.heat[words[0] % HEAT_SLOTS];
    if (heat->tag != words[1])
        *heat = (struct heat){.tag = words[1]};
    return heat;
}

void improvements_note_plan(struct workload *workload, const struct plan_request *request) {
    if (workload->workloads->plans.settings->tune == TUNE_OFF)
        heat_of(workload, request)->promoted_for = workload->serial;
}

void improvements_count_job(struct workload *workload, struct user *user,
                            const struct plan_request *request, const struct fitting *fitting) {
    const struct settings *settings = workload->workloads->plans.settings;
    struct executable *executable = fitting->executable;
    bool has_class = executable->plan->scope != SCOPE_SHAPE;
    if (fitting->fit != FIT_SUITS) {
        improvements_plan(workload, user, request);
        return;
    }
    if (executable->lacks_convoys && ++executable->jobs_without >= settings->hot_jobs) {
        struct plan_request again = *request;
        again.scope = executable->plan->scope;
        improvements_plan(workload, user, &again);
    }
    if (!has_class && (executable->is_tuned || settings->tune == TUNE_OFF))
        return;
    struct heat *heat = heat_of(workload, request);
    if (heat->promoted_for == workload->serial)
        return;
    uint64_t class_jobs = has_class ? ++*fitting->jobs : 0;
    if (heat->jobs++ == 0 || class_jobs < heat->class_jobs)
        heat->class_jobs = class_jobs;
    if (class_jobs - heat->class_jobs > (uint64_t)HOT_PART * settings->hot_jobs)
        heat->jobs = 0;
    if (heat->jobs >= settings->hot_jobs && tuning_start(workload, user, *request, SCOPE_SHAPE))
        heat->promoted_for = workload->serial;
    else if (class_jobs == CLASS_HEAT * settings->hot_jobs && !executable->is_tuned &&
             settings->tune != TUNE_OFF)
        tuning_start(workload, user, *request, SCOPE_CLASS);
}
