#include "daemon/kernels/kinds/reduce/accumulator.h"

#include <float.h>

/* Squares keep the count, the sum of d and that of d * d. Slopes keep the count of peaks too. */
static const int sum_counts[] = {[SUMMAND_OTHER] = 1,
                                 [SUMMAND_SQUARE] = 3,
                                 [SUMMAND_POWER] = 1,
                                 [SUMMAND_PEAK] = 1,
                                 [SUMMAND_SLOPE] = 2};

/* An accumulator that counts only where `inside` holds, or always if that has no text. */
struct piece {
    struct accumulator accumulator;
    struct value inside;
};

static int sum_count(const struct accumulator *accumulator) {
    return sum_counts[accumulator->deviations.summand];
}

static bool has_pivot(const struct accumulator *accumulator) {
    return accumulator->deviations.summand != SUMMAND_OTHER;
}

static struct value identity_of(struct code *code, enum scalar scalar, enum gpufuse_dtype dtype) {
    return value_literal(code, dtype, scalar_identity(scalar, dtype));
}

static double largest_of(enum gpufuse_dtype dtype) {
    return dtype == GPUFUSE_F64 ? DBL_MAX : FLT_MAX;
}

static struct value either(struct code *code, struct value inside, struct value after,
                           struct value before) {
    return inside.text ? COMPUTE(code, WHERE, inside, after, before) : after;
}

struct accumulator accumulator_start(struct code *code, struct accumulator kind, const char *stem,
                                     int lanes) {
    enum gpufuse_dtype dtype = kind.node->dtype;
    if (has_pivot(&kind)) {
        double pivot = kind.deviations.summand == SUMMAND_SQUARE ? 0 : -largest_of(dtype);
        lanes = (int)code->row->lanes;
        kind.pivot = value_variable(code, "pivot", value_number(code, dtype, pivot), lanes);
    }
    for (int i = 0; i < sum_count(&kind); i++)
        kind.sums[i] =
            value_variable(code, stem, identity_of(code, kind.node->scalar, dtype), lanes);
    return kind;
}

/* The same elements' sums about another pivot. For all but squares, that is not a lower one. */
static struct accumulator moved(struct code *code, struct accumulator accumulator,
                                struct value pivot) {
    struct value *sums = accumulator.sums, d = COMPUTE(code, SUBTRACT, accumulator.pivot, pivot);
    accumulator.pivot = pivot;
    if (accumulator.deviations.summand == SUMMAND_SQUARE) {
        struct value linear = value_multiply_add(code, sums[0], d, sums[1]);
        sums[2] = value_multiply_add(code, d, COMPUTE(code, ADD, sums[1], linear), sums[2]);
        sums[1] = linear;
    } else if (accumulator.deviations.summand == SUMMAND_POWER) {
        sums[0] = COMPUTE(code, MULTIPLY, sums[0], COMPUTE(code, EXP, d));
    } else {
        struct value zero = value_number(code, d.dtype, 0), stays = COMPUTE(code, EQUAL, d, zero);
        if (accumulator.deviations.summand == SUMMAND_SLOPE) {
            struct value fallen = COMPUTE(code, WHERE, stays, zero, sums[0]);
            sums[1] =
                COMPUTE(code, MULTIPLY, COMPUTE(code, ADD, sums[1], fallen), COMPUTE(code, EXP, d));
        }
        sums[0] = COMPUTE(code, WHERE, stays, sums[0], zero);
    }
    return accumulator;
}

/* Pieces being merged, and whether those of the whole team join them. */
struct merger {
    const struct team *team;
    const struct piece *pieces;
    int count;
    bool whole_team;
};

/* Combines one value for each piece. */
static struct value join(struct code *code, const struct merger *merger, enum scalar scalar,
                         const struct value *values) {
    struct value joined = team_fold_lanes(code, merger->team, scalar, values[0]);
    for (int i = 1; i < merger->count; i++) {
        struct value more = team_fold_lanes(code, merger->team, scalar, values[i]);
        joined = either(code, merger->pieces[i].inside,
                        value_apply(code, scalar, (struct value[]){joined, more}), joined);
    }
    return merger->whole_team ? team_combine(code, merger->team, scalar, joined) : joined;
}

static struct value common_mean(struct code *code, const struct merger *merger) {
    struct value *counts = NEW_ARRAY(code->arena, struct value, merger->count);
    struct value *masses = NEW_ARRAY(code->arena, struct value, merger->count);
    for (int i = 0; i < merger->count; i++) {
        counts[i] = merger->pieces[i].accumulator.sums[0];
        masses[i] = COMPUTE(code, MULTIPLY, counts[i], merger->pieces[i].accumulator.pivot);
    }
    struct value count = join(code, merger, SCALAR_ADD, counts);
    count = COMPUTE(code, MAX, count, value_number(code, count.dtype, 1));
    return COMPUTE(code, DIVIDE, join(code, merger, SCALAR_ADD, masses), count);
}

/* It stays finite, so that an infinite element is not subtracted from itself before its time. */
static struct value common_greatest(struct code *code, const struct merger *merger) {
    struct value *pivots = NEW_ARRAY(code->arena, struct value, merger->count);
    for (int i = 0; i < merger->count; i++)
        pivots[i] = merger->pieces[i].accumulator.pivot;
    struct value top = join(code, merger, SCALAR_MAX, pivots);
    return COMPUTE(code, MIN, top, value_number(code, top.dtype, largest_of(top.dtype)));
}

