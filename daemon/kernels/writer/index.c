#include "daemon/kernels/writer/index.h"

#include <stdlib.h>

static int64_t floor_divide(int64_t dividend, int64_t divisor) {
    return dividend / divisor - (dividend % divisor < 0);
}

static int64_t common_divisor(int64_t a, int64_t b) {
    return b == 0 ? llabs(a) : common_divisor(b, a % b);
}

static struct index *draft_index(struct code *code, int64_t capacity, int64_t constant) {
    struct index *draft =
        arena_allocate(code->arena, 1, sizeof *draft + (size_t)capacity * sizeof(struct term));
    draft->constant = draft->low = draft->high = constant;
    draft->lanes = 1;
    return draft;
}

/* Terms are added in the order that their atoms were made. */
static void add_term(struct index *draft, const struct atom *atom, int64_t factor) {
    if (factor == 0)
        return;
    draft->terms[draft->term_count++] = (struct term){.atom = atom, .factor = factor};
    draft->low += factor * (factor > 0 ? atom->low : atom->high);
    draft->high += factor * (factor > 0 ? atom->high : atom->low);
    draft->lanes = MAX(draft->lanes, atom->lanes);
}

static const struct index *intern(struct code *code, const struct index *draft) {
    return map_intern(code->arena, &code->indices, draft,
                      sizeof *draft + (size_t)draft->term_count * sizeof(struct term));
}

static const struct index *index_of_atom(struct code *code, struct atom atom) {
    void **slot = map_slot(code->arena, &code->atoms, &atom, sizeof atom);
    if (!*slot) {
        atom.serial = code->serial++;
        *slot = arena_copy(code->arena, &atom, sizeof atom);
    }
    struct index *draft = draft_index(code, 1, 0);
    add_term(draft, *slot, 1);
    return intern(code, draft);
}

const struct index *index_constant(struct code *code, int64_t constant) {
    return intern(code, draft_index(code, 0, constant));
}

/* The name is copied so that two variables are never one, though a later scope reuse the name. */
const struct index *index_variable(struct code *code, const char *name, int64_t count, int lanes) {
    return index_of_atom(code, (struct atom){.kind = ATOM_VARIABLE,
                                             .low = 0,
                                             .high = MAX(count - 1, 0),
                                             .lanes = lanes,
                                             .name = PRINT(code, "%s", name)});
}

const struct index *index_lanes(struct code *code, const struct index *vector, int lanes) {
    if (lanes == 1)
        return vector;
    struct atom lane = {.kind = ATOM_LANE, .high = lanes - 1, .lanes = lanes};
    return index_scale_add(code, vector, lanes, index_of_atom(code, lane));
}

const struct index *index_scale_add(struct code *code, const struct index *a, int64_t factor,
                                    const struct index *b) {
    struct index *sum =
        draft_index(code, a->term_count + b->term_count, a->constant * factor + b->constant);
    for (int64_t i = 0, j = 0; i < a->term_count || j < b->term_count;) {
        int64_t left = i < a->term_count ? a->terms[i].atom->serial : INT64_MAX;
        int64_t right = j < b->term_count ? b->terms[j].atom->serial : INT64_MAX;
        add_term(sum, left <= right ? a->terms[i].atom : b->terms[j].atom,
                 (left <= right ? a->terms[i].factor * factor : 0) +
                     (right <= left ? b->terms[j].factor : 0));
        i += left <= right;
        j += right <= left;
    }
    return intern(code, sum);
}

const struct index *index_offset(struct code *code, const struct index *a, int64_t offset) {
    return index_scale_add(code, a, 1, index_constant(code, offset));
}

/* a = quotient * divisor + remainder, where the quotient takes the terms that divide exactly. The
 * remainder's least value is from 0 to divisor - 1, but its greatest may be more. */
