/* The portable step of a thin product: one row, and a vector of sums for each line. */
#include "daemon/kernels/kinds/thin/thin.h"

static int width(struct code *code, const struct thin *thin) {
    (void)thin;
    return code->schedule.lanes;
}

static void start(struct code *code, const struct thin *thin) {
    const char *type = type_name(code, GPUFUSE_F32, code->schedule.lanes);
    emit(code, "%s sums[%d] = {(%s)0};", type, thin->line_count, type);
}

static struct value sums_of(struct code *code, int line) {
    return (struct value){
        .text = PRINT(code, "sums[%d]", line), .dtype = GPUFUSE_F32, .lanes = code->schedule.lanes};
}

static struct value read_left(struct code *code, const struct thin *thin, const struct index *row,
                              const struct index *depth) {
    const struct node *factor = code->group->anchor->operands[0];
    int lanes = (int)depth->lanes;
    if (!thin->keeps_rows)
        return evaluate(code, factor, index_scale_add(code, row, thin->sizes->k, depth));
    const char *bits = PRINT(code, "as_%s(%s)", storage_name(code, factor->dtype, lanes),
                             prologue_read(code, "0", depth));
    return value_decode(code, bits, factor->dtype, lanes);
}

static void multiply(struct code *code, const struct thin *thin, const struct chunk *chunks) {
    const struct index *row = thin_open_row(code, thin, "0");
    for (const struct chunk *chunk = chunks; chunk < chunks + code->schedule.repeat; chunk++) {
        struct value left = read_left(code, thin, row, chunk->position);
        for (int i = 0; i < thin->line_count; i++) {
            struct line line = thin->lines[i];
            struct value weights = evaluate_streaming(
                code, line.weights, thin_weight_position(code, thin, line, chunk->position));
            struct value sums = value_multiply_add(code, left, weights, sums_of(code, i));
            if (chunk->inside.text)
                sums = COMPUTE(code, WHERE, chunk->inside, sums, sums_of(code, i));
            value_assign(code, sums_of(code, i), sums);
        }
    }
    emit(code, "}");
}

static void hand_over(struct code *code, const struct thin *thin) {
    for (int i = 0; i < thin->line_count; i++)
        emit(code, "partials[slice][0][%d * ACROSS + place] = %s;", i,
             team_fold_lanes(code, &(struct team){0}, SCALAR_ADD, sums_of(code, i)).text);
}

static const struct thin_step step = {.along = 32,
                                      .across = 4,
                                      .pooled = 1,
                                      .width = width,
                                      .start = start,
                                      .multiply = multiply,
                                      .hand_over = hand_over};

static int lanes_for(const struct group *group) {
    const struct node *anchor = group->anchor, *weights = anchor->operands[1];
    bool are_wide = weights->dtype == GPUFUSE_F32 && !weights->unpacking;
    return are_wide && anchor->operands[0]->dtype == GPUFUSE_F32 ? 4 : 8;
}

static struct schedule guess(const struct subject *subject) {
    int lanes = lanes_for(subject->group);
    return thin_guess(subject, &step, (struct schedule){.lanes = lanes, .tile_m = 1}, lanes);
}

static struct schedule guess_leg(const struct subject *subject, int items) {
    int lanes = lanes_for(subject->group);
    return thin_guess_leg(subject, &step, (struct schedule){.lanes = lanes, .tile_m = 1}, lanes,
                          items);
}

static bool fits(const struct subject *subject, const struct schedule *schedule) {
    return schedule->lanes == lanes_for(subject->group) && schedule->tile_m == 1 &&
           thin_fits(subject, &step, schedule);
}

static struct outline write_thin(struct code *code, int phase) {
    (void)phase;
    return thin_write(code, &step);
}

const struct kind thin_kind = {.guess = guess,
                               .guess_leg = guess_leg,
                               .fits = fits,
                               .propose = thin_propose,
                               .write = write_thin};
