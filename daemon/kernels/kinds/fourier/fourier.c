/* Fourier transforms of rows, `tile_m` of them for each work-group.
 *
 * There is a pass for each factor of the length, in which a work-item transforms so many elements
 * in registers. The first reads the operands, and the last stores the result. Between passes the
 * rows are in local memory, in an order (Stockham's) that leaves the result sorted.
 */
#include "daemon/graph/primitives/fourier.h"
#include "daemon/kernels/kinds/fourier/butterfly.h"
#include "daemon/kernels/kinds/kind.h"

#include <stdlib.h>

#define USUAL_ITEMS 128
#define LEAST_ROWS_ACROSS 8
#define MOST_UNROLLED_WEIGHT 96 /* of the work before and after */

/* Where neighbours in memory belong to different rows, so do neighbouring work-items. */
struct fourier {
    const struct node *node;
    int length;
    struct factoring way;
    bool reads_across, writes_across;
};

/* From transforms of length `done` to those of `radix` times that. A row has `apart` tasks. */
struct radix_pass {
    int done, radix, apart, tasks;
    bool is_first, is_last;
    bool is_in_place; /* each work-item has one task, so it can write where others have read */
};

static int64_t probe_buffer(const struct plan *plan, size_t buffer, int64_t position) {
    const struct layout *layout = plan->buffers[buffer].layout;
    return layout ? layout_probe(layout, position) : position;
}

/* Where the first tensor that an element comes of has it. This only steers the order of work. */
static int64_t probe_source(const struct plan *plan, const struct group *group,
                            const struct node *node, int64_t position) {
    if (group_loads(group, node))
        return probe_buffer(plan, group->placements[node->id].buffer, position);
    if (node->primitive == NODE_VIEW)
        position = layout_probe(node->layout, position);
    else if (node->primitive != NODE_SCALAR)
        return position;
    return probe_source(plan, group, node->operands[0], position);
}

static int64_t probe_sink(const struct plan *plan, const struct sink *sink, int64_t position) {
    return probe_buffer(plan, sink->buffer,
                        sink->scatter ? layout_probe(sink->scatter, position) : position);
}

static struct fourier fourier_of(const struct plan *plan, const struct group *group) {
    const struct node *node = group->anchor;
    struct fourier fourier = {.node = node, .length = (int)size_pin(node->ordering->length)};
    fourier.way = fourier_factor(fourier.length, node->dtype);
    if (size_estimate(node->ordering->rows) == 1)
        return fourier;
    int64_t in[3], out[3]; /* the first element, the next of its row, and the next row's first */
    for (int i = 0; i < 3; i++) {
        in[i] = probe_source(plan, group, node->operands[0], i < 2 ? i : fourier.length);
        out[i] = probe_sink(plan, group->sinks, 2 * (i < 2 ? i : node->ordering->kept.at_hand));
    }
    fourier.reads_across = llabs(in[2] - in[0]) < llabs(in[1] - in[0]);
    fourier.writes_across = llabs(out[2] - out[0]) < llabs(out[1] - out[0]);
    return fourier;
}

static struct radix_pass pass_of(const struct fourier *fourier, const struct schedule *schedule,
                                 int number) {
    struct radix_pass pass = {.done = 1,
                              .radix = fourier->way.radices[number],
                              .is_first = number == 0,
                              .is_last = number == fourier->way.passes - 1};
    for (int i = 0; i < number; i++)
        pass.done *= fourier->way.radices[i];
    pass.apart = fourier->length / pass.radix;
    pass.tasks = pass.apart * schedule->tile_m;
    pass.is_in_place = !pass.is_first && !pass.is_last && pass.tasks <= schedule->work_group;
    return pass;
}

/* Of the rows, in local memory. */
static int count_copies(const struct fourier *fourier, const struct schedule *schedule) {
    for (int number = 1; number < fourier->way.passes - 1; number++)
        if (!pass_of(fourier, schedule, number).is_in_place)
            return 2;
    return 1;
}

