/* Fourier transforms on a CPU. A work-item copies several rows into bundles (butterfly.h), takes
 * those through the portable kind's passes, and copies them out. */
#include "daemon/graph/primitives/fourier.h"

#include "daemon/kernels/kinds/fourier/butterfly.h"
#include "daemon/kernels/targets/cpu/kinds.h"

#define LEAST_ROWS 4
#define BLOCK 8 /* columns; their lines stay in the cache, whichever way the rows lie */

static int length_of(const struct node *node) {
    return (int)size_pin(node->ordering->length);
}

/* Opens loops over the first columns of the rows, and declares `number`, their place in a copy. */
static const struct index *open_numbers(struct code *code, struct size columns, int copy) {
    const struct node *node = code->group->anchor;
    const char *end = code_size(code, "columns", columns), *pair = type_name(code, node->dtype, 2);
    emit(code,
         "for (index block = 0; block < %s; block += %d) {\n"
         "for (int lane = 0; lane < height; lane++) {\n"
         "const index row = group * ROWS + lane;\n"
         "for (index column = block; column < min(block + %d, (index)%s); column++) {\n"
         "local %s *number = (local %s *)&tile[%d][gapped(column)] + lane;",
         end, BLOCK, BLOCK, end, pair, pair, copy);
    return index_scale_add(code, index_variable(code, "row", node->ordering->rows, 1), columns,
                           index_variable(code, "column", columns, 1));
}

static const char *pair_at(struct code *code, const struct node *pairs, const struct index *at) {
    return value_spread(code, evaluate(code, pairs, index_lanes(code, at, 2)), 2).text;
}

static void read_rows(struct code *code, const struct node *node) {
    emit(code, "for (int at = 0; height < ROWS && at < PITCH; at++)\n    tile[0][at] = 0;");
    const struct index *position = open_numbers(code, node->ordering->length, 0);
    struct value real = evaluate(code, node->operands[0], position);
    emit(code, "*number = (%s)(%s, %s);\n}\n}\n}", type_name(code, node->dtype, 2), real.text,
         evaluate(code, node->operands[1], position).text);
}

/* From transforms of length `done` to those of `radix` times that. */
static void write_pass(struct code *code, const struct node *node, int done, int radix, int copy) {
    struct value bundle = {.text = "x[i]", .dtype = node->dtype, .lanes = code->schedule.lanes};
    int apart = length_of(node) / radix;
    emit(code,
         "#pragma nounroll\n"
         "for (int j = 0; j < %d; j++) {\n"
         "const int k = (uint)j %% %d;\n"
         "%s x[%d];\n"
         "for (int i = 0; i < %d; i++) {\n"
         "x[i] = tile[%d][gapped(j + i * %d)];",
         apart, done, type_name(code, node->dtype, bundle.lanes), radix, radix, copy, apart);
    if (done > 1) {
        emit(code, "if (i == 0)\n    continue;");
        const struct index *root =
            index_declare(code, "root", node->ordering->length, PRINT(code, "k + i * %d", done));
        emit(code, "x[i] = %s;",
             complex_times(code, bundle, pair_at(code, node->operands[2], root)).text);
    }
    emit(code, "}");
    butterfly_write(code, radix);
    emit(code,
         "for (int i = 0; i < %d; i++)\n"
         "    tile[%d][gapped((j - k) * %d + k + i * %d)] = x[i];\n"
         "}",
         radix, 1 - copy, radix, done);
}

static void write_results(struct code *code, const struct node *node, int copy) {
    const struct index *at = open_numbers(code, node->ordering->kept, copy);
    struct value number = value_define(code, node->dtype, 2, "*number");
    if (node->operands[3])
        number = complex_times(code, number, pair_at(code, node->operands[3], at));
    supply(code, node, index_lanes(code, at, 2), number);
    sinks_store(code, node->count, index_lanes(code, at, 2));
    emit(code, "}\n}\n}");
}

/* A factoring of one pass has no pitch, as the portable kind keeps such a row in registers. */
static int pitch_of(const struct node *node) {
    return MAX(fourier_factor(length_of(node), node->dtype).pitch, length_of(node));
}

static struct outline write_fourier(struct code *code, int phase) {
    (void)phase;
    const struct node *node = code->group->anchor;
    struct factoring way = fourier_factor(length_of(node), node->dtype);
    int rows = code->schedule.lanes / 2;
    code_define(code, "ROWS", rows);
    code_define(code, "PITCH", pitch_of(node));
    code_declare_size(code, "rows", node->ordering->rows);
    butterfly_add_gaps(code, way.gap_after);
    cpu_declare_array(code, type_name(code, node->dtype, 2 * rows), "tile", "[2][PITCH]");
    emit_work_item(code);
    emit(code, "const int height = min(rows - group * ROWS, (index)ROWS);");
    read_rows(code, node);
    for (int pass = 0, done = 1; pass < way.passes; done *= way.radices[pass++])
        write_pass(code, node, done, way.radices[pass], pass % 2);
    write_results(code, node, way.passes % 2);
    return (struct outline){.work_groups = OVER_UP(node->ordering->rows, rows)};
}

static struct schedule bundles_of(int rows) {
    return (struct schedule){.work_group = 1, .lanes = 2 * rows};
}

static bool fits_fourier(const struct subject *subject, const struct schedule *schedule) {
    const struct node *node = subject->group->anchor;
    return schedule->work_group == 1 && schedule->lanes > 2 && !schedule->tile_m &&
           dtype_size(node->dtype) * 2 * pitch_of(node) * schedule->lanes <=
               subject->target->local_bytes;
}

bool cpu_fourier_suits(const struct subject *subject) {
    struct schedule least = bundles_of(2);
    return size_estimate(subject->group->anchor->ordering->rows) >= LEAST_ROWS &&
           fits_fourier(subject, &least);
}

static struct schedule guess_fourier(const struct subject *subject) {
    struct schedule schedule = bundles_of(MAX_LANES / 2);
    while (!fits_fourier(subject, &schedule))
        schedule.lanes /= 2;
    return schedule;
}

static void propose_fourier(struct candidates *candidates) {
    offer(candidates, bundles_of(candidates->first.lanes / 4));
    offer(candidates, bundles_of(candidates->first.lanes));
}

const struct kind cpu_fourier_kind = {.guess = guess_fourier,
                                      .fits = fits_fourier,
                                      .propose = propose_fourier,
                                      .write = write_fourier};
