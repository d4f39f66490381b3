#include "daemon/kernels/targets/cpu/matrix_step.h"

#define LONGEST_RUN 64 /* elements that are packed for one working out of their place */

int panel_width(const struct target *target, const struct group *group) {
    return target->panel_bytes / (int)dtype_size(dtype_computed(group->anchor->dtype));
}

/* A side of the block, with the variable that counts along it. */
struct course {
    struct side side;
    const char *name;
    struct size extent; /* of the factor */
};

static const struct index *open_elements(struct code *code, struct course course,
                                         const char *start) {
    emit(code, "for (int %s = %s; %s < %s; %s++) {", course.name, start, course.name,
         course.side.count, course.name);
    const char *last = code_size(code, "last", MINUS(course.extent, 1));
    return index_declare(
        code, course.name, course.extent,
        PRINT(code, "min((index)(%s + %s), %s)", course.side.first, course.name, last));
}

/* Opens two loops: over runs, which divide the extent, and over the vectors of each. */
static const struct index *open_runs(struct code *code, struct course course, int run) {
    const char *shift = code_size(code, "shift", __builtin_ctz(run));
    struct size runs = OVER(course.extent, run);
    int lanes = MIN(run, LANES);
    emit(code, "for (int run = 0; run < %s; run += 1 << %s) {", course.side.count, shift);
    const struct index *number =
        index_declare(code, "run", runs,
                      PRINT(code, "min((index)(%s + run) >> %s, %s)", course.side.first, shift,
                            code_size(code, "last", MINUS(runs, 1))));
    emit(code,
         "#pragma nounroll\n"
         "for (int vector = 0; vector < (1 << %s) / %d; vector++) {\n"
         "const int %s = run + vector * %d;",
         shift, lanes, course.name, lanes);
    const struct index *vector = index_variable(code, "vector", run / lanes, 1);
    return index_scale_add(code, number, run, index_lanes(code, vector, lanes));
}

/* Opens a loop over the `whole` elements that make vectors within the factor. */
static const struct index *open_vectors(struct code *code, struct course course) {
    emit(code,
         "const int whole = min((index)%s, %s - %s) & -%d;\n"
         "for (int %s = 0; %s < whole; %s += %d) {",
         course.side.count, code_size(code, "extent", course.extent), course.side.first, LANES,
         course.name, course.name, course.name, LANES);
    const struct index *first =
        index_declare(code, course.name, MINUS(course.extent, LANES - 1),
                      PRINT(code, "%s + %s", course.side.first, course.name));
    return index_scale_add(code, first, 1, index_lanes(code, index_constant(code, 0), LANES));
}

/* Copies the elements `along` the factor's fast axis, and closes their loop. If no `line` of the
 * slow axis is open, it does so for each. */
static void pack_along(struct code *code, const struct packing *packing, struct course slow,
                       const struct index *line, const struct index *along) {
    bool by_depth = packing->factor.depth_is_fast;
    const struct index *across = line ? line : open_elements(code, slow, "0");
    struct factor_block block = {.factor = packing->factor, .lanes = (int)along->lanes};
    struct fetch fetch = {.position = factor_position(code, &block.factor, packing->batch,
                                                      by_depth ? across : along,
                                                      by_depth ? along : across)};
    struct value value = block_value(code, &block, fetch);
    struct value places[] = {{.text = "outer"}, {.text = "depth"}};
    if (block.lanes > 1 && by_depth == packing->by_depth)
        emit(code, "*(local %s *)&%s = %s;", type_name(code, value.dtype, block.lanes),
             template_fill(code, packing->element, places, 2), value.text);
    else
        block_put(code, &block, packing->element, value);
    emit(code, line ? "}" : "}\n}");
}

/* Vectors go along the factor's lines in memory. Where they become columns of the array, the inner
 * loop goes across the lines, so that the lanes' places are worked out once. */
void block_pack(struct code *code, struct packing packing) {
    struct course outer = {packing.outer, "outer", packing.factor.outer};
    struct course depth = {packing.depth, "depth", packing.factor.depth};
    bool by_depth = packing.factor.depth_is_fast;
    struct course fast = by_depth ? depth : outer, slow = by_depth ? outer : depth;
    const struct index *line = NULL;
    emit(code, "{");
    if (by_depth || !packing.by_depth)
        line = open_elements(code, slow, "0");
    int run = size_alignment(fast.extent, MIN(fast.side.grain, LONGEST_RUN));
    if (2 * run >= LANES) {
        pack_along(code, &packing, slow, line, open_runs(code, fast, run));
        emit(code, "}");
    } else if (SURELY_AT_MOST(fast.extent, LANES - 1)) {
        pack_along(code, &packing, slow, line, open_elements(code, fast, "0"));
    } else {
        pack_along(code, &packing, slow, line, open_vectors(code, fast));
        pack_along(code, &packing, slow, line, open_elements(code, fast, "whole"));
    }
    emit(code, line ? "}\n}" : "}");
}

/* The loop takes all but one of sixteen registers. Unrolled, it would be reordered and spill. */
void step_multiply(struct code *code, struct step step, struct value sums[2 * ROWS]) {
    enum gpufuse_dtype dtype = code->group->anchor->dtype;
    int lanes = panel_width(code->target, code->group) / 2;
    for (int i = 0; i < 2 * ROWS; i++)
        sums[i] = value_variable(code, "sum", value_number(code, dtype, 0), lanes);
    emit(code, "#pragma nounroll\nfor (long depth = 0; depth < %s; depth++) {", step.depths);
    if (step.meanwhile)
        emit(code, "%s", step.meanwhile);
    struct value halves[2];
    for (int half = 0; half < 2; half++)
        halves[half] = value_define(code, dtype, lanes, "vload%d(2 * depth + %d, %s)", lanes, half,
                                    step.panel);
    for (int row = 0; row < ROWS; row++) {
        struct value places[] = {{.text = NUMBER(code, row)}, {.text = "depth"}};
        struct value a =
            value_define(code, dtype, 1, "%s", template_fill(code, step.element, places, 2));
        for (int i = 2 * row; i < 2 * row + 2; i++)
            value_assign(code, sums[i], value_multiply_add(code, a, halves[i % 2], sums[i]));
    }
    emit(code, "}");
}