/* The first piece must always count. */
static struct accumulator merge(struct code *code, const struct merger *merger) {
    struct accumulator merged = merger->pieces[0].accumulator;
    bool squares = merged.deviations.summand == SUMMAND_SQUARE;
    merged.pivot = (squares ? common_mean : common_greatest)(code, merger);
    struct value *sums = NEW_ARRAY(code->arena, struct value, MAX_SUMS * merger->count);
    for (int i = 0; i < merger->count; i++) {
        struct accumulator accumulator = moved(code, merger->pieces[i].accumulator, merged.pivot);
        for (int j = 0; j < sum_count(&merged); j++)
            sums[j * merger->count + i] = accumulator.sums[j];
    }
    for (int j = 0; j < sum_count(&merged); j++)
        merged.sums[j] = join(code, merger, SCALAR_ADD, &sums[j * merger->count]);
    return merged;
}

static void merge_into_first(struct code *code, const struct team *team, const struct piece *pieces,
                             int count) {
    struct accumulator merged =
        merge(code, &(struct merger){.team = team, .pieces = pieces, .count = count});
    for (int i = 0; i < sum_count(&merged); i++)
        value_assign(code, pieces[0].accumulator.sums[i], merged.sums[i]);
    value_assign(code, pieces[0].accumulator.pivot, merged.pivot);
}

/* Each element is an accumulator of its own, and its own pivot. Compilers can drop additions of -0.
 */
static struct piece piece_of(struct code *code, struct accumulator kind, struct chunk chunk) {
    int lanes = (int)chunk.position->lanes;
    kind.pivot = value_spread(code, evaluate(code, kind.deviations.x, chunk.position), lanes);
    for (int i = 0; i < sum_count(&kind); i++)
        kind.sums[i] =
            value_spread(code, value_number(code, kind.node->dtype, i ? -0.0 : 1), lanes);
    return (struct piece){.accumulator = kind, .inside = chunk.inside};
}

void accumulator_add_chunks(struct code *code, const struct team *team,
                            const struct accumulator *accumulator, const struct chunk *chunks,
                            int count) {
    if (has_pivot(accumulator)) {
        struct piece *pieces = NEW_ARRAY(code->arena, struct piece, 1 + count);
        pieces[0].accumulator = *accumulator;
        for (int i = 0; i < count; i++)
            pieces[1 + i] = piece_of(code, *accumulator, chunks[i]);
        merge_into_first(code, team, pieces, 1 + count);
        return;
    }
    const struct node *node = accumulator->node;
    for (const struct chunk *chunk = chunks; chunk < chunks + count; chunk++) {
        struct value before =
            value_part(code, accumulator->sums[0], 0, (int)chunk->position->lanes);
        struct value after =
            accumulate(code, node->scalar, before, node->operands[0], chunk->position);
        if (!accumulator_is_extreme(accumulator))
            after = either(code, chunk->inside, after, before);
        value_assign(code, before, after);
    }
}

void accumulator_add(struct code *code, const struct team *team,
                     const struct accumulator *accumulator, struct accumulator more) {
    struct value sums[] = {accumulator->sums[0], more.sums[0]};
    if (has_pivot(accumulator))
        merge_into_first(code, team,
                         (struct piece[]){{.accumulator = *accumulator}, {.accumulator = more}}, 2);
    else
        value_assign(code, sums[0], value_apply(code, accumulator->node->scalar, sums));
}

struct accumulator accumulator_combine(struct code *code, const struct team *team,
                                       struct accumulator accumulator) {
    if (has_pivot(&accumulator))
        return merge(code, &(struct merger){.team = team,
                                            .pieces = &(struct piece){.accumulator = accumulator},
                                            .count = 1,
                                            .whole_team = true});
    accumulator.sums[0] = team_combine(code, team, accumulator.node->scalar, accumulator.sums[0]);
    return accumulator;
}

/* Corrections might leave a sum of squares a hair below zero. */
struct value accumulator_finish(struct code *code, const struct team *team,
                                struct accumulator accumulator) {
    if (!has_pivot(&accumulator))
        return accumulator_combine(code, team, accumulator).sums[0];
    accumulator =
        moved(code, accumulator, evaluate(code, accumulator.deviations.centre, team->row));
    struct value sum =
        team_combine(code, team, SCALAR_ADD, accumulator.sums[sum_count(&accumulator) - 1]);
    return COMPUTE(code, MAX, sum, value_number(code, sum.dtype, 0));
}

/* The room for one value of each part of each row. */
static struct size plane_bytes(const struct code *code, const struct accumulator *accumulator) {
    return TIMES(OVER_UP(TIMES(accumulator->node->count, code->schedule.parts), 2), 16);
}

struct size accumulator_scratch_bytes(const struct code *code,
                                      const struct accumulator *accumulator) {
    return TIMES(sum_count(accumulator) + has_pivot(accumulator), plane_bytes(code, accumulator));
}

struct accumulator accumulator_load(struct code *code, struct accumulator kind, struct size region,
                                    const struct index *position) {
    for (int i = 0; i < sum_count(&kind); i++, region = PLUS(region, plane_bytes(code, &kind)))
        kind.sums[i] = scratch_load(code, region, kind.node->dtype, position);
    if (has_pivot(&kind))
        kind.pivot = scratch_load(code, region, kind.node->dtype, position);
    return kind;
}

void accumulator_store(struct code *code, struct accumulator accumulator, struct size region,
                       const struct index *position) {
    for (int i = 0; i < sum_count(&accumulator);
         i++, region = PLUS(region, plane_bytes(code, &accumulator)))
        scratch_store(code, region, position, accumulator.sums[i]);
    if (has_pivot(&accumulator))
        scratch_store(code, region, position, accumulator.pivot);
}