static void open_elements(struct code *code, const struct radix_pass *pass, int first,
                          bool unrolls) {
    emit(code, "%sfor (int i = %d; i < %d; i++) {",
         unrolls && !code->family->prefers_loops ? "#pragma unroll\n" : "", first, pass->radix);
}

static bool is_light(const struct code *code) {
    return code->group->weight <= MOST_UNROLLED_WEIGHT;
}

static const struct index *position_of(struct code *code, struct size length, const char *column) {
    const struct index *row = index_variable(code, "row", code->group->anchor->ordering->rows, 1);
    return index_scale_add(code, row, length, index_declare(code, "column", length, column));
}

static void multiply_element(struct code *code, const struct node *factors,
                             const struct index *pair) {
    struct value element = {.text = "x[i]", .dtype = code->group->anchor->dtype, .lanes = 2};
    struct value factor =
        value_spread(code, evaluate(code, factors, index_lanes(code, pair, 2)), 2);
    emit(code, "x[i] = %s;\n}", complex_times(code, element, factor.text).text);
}

static void read_operands(struct code *code, const struct node *node,
                          const struct radix_pass *pass) {
    open_elements(code, pass, 0, is_light(code));
    const struct index *position =
        position_of(code, node->ordering->length, PRINT(code, "j + i * %d", pass->apart));
    struct value real = evaluate(code, node->operands[0], position);
    emit(code, "x[i] = (%s)(%s, %s);\n}", type_name(code, node->dtype, 2), real.text,
         evaluate(code, node->operands[1], position).text);
}

static void read_tile(struct code *code, const struct node *node, const struct radix_pass *pass,
                      int side) {
    open_elements(code, pass, 0, true);
    emit(code, "x[i] = tile[%d][own][gapped(j) + i * gapped(%d)];\n}", side, pass->apart);
    open_elements(code, pass, 1, true);
    multiply_element(
        code, node->operands[2],
        index_declare(code, "root", node->ordering->length, PRINT(code, "k + i * %d", pass->done)));
}

static void write_tile(struct code *code, const struct radix_pass *pass, int side) {
    open_elements(code, pass, 0, true);
    emit(code, "tile[%d][own][gapped((j - k) * %d + k) + i * gapped(%d)] = x[i];\n}", side,
         pass->radix, pass->done);
}

static void write_results(struct code *code, const struct node *node,
                          const struct radix_pass *pass) {
    struct size kept = node->ordering->kept;
    bool keeps_all = SAME(kept, node->ordering->length);
    const char *column = PRINT(code, "j + i * %d", pass->apart);
    if (!keeps_all)
        code_declare_size(code, "kept", kept);
    if (node->operands[3]) {
        open_elements(code, pass, 0, is_light(code));
        multiply_element(
            code, node->operands[3],
            position_of(code, kept,
                        keeps_all ? column : PRINT(code, "min((index)%s, kept - 1)", column)));
    }
    emit(code, "if (group * ROWS + own < rows) {");
    open_elements(code, pass, 0, is_light(code));
    if (!keeps_all)
        emit(code, "if (%s >= kept)\n    continue;", column);
    const struct index *position = index_lanes(code, position_of(code, kept, column), 2);
    supply(code, node, position, value_define(code, node->dtype, 2, "x[i]"));
    sinks_store(code, node->count, position);
    emit(code, "}\n}");
}

