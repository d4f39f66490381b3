#include "daemon/kernels/writer/index.h"

#include "daemon/kernels/writer/run.h"

struct size last_below(struct size count) {
    return SAME(count, 0) ? count : MINUS(count, 1);
}

static struct index *draft_index(struct code *code, int64_t capacity, struct size constant) {
    struct index *draft =
        arena_allocate(code->arena, 1, sizeof *draft + (size_t)capacity * sizeof(struct term));
    draft->constant = draft->low = draft->high = constant;
    draft->lanes = 1;
    return draft;
}

/* Terms are added in the order that their atoms were made. */
static void add_term(struct index *draft, const struct atom *atom, struct size factor) {
    if (SAME(factor, 0))
        return;
    draft->terms[draft->term_count++] = (struct term){.atom = atom, .factor = factor};
    bool falls = IS_LESS(factor, 0);
    draft->low = PLUS(draft->low, TIMES(factor, falls ? atom->high : atom->low));
    draft->high = PLUS(draft->high, TIMES(factor, falls ? atom->low : atom->high));
    draft->lanes = MAX(draft->lanes, atom->lanes);
}

static const struct index *intern(struct code *code, const struct index *draft) {
    return map_intern(code->arena, &code->indices, draft,
                      sizeof *draft + (size_t)draft->term_count * sizeof(struct term));
}

const struct index *index_of_atom(struct code *code, struct atom atom) {
    atom.serial = 0;
    void **slot = map_slot(code->arena, &code->atoms, &atom, sizeof atom);
    if (!*slot) {
        atom.serial = code->serial++;
        *slot = arena_copy(code->arena, &atom, sizeof atom);
    }
    struct index *draft = draft_index(code, 1, SIZE(0));
    add_term(draft, *slot, SIZE(1));
    return intern(code, draft);
}

const struct index *(index_constant)(struct code *code, struct size constant) {
    return intern(code, draft_index(code, 0, constant));
}

/* The name is copied so that two variables are never one, though a later scope reuse the name. */
const struct index *(index_variable)(struct code *code, const char *name, struct size count,
                                     int lanes) {
    return index_of_atom(code, (struct atom){.kind = ATOM_VARIABLE,
                                             .high = last_below(count),
                                             .lanes = lanes,
                                             .name = PRINT(code, "%s", name)});
}

const struct index *index_completing(struct code *code, const char *name, struct size count,
                                     const struct index *complement, int grain) {
    struct atom atom = *index_variable(code, name, count, 1)->terms[0].atom;
    atom.complement = complement;
    atom.grain = grain;
    return index_of_atom(code, atom);
}

const struct index *index_lanes(struct code *code, const struct index *vector, int lanes) {
    if (lanes == 1)
        return vector;
    struct atom lane = {.kind = ATOM_LANE, .high = SIZE(lanes - 1), .lanes = lanes};
    return index_scale_add(code, vector, lanes, index_of_atom(code, lane));
}

const struct index *(index_scale_add)(struct code *code, const struct index *a, struct size factor,
                                      const struct index *b) {
    struct index *sum = draft_index(code, a->term_count + b->term_count,
                                    PLUS(TIMES(a->constant, factor), b->constant));
    for (int64_t i = 0, j = 0; i < a->term_count || j < b->term_count;) {
        int64_t left = i < a->term_count ? a->terms[i].atom->serial : INT64_MAX;
        int64_t right = j < b->term_count ? b->terms[j].atom->serial : INT64_MAX;
        add_term(sum, left <= right ? a->terms[i].atom : b->terms[j].atom,
                 PLUS(left <= right ? TIMES(a->terms[i].factor, factor) : SIZE(0),
                      right <= left ? b->terms[j].factor : SIZE(0)));
        i += left <= right;
        j += right <= left;
    }
    return intern(code, sum);
}

const struct index *(index_offset)(struct code *code, const struct index *a, struct size offset) {
    return index_scale_add(code, a, 1, index_constant(code, offset));
}

