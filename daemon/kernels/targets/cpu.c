/* CPUs. A work-group runs on one core, whose caches do the work of local memory, and whose vectors
 * need no alignment. So each work-item has a whole row, or a whole tile, to itself. */
#include "daemon/kernels/kinds/attention/attention.h"
#include "daemon/kernels/kinds/reduce/reduce.h"
#include "daemon/kernels/targets/cpu/functions.h"
#include "daemon/kernels/targets/cpu/kinds.h"
#include "daemon/kernels/targets/targets.h"
#include "daemon/kernels/writer/functions.h"

#define LANES 8
#define MANY_ELEMENTS (1 << 16) /* of a reduction; they pay for a kernel that few others share */
#define BAND_ELEMENTS 32768
#define LEAST_BAND 32 /* rows */

/* A panel is two vectors wide. */
static void complete(struct target *target) {
    target->panel_bytes =
        2 * (int)sizeof(float) * (target->float_lanes >= 2 * LANES ? 2 : 1) * LANES;
}

static const struct kind *choose_kind(const struct subject *subject, const struct kind *portable) {
    if (portable == &map_kind)
        return &cpu_map_kind;
    if (portable == &reduce_kind && cpu_short_rows_suit(subject))
        return &cpu_short_rows_kind;
    if (portable == &sort_kind && cpu_select_suits(subject))
        return &cpu_select_kind;
    if (portable == &fourier_kind && cpu_fourier_suits(subject))
        return &cpu_fourier_kind;
    if (portable == &attention_kind && cpu_attention_suits(subject))
        return &cpu_attention_kind;
    return portable == &product_kind && cpu_product_suits(subject) ? &cpu_product_kind : portable;
}

/* Default schedules. */

/* A sum waits for each addition, however many lanes that has. */
static struct schedule with_widest_vectors(const struct subject *subject,
                                           struct schedule schedule) {
    schedule.repeat = 1;
    schedule.lanes = MAX_LANES;
    while (schedule.lanes > 1 &&
           !(AT_MOST_AT_HAND(schedule.lanes, team_lane_extent(subject->group)) &&
             reduce_kind.fits(subject, &schedule)))
        schedule.lanes /= 2;
    return schedule;
}

/* Going across, a work-group sweeps a band of few rows of the tensor, so that it reads in order. */
static struct schedule guess_reduce(const struct subject *subject) {
    struct schedule schedule = reduce_guess_alone(subject);
    bool is_large = size_estimate(subject->group->anchor->operands[0]->count) >= MANY_ELEMENTS;
    schedule.work_group = 1;
    if (is_large)
        schedule = with_widest_vectors(subject, schedule);
    struct team team = team_measure(subject->group, &schedule);
    int64_t rows = size_estimate(team.row_vectors);
    if (team.across && is_large) {
        schedule.work_group = subject_work_group(subject, 256);
        int64_t width = MIN(rows, schedule.work_group) * schedule.lanes;
        return reduce_split_for(subject, schedule, INT32_MAX,
                                (int)MAX(BAND_ELEMENTS / width, LEAST_BAND));
    }
    if (rows < 256)
        return reduce_split_for(subject, schedule, 4 * subject->target->compute_units,
                                4096 / schedule.repeat);
    schedule.work_group = subject_work_group(subject, team.across ? 256 : 16);
    return schedule;
}

static struct schedule guess(const struct subject *subject, const struct kind *kind) {
    if (kind == &reduce_kind)
        return guess_reduce(subject);
    if (kind == &attention_kind)
        return attention_team_guess(subject, 1);
    return kind->guess(subject);
}

static const char *exp2_by_exp(struct code *code, int lanes) {
    function_of_polynomial_exp(code, lanes);
    return function_add(code, "exp2",
                        "$T exp2_$T($T x) {\n"
                        "return exp_$T(x * 0.693147181f);\n"
                        "}",
                        GPUFUSE_F32, lanes);
}

/* Two multiply-adds of whole vectors. */
static double peak(const struct subject *subject) {
    return 4.0 * subject->target->float_lanes;
}

static bool claims(const struct identity *identity, const struct target *limits) {
    (void)limits;
    return identity->is_cpu;
}

static const struct model_device models[] = {
    {.name = "cpu",
     .limits = {.compute_units = 8,
                .max_work_group = 256,
                .local_bytes = 512 << 10,
                .argument_bytes = 1024,
                .max_buffer_bytes = 16ULL << 30,
                .has_f64 = true}},
    {.name = NULL},
};

const struct family cpu_family = {
    .claims = claims,
    .complete = complete,
    .models = models,
    .vector_lanes = LANES,
    .unaligned_vectors = true,
    .lone_teams = true,
    .caches_rows = true,
    .prefers_loops = true,
    .shares_memory = true,
    .lone_items = true,
    .peak = peak,
    .builtin = cpu_builtin,
    .function = cpu_function,
    .exp2 = exp2_by_exp,
    .choose_kind = choose_kind,
    .guess = guess,
};
