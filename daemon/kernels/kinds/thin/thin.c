#include "daemon/kernels/kinds/thin/thin.h"

#include "daemon/kernels/writer/body.h"

#define MANY_WEIGHTS (1 << 18) /* which are worth a build for their sizes alone */

typedef void sibling_writer(struct code *code, struct thin *thin, const struct thin_step *step);

const struct index *thin_weight_position(struct code *code, const struct thin *thin,
                                         struct line line, const struct index *depth) {
    return index_scale_add(code, depth, thin->sizes->n, line.column);
}

const struct index *thin_open_row(struct code *code, const struct thin *thin, const char *row) {
    const char *kept = PRINT(code, "min(first_row + (index)(%s), rows - 1)", row);
    emit(code, "{");
    if (code->stacked_jobs)
        code_turn_to_job(code, kept);
    return SAME(thin->sizes->m, 1) ? index_constant(code, 0)
                                   : index_declare(code, "row", thin->sizes->m, kept);
}

static int product_count(const struct group *group) {
    return group->twin ? 2 : 1;
}

static const struct index *declare_column(struct code *code, const struct thin *thin,
                                          const char *column) {
    const char *last = code_size(code, "last", MINUS(thin->sizes->n, 1));
    return index_declare(
        code, "column", thin->sizes->n,
        PRINT(code, "min(tile * (LINES / %d) + %s, %s)", product_count(code->group), column, last));
}

static void declare_lines(struct code *code, struct thin *thin) {
    const struct group *group = code->group;
    for (int i = 0; i < thin->line_count; i++) {
        bool is_twin = group->twin && i % 2;
        const char *column = PRINT(code, "%d * ACROSS + place", i / product_count(group));
        thin->lines[i] = (struct line){
            .weights = (is_twin ? group->twin : group->anchor)->operands[1],
            .column = is_twin ? thin->lines[i - 1].column : declare_column(code, thin, column)};
    }
}

/* A round of vectors from `from` on. One past the end is the last again, and must not count. */
static const struct chunk *declare_chunks(struct code *code, const struct thin *thin,
                                          const struct thin_step *step, int width,
                                          const char *from) {
    int repeat = code->schedule.repeat, slices = thin_shape_of(step, &code->schedule).slices;
    struct size vectors = OVER(thin->sizes->k, width);
    struct chunk *chunks = NEW_ARRAY(code->arena, struct chunk, repeat);
    for (int i = 0; i < repeat; i++) {
        const char *vector = PRINT(code, "%s + %d * SLICES + slice", from, i);
        int64_t rest = vectors.at_hand % ((int64_t)repeat * slices);
        if (rest > 0 && rest < (int64_t)(i + 1) * slices) {
            const char *last = code_size(code, "last", MINUS(vectors, 1));
            chunks[i].inside = value_define(code, GPUFUSE_BOOL, 1, "-(%s <= %s)", vector, last);
            vector = PRINT(code, "min((index)(%s), %s)", vector, last);
        }
        chunks[i].position =
            index_lanes(code, index_declare(code, "depth", vectors, vector), width);
    }
    return chunks;
}

static void write_round(struct code *code, const struct thin *thin, const struct thin_step *step,
                        round_writer *write, const char *from) {
    if (write)
        write(code, thin, declare_chunks(code, thin, step, step->width(code, thin), from));
}

static void ask_for_lines(struct code *code, struct thin *thin, const struct thin_step *step) {
    declare_lines(code, thin);
    write_round(code, thin, step, step->fetch_lines, "0");
}

static void ask_for_rows(struct code *code, struct thin *thin, const struct thin_step *step) {
    declare_lines(code, thin);
    write_round(code, thin, step, step->fetch_rows, "0");
}

static void multiply_lines(struct code *code, struct thin *thin, const struct thin_step *step) {
    declare_lines(code, thin);
    const char *vectors = code_size(code, "vectors", OVER(thin->sizes->k, step->width(code, thin)));
    emit(code, "#pragma unroll 1\nfor (index from = 0;;) {");
    write_round(code, thin, step, step->multiply, "from");
    emit(code, "if ((from += %d * SLICES) >= %s)\n    break;", code->schedule.repeat, vectors);
    write_round(code, thin, step, step->fetch_lines, "from");
    write_round(code, thin, step, step->fetch_rows, "from");
    emit(code, "}");
}

static struct value add_partials(struct code *code, const char *line) {
    struct value sum = value_variable(code, "sum", value_number(code, GPUFUSE_F32, 0), 1);
    emit(code,
         "#pragma unroll 8\nfor (int i = 0; i < PARTIALS; i++)\n    %s += partials[i][down][%s];",
         sum.text, line);
    return sum;
}