/* a = quotient * divisor + remainder, where the quotient takes the terms that divide exactly. The
 * remainder's least value is from 0 to divisor - 1, but its greatest may be more. */
static struct division separate(struct code *code, const struct index *a, struct size divisor) {
    struct index *whole = draft_index(code, a->term_count, SIZE(0));
    struct index *rest = draft_index(code, a->term_count, a->constant);
    for (int64_t i = 0; i < a->term_count; i++) {
        struct term term = a->terms[i];
        if (SURELY_DIVIDES(divisor, term.factor))
            add_term(whole, term.atom, OVER(term.factor, divisor));
        else
            add_term(rest, term.atom, term.factor);
    }
    struct size carried = OVER(rest->low, divisor);
    return (struct division){.quotient = index_offset(code, whole, carried),
                             .remainder =
                                 index_offset(code, rest, MINUS(0, TIMES(carried, divisor)))};
}

static struct size largest_factor(const struct index *a) {
    struct size largest = {0};
    for (int64_t i = 0; i < a->term_count; i++) {
        struct size factor = size_magnitude(a->terms[i].factor);
        if (size_estimate(factor) > size_estimate(largest) || i == 0)
            largest = factor;
    }
    return largest;
}

/* Of what `separate` has left. */
static bool is_below(const struct index *remainder, struct size divisor) {
    return remainder->term_count == 0 || SURELY_AT_MOST(PLUS(remainder->high, 1), divisor);
}

static struct division divide_in_kernel(struct code *code, const struct index *source,
                                        struct size divisor) {
    struct atom quotient = {.kind = ATOM_QUOTIENT,
                            .low = source->low.formula ? SIZE(0) : OVER(source->low, divisor),
                            .high = OVER(source->high, divisor),
                            .lanes = source->lanes,
                            .source = source,
                            .divisor = divisor};
    struct atom remainder = {.kind = ATOM_REMAINDER,
                             .high = MINUS(divisor, 1),
                             .lanes = source->lanes,
                             .source = source,
                             .divisor = divisor};
    const struct index *carry = index_of_atom(code, quotient);
    return (struct division){.quotient = carry, .remainder = index_of_atom(code, remainder)};
}

/* Terms that are too small to reach the next multiple of some factor of the divisor, as lanes
 * mostly are, cannot change the quotient. They go straight to the remainder. */
struct division index_divide(struct code *code, const struct index *a, struct size divisor) {
    struct division exact = separate(code, a, divisor);
    if (is_below(exact.remainder, divisor))
        return exact;
    struct size grain = divisor;
    struct division split = exact, rest;
    while (!is_below(split.remainder, grain)) {
        struct size finer = size_common_divisor(grain, largest_factor(split.remainder));
        grain = SAME(finer, grain) || finer.at_hand <= 0 ? SIZE(1) : finer;
        split = separate(code, exact.remainder, grain);
    }
    if (!run_divide(code, split.quotient, OVER(divisor, grain), &rest))
        rest = divide_in_kernel(code, split.quotient, OVER(divisor, grain));
    return (struct division){.quotient = index_scale_add(code, exact.quotient, 1, rest.quotient),
                             .remainder =
                                 index_scale_add(code, rest.remainder, grain, split.remainder)};
}

/* A bound on the clamped value of `end`; `otherwise` if it is unsure where that lies. */
static struct size limit(struct size end, struct size floor, struct size ceiling,
                         struct size otherwise) {
    if (SURELY_AT_MOST(end, floor))
        return floor;
    if (SURELY_AT_MOST(ceiling, end))
        return ceiling;
    return SURELY_AT_MOST(floor, end) && SURELY_AT_MOST(end, ceiling) ? end : otherwise;
}

