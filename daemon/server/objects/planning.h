/* The making of one executable, as the event loop sees it. A planner plans and starts the builds;
 * no thread waits for those, so a plan whose kernels are built never queues behind a compiler; then
 * a planner finishes it, and it joins the plans. */
#pragma once

#include "daemon/server/loop/mailbox.h"
#include "daemon/server/objects/workload.h"

/* What it points to must last until `done`, which is called on the loop. */
struct planning {
    struct workload *workload;
    struct executable_order order; /* its model is filled in */
    struct gate *gate;
    void (*done)(struct planning *planning);

    /* The outcome: a reference, or else an error. */
    struct executable *executable;
    struct gpufuse_error error;

    /* Private. */
    struct detour detour;
    struct program_notice notice;
    struct task waking;
};

void planning_start(struct planning *planning);