/* Returns the copy that then has the rows. Those past the last repeat it. */
static int write_pass(struct code *code, const struct fourier *fourier, struct radix_pass pass,
                      int side) {
    const struct node *node = fourier->node;
    if (pass.is_in_place)
        emit(code, "{\nconst uint task = min(item, %d);", pass.tasks - 1);
    else
        emit(code, "for (uint task = item; task < %d; task += GROUP) {", pass.tasks);
    if (pass.is_first ? fourier->reads_across : pass.is_last && fourier->writes_across)
        emit(code, "const int own = task %% ROWS, j = task / ROWS;");
    else
        emit(code, "const int own = task / %d, j = task %% %d;", pass.apart, pass.apart);
    emit(code,
         "const int k = (uint)j %% %d;\n"
         "const index row = min(group * ROWS + own, rows - 1);\n"
         "%s x[%d];",
         pass.done, type_name(code, node->dtype, 2), pass.radix);
    if (pass.is_first)
        read_operands(code, node, &pass);
    else
        read_tile(code, node, &pass, side);
    butterfly_write(code, pass.radix);
    if (pass.is_last) {
        write_results(code, node, &pass);
    } else if (pass.is_in_place) {
        emit(code, "barrier(CLK_LOCAL_MEM_FENCE);\nif (item < %d) {", pass.tasks);
        write_tile(code, &pass, side);
        emit(code, "}");
    } else {
        side = pass.is_first ? 0 : 1 - side;
        write_tile(code, &pass, side);
    }
    emit(code, pass.is_last ? "}" : "}\nbarrier(CLK_LOCAL_MEM_FENCE);");
    return side;
}

static struct outline write_fourier(struct code *code, int phase) {
    (void)phase;
    struct fourier fourier = fourier_of(code->plan, code->group);
    struct size rows = fourier.node->ordering->rows;
    code_define(code, "ROWS", code->schedule.tile_m);
    code_declare_size(code, "rows", rows);
    if (fourier.way.passes > 1) {
        butterfly_add_gaps(code, fourier.way.gap_after);
        emit_first(code, "local %s tile[%d][ROWS][%d];", type_name(code, fourier.node->dtype, 2),
                   count_copies(&fourier, &code->schedule), fourier.way.pitch);
    }
    emit_work_item(code);
    for (int number = 0, side = 0; number < fourier.way.passes; number++)
        side = write_pass(code, &fourier, pass_of(&fourier, &code->schedule, number), side);
    return (struct outline){.work_groups = OVER_UP(rows, code->schedule.tile_m)};
}

static bool fourier_fits(const struct subject *subject, const struct schedule *schedule) {
    struct fourier fourier = fourier_of(subject->plan, subject->group);
    if (schedule->lanes != 2 || schedule->tile_m < 1 || schedule->tile_m > 1024)
        return false;
    size_t elements =
        (size_t)count_copies(&fourier, schedule) * schedule->tile_m * fourier.way.pitch;
    return elements * 2 * dtype_size(fourier.node->dtype) <= target_tile_bytes(subject->target);
}

/* A work-item for each task of the second pass, which can then be in place. */
static struct schedule schedule_for(const struct subject *subject, int items, int least_across) {
    struct fourier fourier = fourier_of(subject->plan, subject->group);
    int tasks = fourier.length / fourier.way.radices[fourier.way.passes > 1];
    int least = fourier.reads_across || fourier.writes_across ? least_across : 1;
    for (struct schedule schedule = {.lanes = 2, .tile_m = MAX(items / tasks, least)};;
         schedule.tile_m /= 2) {
        int wanted = (int)CLAMP(divide_up((int64_t)schedule.tile_m * tasks, 32) * 32, 32, 256);
        schedule.work_group = subject->family->lone_teams ? 1 : subject_work_group(subject, wanted);
        if (schedule.tile_m == 1 || fourier_fits(subject, &schedule))
            return schedule;
    }
}

static struct schedule guess_fourier(const struct subject *subject) {
    return schedule_for(subject, USUAL_ITEMS, LEAST_ROWS_ACROSS);
}

static void propose_fourier(struct candidates *candidates) {
    for (int items = 32; items <= 2 * USUAL_ITEMS; items *= 2)
        offer(candidates,
              schedule_for(candidates->subject, items, LEAST_ROWS_ACROSS * items / USUAL_ITEMS));
    struct schedule wider = candidates->first;
    wider.work_group *= 2;
    offer(candidates, wider);
}

const struct kind fourier_kind = {.guess = guess_fourier,
                                  .fits = fourier_fits,
                                  .propose = propose_fourier,
                                  .write = write_fourier};
