#include "daemon/kernels/kinds/kind.h"

struct commission {
    struct arena *arena;
    struct subject subject;
    const struct schedule *schedule;
    enum tier tier;
    bool as_bodies;
    struct kernel_set *set;
};

const char spaced_function[] = //
    "int spaced(int at) {\n"
    "return at + (at >> 4);\n"
    "}";

void emit_work_item(struct code *code) {
    emit(code, "const index group = get_group_id(0) + get_global_offset(0) / GROUP;\n"
               "const int item = get_local_id(0);");
}

/* Once a work-item has used up its turns, every loop ends after one, and so does this. */
static void emit_loop_check(struct code *code) {
    emit(code,
         "int turns = 0;\n"
         "for (uint rest = (uint)get_global_size(0) | 2; rest > 0; rest >>= 1)\n"
         "    turns++;\n"
         "if (turns < 2)\n"
         "    atomic_max(%s, %uu);",
         code_fault(code), FAULT_LOOP_CUT);
}

void emit_part_bounds(struct code *code, struct size length, const char *length_name, int grain) {
    struct size rounds = OVER_UP(length, grain);
    code_rely_on(code, code->schedule.parts, rounds);
    code_declare_size(code, "rounds", OVER(rounds, code->schedule.parts));
    code_declare_size(code, "longer_parts", MODULO(rounds, code->schedule.parts));
    emit(code,
         "const index begin = (part * rounds + min(part, longer_parts)) * %d;\n"
         "const index end = min(begin + (rounds + (part < longer_parts)) * %d, %s);",
         grain, grain, length_name);
}

/* A kernel is written with 32-bit indices, and again with 64 if any of them might not fit. It is
 * also written again if its census pays. */
static struct outline write_phase(struct commission *commission, int phase) {
    const struct subject *subject = &commission->subject;
    struct census census = {0};
    for (bool wide = false;; census.taken = true) {
        struct code code = {.arena = commission->arena,
                            .plan = subject->plan,
                            .target = subject->target,
                            .family = subject->family,
                            .group = subject->group,
                            .schedule = *commission->schedule,
                            .tier = commission->tier,
                            .is_body = commission->as_bodies,
                            .wide = wide,
                            .census = &census};
        code_start(&code, subject->unit);
        struct outline outline = kind_of(subject)->write(&code, phase);
        if (subject->target->cuts_loops && subject->group->anchor)
            emit_loop_check(&code);
        const char *name = PRINT(&code, "%s_kernel", unit_kind_name(subject->unit->kind));
        struct kernel kernel = code_finish(&code, name, outline.work_groups);
        kernel.slice_grain = outline.slice_grain;
        if (code.overflowed && !wide) {
            wide = true;
        } else if (census.taken || !census.pays) {
            APPEND(commission->arena, commission->set->kernels, commission->set->count, kernel);
            return outline;
        }
    }
}

static void write_phases(struct commission *commission) {
    struct kernel_set *set = commission->set;
    struct outline outline = {.more = true};
    for (int phase = 0; outline.more; phase++) {
        outline = write_phase(commission, phase);
        set->scratch_bytes = size_keep(GREATER(set->scratch_bytes, outline.scratch_bytes));
    }
}

void kernel_set_write_bodies(struct kernel_set *set, const struct plan *plan,
                             const struct unit *unit, const struct schedule *schedule) {
    write_phases(&(struct commission){.arena = set->arena,
                                      .subject = subject_of(plan, unit),
                                      .schedule = schedule,
                                      .as_bodies = true,
                                      .set = set});
}

static void write_set(void *context) {
    struct commission *commission = context;
    commission->set = NEW(commission->arena, struct kernel_set);
    commission->set->arena = commission->arena;
    write_phases(commission);
}

struct kernel_set *kernel_set_write(const struct plan *plan, const struct unit *unit,
                                    const struct schedule *schedule, enum tier tier,
                                    struct gpufuse_error *error) {
    struct commission commission = {.arena = arena_new(error),
                                    .subject = subject_of(plan, unit),
                                    .schedule = schedule,
                                    .tier = tier};
    if (!commission.arena)
        return NULL;
    if (arena_run(commission.arena, write_set, &commission, error) &&
        algebra_check(plan->algebra, error))
        return commission.set;
    arena_free(commission.arena);
    return NULL;
}

void kernel_set_free(struct kernel_set *set) {
    if (set)
        arena_free(set->arena);
}
