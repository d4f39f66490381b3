#include "daemon/kernels/kinds/reduce/accumulator.h"

#include <float.h>

/* Squares keep the count, the sum of d and that of d * d. Slopes keep the count of peaks too. */
static const int sum_counts[] = {[SUMMAND_OTHER] = 1,
                                 [SUMMAND_SQUARE] = 3,
                                 [SUMMAND_POWER] = 1,
                                 [SUMMAND_PEAK] = 1,
                                 [SUMMAND_SLOPE] = 2};

/* A total that counts only where `inside` holds, or always if that has no text. */
struct piece {
    struct total total;
    struct value inside;
};

static int sum_count(const struct total *total) {
    return sum_counts[total->deviations.summand];
}

static bool has_pivot(const struct total *total) {
    return total->deviations.summand != SUMMAND_OTHER;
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

struct total total_start(struct code *code, struct total kind, const char *stem, int lanes) {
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
static struct total moved(struct code *code, struct total total, struct value pivot) {
    struct value *sums = total.sums, d = COMPUTE(code, SUBTRACT, total.pivot, pivot);
    total.pivot = pivot;
    if (total.deviations.summand == SUMMAND_SQUARE) {
        struct value linear = value_multiply_add(code, sums[0], d, sums[1]);
        sums[2] = value_multiply_add(code, d, COMPUTE(code, ADD, sums[1], linear), sums[2]);
        sums[1] = linear;
    } else if (total.deviations.summand == SUMMAND_POWER) {
        sums[0] = COMPUTE(code, MULTIPLY, sums[0], COMPUTE(code, EXP, d));
    } else {
        struct value zero = value_number(code, d.dtype, 0), stays = COMPUTE(code, EQUAL, d, zero);
        if (total.deviations.summand == SUMMAND_SLOPE) {
            struct value fallen = COMPUTE(code, WHERE, stays, zero, sums[0]);
            sums[1] =
                COMPUTE(code, MULTIPLY, COMPUTE(code, ADD, sums[1], fallen), COMPUTE(code, EXP, d));
        }
        sums[0] = COMPUTE(code, WHERE, stays, sums[0], zero);
    }
    return total;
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
        counts[i] = merger->pieces[i].total.sums[0];
        masses[i] = COMPUTE(code, MULTIPLY, counts[i], merger->pieces[i].total.pivot);
    }
    struct value count = join(code, merger, SCALAR_ADD, counts);
    count = COMPUTE(code, MAX, count, value_number(code, count.dtype, 1));
    return COMPUTE(code, DIVIDE, join(code, merger, SCALAR_ADD, masses), count);
}

/* It stays finite, so that an infinite element is not subtracted from itself before its time. */
static struct value common_greatest(struct code *code, const struct merger *merger) {
    struct value *pivots = NEW_ARRAY(code->arena, struct value, merger->count);
    for (int i = 0; i < merger->count; i++)
        pivots[i] = merger->pieces[i].total.pivot;
    struct value top = join(code, merger, SCALAR_MAX, pivots);
    return COMPUTE(code, MIN, top, value_number(code, top.dtype, largest_of(top.dtype)));
}

/* The first piece must always count. */
static struct total merge(struct code *code, const struct merger *merger) {
    struct total merged = merger->pieces[0].total;
    bool squares = merged.deviations.summand == SUMMAND_SQUARE;
    merged.pivot = (squares ? common_mean : common_greatest)(code, merger);
    struct value *sums = NEW_ARRAY(code->arena, struct value, MAX_SUMS * merger->count);
    for (int i = 0; i < merger->count; i++) {
        struct total total = moved(code, merger->pieces[i].total, merged.pivot);
        for (int j = 0; j < sum_count(&merged); j++)
            sums[j * merger->count + i] = total.sums[j];
    }
    for (int j = 0; j < sum_count(&merged); j++)
        merged.sums[j] = join(code, merger, SCALAR_ADD, &sums[j * merger->count]);
    return merged;
}

static void merge_into_first(struct code *code, const struct team *team, const struct piece *pieces,
                             int count) {
    struct total merged = merge(code, &(struct merger){team, pieces, count});
    for (int i = 0; i < sum_count(&merged); i++)
        value_assign(code, pieces[0].total.sums[i], merged.sums[i]);
    value_assign(code, pieces[0].total.pivot, merged.pivot);
}

/* Each element is a total of its own, and its own pivot. Compilers can drop additions of -0. */
static struct piece piece_of(struct code *code, struct total kind, struct chunk chunk) {
    int lanes = (int)chunk.position->lanes;
    kind.pivot = value_spread(code, evaluate(code, kind.deviations.x, chunk.position), lanes);
    for (int i = 0; i < sum_count(&kind); i++)
        kind.sums[i] =
            value_spread(code, value_number(code, kind.node->dtype, i ? -0.0 : 1), lanes);
    return (struct piece){kind, chunk.inside};
}

void total_add_chunks(struct code *code, const struct team *team, const struct total *total,
                      const struct chunk *chunks, int count) {
    if (has_pivot(total)) {
        struct piece *pieces = NEW_ARRAY(code->arena, struct piece, 1 + count);
        pieces[0].total = *total;
        for (int i = 0; i < count; i++)
            pieces[1 + i] = piece_of(code, *total, chunks[i]);
        merge_into_first(code, team, pieces, 1 + count);
        return;
    }
    const struct node *node = total->node;
    for (const struct chunk *chunk = chunks; chunk < chunks + count; chunk++) {
        struct value before = value_part(code, total->sums[0], 0, (int)chunk->position->lanes);
        struct value after =
            accumulate(code, node->scalar, before, node->operands[0], chunk->position);
        value_assign(code, before, either(code, chunk->inside, after, before));
    }
}

void total_add(struct code *code, const struct team *team, const struct total *total,
               struct total more) {
    struct value sums[] = {total->sums[0], more.sums[0]};
    if (has_pivot(total))
        merge_into_first(code, team, (struct piece[]){{*total}, {more}}, 2);
    else
        value_assign(code, sums[0], value_apply(code, total->node->scalar, sums));
}

struct total total_combine(struct code *code, const struct team *team, struct total total) {
    if (has_pivot(&total))
        return merge(code, &(struct merger){team, &(struct piece){total}, 1, .whole_team = true});
    total.sums[0] = team_combine(code, team, total.node->scalar, total.sums[0]);
    return total;
}

/* Corrections might leave a sum of squares a hair below zero. */
struct value total_finish(struct code *code, const struct team *team, struct total total) {
    if (!has_pivot(&total))
        return total_combine(code, team, total).sums[0];
    total = moved(code, total, evaluate(code, total.deviations.centre, team->row));
    struct value sum = team_combine(code, team, SCALAR_ADD, total.sums[sum_count(&total) - 1]);
    return COMPUTE(code, MAX, sum, value_number(code, sum.dtype, 0));
}

/* The room for one value of each part of each row. */
static int64_t plane_bytes(const struct code *code, const struct total *total) {
    return divide_up(total->node->count * code->schedule.parts, 2) * 16;
}

int64_t total_scratch_bytes(const struct code *code, const struct total *total) {
    return (sum_count(total) + has_pivot(total)) * plane_bytes(code, total);
}

struct total total_load(struct code *code, struct total kind, int64_t region,
                        const struct index *position) {
    for (int i = 0; i < sum_count(&kind); i++, region += plane_bytes(code, &kind))
        kind.sums[i] = scratch_load(code, region, kind.node->dtype, position);
    if (has_pivot(&kind))
        kind.pivot = scratch_load(code, region, kind.node->dtype, position);
    return kind;
}

void total_store(struct code *code, struct total total, int64_t region,
                 const struct index *position) {
    for (int i = 0; i < sum_count(&total); i++, region += plane_bytes(code, &total))
        scratch_store(code, region, position, total.sums[i]);
    if (has_pivot(&total))
        scratch_store(code, region, position, total.pivot);
}