const struct index *index_clamp(struct code *code, const struct index *a, struct size floor,
                                struct size ceiling) {
    if (SURELY_AT_MOST(floor, a->low) && SURELY_AT_MOST(a->high, ceiling))
        return a;
    const struct index *run = run_clamp(code, a, floor, ceiling);
    if (run)
        return run;
    struct atom clamp = {.kind = ATOM_CLAMP,
                         .low = limit(a->low, floor, ceiling, floor),
                         .high = limit(a->high, floor, ceiling, ceiling),
                         .lanes = a->lanes,
                         .source = a,
                         .floor = floor,
                         .ceiling = ceiling};
    return index_of_atom(code, clamp);
}

/* A vector that lies wholly inside or wholly outside moves as one, so its lanes stay together. */
struct confinement index_confine(struct code *code, const struct index *a, struct size start,
                                 struct size count) {
    int lanes = (int)a->lanes;
    struct division vector = separate(code, a, SIZE(lanes));
    if (lanes > 1 && vector.quotient->lanes == 1 && is_below(vector.remainder, SIZE(lanes)) &&
        SURELY_DIVIDES(lanes, start) && SURELY_DIVIDES(lanes, count)) {
        struct confinement whole =
            index_confine(code, vector.quotient, OVER(start, lanes), OVER(count, lanes));
        whole.result = index_scale_add(code, whole.result, lanes, vector.remainder);
        return whole;
    }
    const struct index *tested = index_offset(code, a, MINUS(0, start));
    struct confinement run;
    bool may_leave =
        !SURELY_AT_MOST(0, tested->low) || !SURELY_AT_MOST(PLUS(tested->high, 1), count);
    if (may_leave && run_confine(code, tested, count, &run))
        return run;
    const struct index *limited = index_clamp(code, tested, SIZE(0), MINUS(count, 1));
    return (struct confinement){.result = limited, .tested = tested, .limited = limited};
}

const struct index *index_locate(struct code *code, const struct layout *layout,
                                 const struct index *position) {
    struct layout axes = layout_collapse(layout);
    const struct index *place = index_constant(code, axes.offset);
    for (int64_t i = axes.shape.rank - 1; i > 0; i--) {
        struct division division = index_divide(code, position, axes.shape.dims[i]);
        place = index_scale_add(code, division.remainder, axes.strides[i], place);
        position = division.quotient;
    }
    return index_scale_add(code, position, axes.strides[0], place);
}

struct progression index_progression(struct code *code, const struct index *a) {
    struct progression progression = {.first = a};
    for (const struct term *term = a->terms; term < a->terms + a->term_count; term++) {
        const struct atom *atom = term->atom;
        if (atom->lanes == 1)
            continue;
        if (atom->kind != ATOM_LANE && atom->kind != ATOM_RUN)
            return (struct progression){0};
        struct atom first = *atom;
        progression.first = index_scale_add(code, index_of_atom(code, first),
                                            MINUS(0, term->factor), progression.first);
        first.lanes = 1;
        if (atom->kind == ATOM_RUN)
            progression.first =
                index_scale_add(code, index_of_atom(code, first), term->factor, progression.first);
        progression.step = PLUS(progression.step, term->factor);
    }
    return progression;
}

const struct index *index_first_lane(struct code *code, const struct index *a) {
    struct progression progression = index_progression(code, a);
    return a->lanes == 1 || SAME(progression.step, 1) ? progression.first : NULL;
}

int index_alignment(struct code *code, const struct index *a, int limit) {
    for (const struct term *term = a->terms; term < a->terms + a->term_count; term++) {
        const struct atom *atom = term->atom;
        if (!atom->complement || !SAME(term->factor, 1))
            continue;
        const struct index *whole =
            index_scale_add(code, index_of_atom(code, *atom), 1, atom->complement);
        return index_alignment(code, index_scale_add(code, whole, -1, a),
                               (int)MIN(limit, atom->grain));
    }
    limit = size_alignment(a->constant, limit);
    for (int64_t i = 0; i < a->term_count; i++)
        limit = size_alignment(a->terms[i].factor, limit);
    return limit;
}