static void finish_tile(struct code *code, struct thin *thin, const struct thin_step *step) {
    (void)step;
    const struct group *group = code->group;
    const char *columns = PRINT(code, "(LINES / %d)", product_count(group));
    emit(code,
         "for (int spot = item; spot < ROWS * %s; spot += GROUP) {\n"
         "const int down = spot / %s, across = spot %% %s;",
         columns, columns, columns);
    const struct index *row = thin_open_row(code, thin, "down");
    const struct index *position =
        index_scale_add(code, row, thin->sizes->n, declare_column(code, thin, "across"));
    const char *line = group->twin ? "across / ACROSS * ACROSS + across" : "across";
    supply(code, group->anchor, position, add_partials(code, line));
    if (group->twin)
        supply(code, group->twin, position, add_partials(code, PRINT(code, "%s + ACROSS", line)));
    emit(code, "if (first_row + down < rows && tile * %s + across < %s) {", columns,
         code_size(code, "columns", thin->sizes->n));
    sinks_store(code, group->anchor->count, position);
    emit(code, "}\n}\n}");
}

/* What it writes may have no barrier. */
static void write_for_each(struct code *code, struct thin thin, const struct thin_step *step,
                           sibling_writer *write) {
    const struct group *first = code->group;
    for (int number = 0; code->group; code->group = code->group->sibling, number++) {
        thin.sizes = code->group->anchor->contraction;
        emit(code, "%s{", first->sibling ? PRINT(code, "if (sibling == %d) ", number) : "");
        write(code, &thin, step);
        emit(code, "}");
    }
    code->group = first;
}

/* Work-groups of the same lines follow one another, so that all but one find them in the cache. */
static struct size place_tile(struct code *code, const struct thin *thin) {
    struct size high = OVER_UP(thin->sizes->m, code->schedule.tile_m);
    if (code->stacked_jobs)
        emit(code, "const index rows = jobs, high = 1, first_row = get_global_id(1) * ROWS;");
    else if (SAME(thin->sizes->m, 1))
        emit(code, "const index rows = 1, high = 1, first_row = 0;");
    else
        emit(code,
             "const index rows = %s, high = (rows + ROWS - 1) / ROWS;\n"
             "const index first_row = group %% high * ROWS;",
             code_size(code, "rows", thin->sizes->m));
    emit(code, "index tile = group / high%s;", code->group->sibling ? ", sibling = 0" : "");
    int64_t wide = 0;
    int number = 0;
    for (const struct group *group = code->group; group; group = group->sibling) {
        int64_t tiles = thin_tile_count(group, &code->schedule);
        wide += tiles;
        if (!group->sibling)
            break;
        const char *share = code_size(code, "share", tiles);
        emit(code, "if (sibling == %d && tile >= %s) {\ntile -= %s;\nsibling++;\n}", number++,
             share, share);
    }
    return TIMES(high, wide);
}

/* In a convoy, a work-group's later tiles of one row find it in local memory. */
static void keep_rows(struct code *code, const struct thin *thin) {
    bool may_have_them = code->is_body && !code->is_batched && SAME(thin->sizes->m, 1);
    emit(code, "%s{", may_have_them ? "if (!own_ticket->is_again) " : "");
    prologue_write(code, thin);
    emit(code, "}");
}

struct outline thin_write(struct code *code, const struct thin_step *step) {
    const struct schedule *schedule = &code->schedule;
    struct thin_shape shape = thin_shape_of(step, schedule);
    struct thin thin = {.keeps_rows = prologue_is_wanted(code->plan, code->group),
                        .sizes = code->group->anchor->contraction,
                        .line_count = shape.lines};
    if (schedule->tile_m > 1 && thin_stacks_jobs(code->plan, code->group))
        code_stack_jobs(code, schedule->tile_m);
    code->spells_constants = code->group->anchor->operands[1]->count.at_hand >= MANY_WEIGHTS;
    code_define(code, "ROWS", schedule->tile_m);
    code_define(code, "LINES", schedule->tile_n);
    code_define(code, "ALONG", shape.along);
    code_define(code, "ACROSS", shape.across);
    code_define(code, "SLICES", shape.slices);
    code_define(code, "PARTIALS", shape.slices / step->pooled);
    emit_first(code, "local float partials[PARTIALS][ROWS][LINES + 1];");
    emit_work_item(code);
    emit(code, "const int place = item / ALONG %% ACROSS;\n"
               "const int slice = item / (ALONG * ACROSS) * ALONG + item %% ALONG;");
    struct size work_groups = place_tile(code, &thin);

    step->start(code, &thin);
    if (step->fetch_lines)
        write_for_each(code, thin, step, ask_for_lines);
    body_await_turn(code);
    if (step->fetch_rows && !thin.keeps_rows)
        write_for_each(code, thin, step, ask_for_rows);
    if (thin.keeps_rows)
        keep_rows(code, &thin);
    write_for_each(code, thin, step, multiply_lines);
    step->hand_over(code, &thin);
    emit(code, "barrier(CLK_LOCAL_MEM_FENCE);");
    write_for_each(code, thin, step, finish_tile);
    return (struct outline){.work_groups = work_groups};
}
