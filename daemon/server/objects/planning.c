#include "daemon/server/objects/planning.h"

static struct planning *planning_of(struct detour *detour) {
    return CONTAINER_OF(detour, struct planning, detour);
}

static void planning_finish(struct detour *detour) {
    struct planning *planning = planning_of(detour);
    if (executable_finish(planning->executable, &planning->error))
        return;
    executable_release(planning->executable);
    planning->executable = NULL;
}

/* Of several that were made at once, the first stays, and so jobs share its launches. */
static void planning_end(struct detour *detour) {
    struct planning *planning = planning_of(detour);
    const struct executable_order *order = &planning->order;
    struct fitting rival = {0};
    if (planning->executable &&
        (order->choices || !plans_find(planning->workload, order->request, &rival) ||
         rival.fit != FIT_SUITS || (order->wants_convoys && rival.executable->lacks_convoys)))
        plans_add(planning->workload, order->request, planning->executable);
    fitting_clear(&rival);
    buffer_free(&rival.room);
    planning->done(planning);
}

static void planning_await_builds(struct task *task) {
    struct planning *planning = CONTAINER_OF(task, struct planning, waking);
    if (!executable_notify(planning->executable, &planning->notice))
        detour_start(&planning->detour, planning->gate, planning_finish, planning_end);
}

static void planning_wake(struct program_notice *notice) {
    struct planning *planning = CONTAINER_OF(notice, struct planning, notice);
    mailbox_post(planning->gate->mailbox, &planning->waking, planning_await_builds);
}

static void planning_plan(struct detour *detour) {
    struct planning *planning = planning_of(detour);
    planning->executable = executable_start(&planning->order, &planning->error);
}

static void planning_resume(struct detour *detour) {
    struct planning *planning = planning_of(detour);
    if (planning->executable)
        planning_await_builds(&planning->waking);
    else
        planning->done(planning);
}

void planning_start(struct planning *planning) {
    planning->order.model = planning->workload->model;
    planning->notice.tell = planning_wake;
    detour_start(&planning->detour, planning->gate, planning_plan, planning_resume);
}
