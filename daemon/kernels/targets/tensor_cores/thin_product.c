/* The step of a thin product on tensor cores. The weights are mma.sync's left factor, 16 lines at a
 * time, and the rows its right, 8 at a time. A sum may take its terms in any order, so each
 * work-item supplies just the run that it has loaded, and nothing passes through local memory.
 *
 * That has a warp read 64 bytes from each of 8 lines, which memory likes less than 512 from one. So
 * with one row, the step is given 8 pieces of a line and of the row in place of 8 of each. */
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

/* A register that some path leaves unset would be kept through all the other bodies of a convoy. */
static void start(struct code *code, const struct thin *thin) {
    int repeat = code->schedule.repeat;
    function_of_multiply(code, code->group->anchor->operands[0]->dtype);
    halves_add_type(code);
    emit(code,
         "float sums[%d][%d][4] = {{{0}}};\nhalves lines[%d][%d] = {0}, vectors[%d][%d] = {0};",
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
        halves_fetch(code, vector, factor, position, NULL);
        emit(code, "%s.words = %s;\n}", vector,
             halves_part(code, vector, factor, position, 0, (struct value){0}).text);
    }
}

/* Beside codes, the rows would take too many registers. */
static bool rows_come_early(const struct thin *thin, const struct chunk *chunks) {
    return !thin->keeps_rows && chunks->position->lanes == HALVES_EACH;
}

/* Another warp wants the other half of the cache's line. */
static const char *function_of_load(struct code *code) {
    code_add_function(
        code, "uint4 load_weights(global const void *from) {\n"
              "uint a, b, c, d;\n"
              "asm volatile(\"ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];\"\n"
              "             : \"=r\"(a), \"=r\"(b), \"=r\"(c), \"=r\"(d) : \"l\"(from));\n"
              "return (uint4)(a, b, c, d);\n"
              "}");
    return "load_weights";
}

static void fetch_lines(struct code *code, const struct thin *thin, const struct chunk *chunks) {
    for (int turn = 0; turn < code->schedule.repeat; turn++)
        for (int i = 0; i < thin->line_count; i++)
            halves_fetch(code, PRINT(code, "lines[%d][%d]", turn, i), thin->lines[i].weights,
                         thin_weight_position(code, thin, thin->lines[i], chunks[turn].position),
                         function_of_load);
}

static void fetch_early_rows(struct code *code, const struct thin *thin,
                             const struct chunk *chunks) {
    for (int turn = 0; rows_come_early(thin, chunks) && turn < code->schedule.repeat; turn++)
        fetch_rows(code, thin, turn, chunks[turn].position);
}

static const char two_steps[] = //
    "multiply(${sums}, (uint4)(${a}.x, ${b}.x, ${a}.y, ${b}.y), ${vector}.lo);\n"
    "multiply(${sums}, (uint4)(${a}.z, ${b}.z, ${a}.w, ${b}.w), ${vector}.hi);";

static void multiply_part(struct code *code, const struct thin *thin, int turn, struct chunk chunk,
                          int part) {
    const char *lines[MAX_LINES];
    bool shuffles = true;
    for (int i = 0; i < thin->line_count; i++)
        shuffles &=
            halves_are_nibbles(code, thin->lines[i].weights,
                               thin_weight_position(code, thin, thin->lines[i], chunk.position));
    for (int i = 0; i < thin->line_count; i++)
        lines[i] = (shuffles ? halves_part_shuffled : halves_part)(
                       code, PRINT(code, "lines[%d][%d]", turn, i), thin->lines[i].weights,
                       thin_weight_position(code, thin, thin->lines[i], chunk.position), part,
                       chunk.inside)
                       .text;
    for (int set = 0; set < row_sets(code); set++) {
        struct value vector = value_define(code, GPUFUSE_U32, 4, "vectors[%d][%d].words & (uint)%s",
                                           turn, set, chunk.inside.text ? chunk.inside.text : "-1");
        if (shuffles)
            vector = halves_shuffle(code, vector);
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

/* Only the diagonal of the step's result counts. */
static void hand_over_row(struct code *code, const struct thin *thin) {
    emit(code,
         "#pragma unroll\n"
         "for (int i = 0; i < %d; i++)\n"
         "    if (item %% 4 == item %% 32 / 8)\n"
         "        partials[slice / 4][0][i * ACROSS + place] =\n"
         "            item / 4 %% 2 ? sums[i / 2][0][i %% 2 * 2 + 1] : sums[i / 2][0][i %% 2 * 2];",
         thin->line_count);
}

#define STEP(run, finish)                                                                          \
    {                                                                                              \
        .along = (run), .across = 8, .pooled = 4, .width = width_of, .start = start,               \
        .fetch_lines = fetch_lines, .fetch_rows = fetch_early_rows, .multiply = multiply,          \
        .hand_over = (finish)                                                                      \
    }

static const struct thin_step *step_for(const struct plan *plan, const struct group *group) {
    static const struct thin_step of_rows = STEP(4, hand_over),
                                  of_one_row = STEP(WARP, hand_over_row);
    return thin_rows(plan, group) == 1 ? &of_one_row : &of_rows;
}

bool tensor_cores_take_thin_product(const struct subject *subject) {
    enum gpufuse_dtype dtype = subject->group->anchor->operands[0]->dtype;
    bool takes = tensor_cores_suit(subject) && dtype_is_half(dtype);
    for (const struct group *group = subject->group; group; group = group->sibling)
        takes &= !group->twin || group->twin->operands[1]->dtype == dtype;
    return takes && subject->target->max_work_group >= WARP;
}

static struct schedule rows_for(const struct subject *subject) {
    return (struct schedule){.lanes = HALVES_EACH,
                             .tile_m = thin_rows(subject->plan, subject->group)};
}

static int likely_width(const struct subject *subject) {
    return subject->group->anchor->operands[1]->unpacking ? WIDEST : HALVES_EACH;
}

static struct schedule guess(const struct subject *subject) {
    return thin_guess(subject, step_for(subject->plan, subject->group), rows_for(subject),
                      likely_width(subject));
}

static struct schedule guess_leg(const struct subject *subject, int items) {
    return thin_guess_leg(subject, step_for(subject->plan, subject->group), rows_for(subject),
                          likely_width(subject), items);
}

static bool fits(const struct subject *subject, const struct schedule *schedule) {
    return schedule->lanes == HALVES_EACH && schedule->work_group >= WARP &&
           schedule->tile_m == thin_rows(subject->plan, subject->group) &&
           thin_fits(subject, step_for(subject->plan, subject->group), schedule);
}

static struct outline write_thin(struct code *code, int phase) {
    (void)phase;
    return thin_write(code, step_for(code->plan, code->group));
}

const struct kind tensor_core_thin_kind = {.guess = guess,
                                           .guess_leg = guess_leg,
                                           .fits = fits,
                                           .propose = thin_propose,
                                           .write = write_thin};