static struct division separate(struct code *code, const struct index *a, int64_t divisor) {
    struct index *whole = draft_index(code, a->term_count, 0);
    struct index *rest = draft_index(code, a->term_count, a->constant);
    for (int64_t i = 0; i < a->term_count; i++) {
        struct term term = a->terms[i];
        if (term.factor % divisor == 0)
            add_term(whole, term.atom, term.factor / divisor);
        else
            add_term(rest, term.atom, term.factor);
    }
    int64_t carried = floor_divide(rest->low, divisor);
    return (struct division){.quotient = index_offset(code, whole, carried),
                             .remainder = index_offset(code, rest, -carried * divisor)};
}

static int64_t largest_factor(const struct index *a) {
    int64_t largest = 0;
    for (int64_t i = 0; i < a->term_count; i++)
        largest = MAX(largest, llabs(a->terms[i].factor));
    return largest;
}

/* Terms that are too small to reach the next multiple of some factor of the divisor, as lanes
 * mostly are, cannot change the quotient. They go straight to the remainder. */
struct division index_divide(struct code *code, const struct index *a, int64_t divisor) {
    struct division exact = separate(code, a, divisor);
    if (exact.remainder->high < divisor)
        return exact;

    int64_t grain = divisor;
    struct division split = exact;
    while (split.remainder->high >= grain) {
        grain = common_divisor(grain, largest_factor(split.remainder));
        split = separate(code, exact.remainder, grain);
    }
    const struct index *source = split.quotient;
    int64_t part = divisor / grain;
    struct atom quotient = {.kind = ATOM_QUOTIENT,
                            .low = source->low / part,
                            .high = source->high / part,
                            .lanes = source->lanes,
                            .source = source,
                            .divisor = part};
    struct atom remainder = {.kind = ATOM_REMAINDER,
                             .low = 0,
                             .high = part - 1,
                             .lanes = source->lanes,
                             .source = source,
                             .divisor = part};
    const struct index *carry = index_of_atom(code, quotient);
    return (struct division){
        .quotient = index_scale_add(code, exact.quotient, 1, carry),
        .remainder = index_scale_add(code, index_of_atom(code, remainder), grain, split.remainder)};
}

static int64_t limit(int64_t value, int64_t floor, int64_t ceiling) {
    return MAX(floor, MIN(value, ceiling));
}

const struct index *index_clamp(struct code *code, const struct index *a, int64_t floor,
                                int64_t ceiling) {
    if (a->low >= floor && a->high <= ceiling)
        return a;
    struct atom clamp = {.kind = ATOM_CLAMP,
                         .low = limit(a->low, floor, ceiling),
                         .high = limit(a->high, floor, ceiling),
                         .lanes = a->lanes,
                         .source = a,
                         .floor = floor,
                         .ceiling = ceiling};
    return index_of_atom(code, clamp);
}

/* A vector that lies wholly inside or wholly outside moves as one, so its lanes stay together. */
struct confinement index_confine(struct code *code, const struct index *a, int64_t start,
                                 int64_t count) {
    int lanes = (int)a->lanes;
    struct division vector = separate(code, a, lanes);
    if (lanes > 1 && vector.quotient->lanes == 1 && vector.remainder->high < lanes &&
        start % lanes == 0 && count % lanes == 0) {
        struct confinement whole =
            index_confine(code, vector.quotient, start / lanes, count / lanes);
        whole.result = index_scale_add(code, whole.result, lanes, vector.remainder);
        return whole;
    }
    const struct index *tested = index_offset(code, a, -start);
    const struct index *limited = index_clamp(code, tested, 0, count - 1);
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

const struct index *index_first_lane(struct code *code, const struct index *a) {
    const struct index *lanes = index_lanes(code, index_constant(code, 0), (int)a->lanes);
    const struct index *first = index_scale_add(code, lanes, -1, a);
    return first->lanes == 1 ? first : NULL;
}

int index_alignment(const struct index *a, int limit) {
    int64_t bits = a->constant | limit;
    for (int64_t i = 0; i < a->term_count; i++)
        bits |= a->terms[i].factor;
    return (int)(bits & -bits);
}
