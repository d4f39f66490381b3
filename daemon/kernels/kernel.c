#include "daemon/kernels/kinds/kind.h"

struct commission {
    struct arena *arena;
    struct subject subject;
    const struct schedule *schedule;
    enum tier tier;
    struct kernel_set *set;
};

void emit_work_item(struct code *code) {
    emit(code, "const index group = get_group_id(0) + get_global_offset(0) / GROUP;\n"
               "const int item = get_local_id(0);");
}

/* A kernel is written with 32-bit indices, and again with 64 if any of them might not fit. */
static struct launch write_step(struct commission *commission, int step) {
    const struct subject *subject = &commission->subject;
    for (bool wide = false;; wide = true) {
        struct code code = {commission->arena, subject->plan,         subject->target,
                            subject->group,    *commission->schedule, commission->tier,
                            .wide = wide};
        code_start(&code, subject->unit);
        struct launch launch = kind_of(subject)->write(&code, step);
        const char *name = PRINT(&code, "%s_kernel", unit_kind_name(subject->unit->kind));
        struct kernel kernel = code_finish(&code, name, launch.groups);
        if (wide || !code.overflowed) {
            APPEND(commission->arena, commission->set->kernels, commission->set->count, kernel);
            return launch;
        }
    }
}

static void write_steps(void *context) {
    struct commission *commission = context;
    struct kernel_set *set = commission->set = NEW(commission->arena, struct kernel_set);
    set->arena = commission->arena;
    struct launch launch = {.more = true};
    for (int step = 0; launch.more; step++) {
        launch = write_step(commission, step);
        set->scratch_bytes = MAX(set->scratch_bytes, launch.scratch_bytes);
    }
}

struct kernel_set *kernel_set_write(const struct plan *plan, const struct unit *unit,
                                    const struct schedule *schedule, enum tier tier,
                                    struct gpufuse_error *error) {
    struct commission commission = {
        arena_new(error), {plan, &plan->target, unit, unit->group}, schedule, tier, NULL};
    if (!commission.arena)
        return NULL;
    if (arena_run(commission.arena, write_steps, &commission, error))
        return commission.set;
    arena_free(commission.arena);
    return NULL;
}

void kernel_set_free(struct kernel_set *set) {
    if (set)
        arena_free(set->arena);
}
