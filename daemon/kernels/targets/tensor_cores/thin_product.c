/* The step of a thin product on tensor cores. The weights are mma.sync's left factor, 16 lines at a
 * time, and the rows its right, 8 at a time. A sum may take its terms in any order, so each
 * work-item supplies just the run that it has loaded, and nothing passes through local memory. */
#include "daemon/kernels/kinds/thin/thin.h"
#include "daemon/kernels/targets/tensor_cores/halves.h"
#include "daemon/kernels/targets/tensor_cores/tensor_cores.h"

#define STEP_ROWS 8
#define WIDEST 32 /* codes */

static int row_sets(const struct code *code) {
    return (int)divide_up(code->schedule.tile_m, STEP_ROWS);
}

static bool lines_are_codes(struct code *code, const struct thin *thin, int width) {
    if (!SURELY_DIVIDES(width, thin->sizes->k))
        return false;
    const struct index *depth =
        index_lanes(code, index_variable(code, "any", OVER(thin->sizes->k, width), 1), width);
    for (const struct line *line = thin->lines; line < thin->lines + thin->line_count; line++)
        if (!halves_are_codes(code, line->weights, thin_weight_position(code, thin, *line, depth)))
            return false;
    return true;
}

static int width_of(struct code *code, const struct thin *thin) {
    int width = WIDEST;
    while (width > HALVES_EACH && !lines_are_codes(code, thin, width))
        width /= 2;
    return width;
}

static void start(struct code *code, const struct thin *thin) {
    int repeat = code->schedule.repeat;
    function_of_multiply(code, code->group->anchor->operands[0]->dtype);
    halves_add_type(code);
    emit(code, "float sums[%d][%d][4] = {{{0}}};\nhalves lines[%d][%d], vectors[%d][%d];",
         thin->line_count / 2, row_sets(code), repeat, thin->line_count, repeat, row_sets(code));
}

static const char *row_text(struct code *code, int set) {
    return PRINT(code, "min(%d + place, ROWS - 1)", set * STEP_ROWS);
}

static void fetch_rows(struct code *code, const struct thin *thin, int turn,
                       const struct index *depth) {
    for (int set = 0; set < row_sets(code); set++) {
        const char *vector = PRINT(code, "vectors[%d][%d]", turn, set);
        if (thin->keeps_rows) {
            emit(code, "%s.words = %s;", vector, prologue_read(code, row_text(code, set), depth));
            continue;
        }
        const struct node *factor = code->group->anchor->operands[0];
        const struct index *row = thin_open_row(code, thin, row_text(code, set));
        const struct index *position = index_scale_add(code, row, thin->sizes->k, depth);
        halves_fetch(code, vector, factor, position, false);
        emit(code, "%s.words = %s;\n}", vector,
             halves_part(code, vector, factor, position, 0, (struct value){0}).text);
    }
}

/* Beside codes, the rows would take too many registers. */
static bool rows_come_early(const struct thin *thin, const struct chunk *chunks) {
    return !thin->keeps_rows && chunks->position->lanes == HALVES_EACH;
}

static void fetch(struct code *code, const struct thin *thin, const struct chunk *chunks) {
    for (int turn = 0; turn < code->schedule.repeat; turn++) {
        const struct index *depth = chunks[turn].position;
        for (int i = 0; i < thin->line_count; i++)
            halves_fetch(code, PRINT(code, "lines[%d][%d]", turn, i), thin->lines[i].weights,
                         thin_weight_position(code, thin, thin->lines[i], depth), true);
        if (rows_come_early(thin, chunks))
            fetch_rows(code, thin, turn, depth);
    }
}

static const char two_steps[] = //
    "multiply(${sums}, (uint4)(${a}.x, ${b}.x, ${a}.y, ${b}.y), ${vector}.lo);\n"
    "multiply(${sums}, (uint4)(${a}.z, ${b}.z, ${a}.w, ${b}.w), ${vector}.hi);";

static void multiply_part(struct code *code, const struct thin *thin, int turn, struct chunk chunk,
                          int part) {
    const char *lines[MAX_LINES];
    for (int i = 0; i < thin->line_count; i++)
        lines[i] = halves_part(code, PRINT(code, "lines[%d][%d]", turn, i), thin->lines[i].weights,
                               thin_weight_position(code, thin, thin->lines[i], chunk.position),
                               part, chunk.inside)
                       .text;
    for (int set = 0; set < row_sets(code); set++) {
        struct value vector = value_define(code, GPUFUSE_U32, 4, "vectors[%d][%d].words & (uint)%s",
                                           turn, set, chunk.inside.text ? chunk.inside.text : "-1");
        for (int i = 0; i + 1 < thin->line_count; i += 2)
            emit(code, "%s",
                 FILL(code, two_steps, "sums", PRINT(code, "sums[%d][%d]", i / 2, set), //
                      "a", lines[i], "b", lines[i + 1], "vector", vector.text));
    }
}

static void multiply(struct code *code, const struct thin *thin, const struct chunk *chunks) {
    for (int turn = 0; turn < code->schedule.repeat; turn++) {
        const struct index *first = index_first_lane(code, chunks[turn].position);
        for (int part = 0; part < chunks->position->lanes / HALVES_EACH; part++) {
            const struct index *lanes = index_lanes(code, index_constant(code, part), HALVES_EACH);
            if (!rows_come_early(thin, chunks))
                fetch_rows(code, thin, turn, index_scale_add(code, first, 1, lanes));
            multiply_part(code, thin, turn, chunks[turn], part);
        }
    }
}

static void hand_over(struct code *code, const struct thin *thin) {
    emit(code,
         "#pragma unroll\n"
         "for (int i = 0; i < %d; i++) {\n"
         "const int line = i / 2 %% %d, set = i / %d, down = set * 8 + item %% 4 * 2 + i %% 2;\n"
         "if (down < ROWS)\n"
         "    partials[item / 32][down][line * 8 + place] = sums[line / 2][set][i %% 4];\n"
         "}",
         2 * thin->line_count * row_sets(code), thin->line_count, 2 * thin->line_count);
}

static const struct thin_step step = {.along = 4,
                                      .across = 8,
                                      .pooled = 4,
                                      .width = width_of,
                                      .start = start,
                                      .fetch = fetch,
                                      .multiply = multiply,
                                      .hand_over = hand_over};

bool tensor_cores_take_thin_product(const struct subject *subject) {
    enum gpufuse_dtype dtype = subject->group->anchor->operands[0]->dtype;
    bool takes = tensor_cores_suit(subject) && dtype_is_half(dtype);
    for (const struct group *group = subject->group; group; group = group->sibling)
        takes &= !group->twin || group->twin->operands[1]->dtype == dtype;
    return takes && subject->target->max_work_group >= WARP;
}

static struct schedule guess(const struct subject *subject) {
    struct schedule schedule = {.lanes = HALVES_EACH,
                                .tile_m = thin_rows(subject->plan, subject->group)};
    return thin_guess(subject, &step, schedule,
                      subject->group->anchor->operands[1]->unpacking ? WIDEST : HALVES_EACH);
}

static bool fits(const struct subject *subject, const struct schedule *schedule) {
    return schedule->lanes == HALVES_EACH && schedule->work_group >= WARP &&
           schedule->tile_m == thin_rows(subject->plan, subject->group) &&
           thin_fits(subject, &step, schedule);
}

static struct outline write_thin(struct code *code, int phase) {
    (void)phase;
    return thin_write(code, &step);
}

const struct kind tensor_core_thin_kind = {
    .guess = guess, .fits = fits, .propose = thin_propose, .write = write_thin};
