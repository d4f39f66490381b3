#include "daemon/graph/primitives/order.h"

#define WORD_BITS 32
#define SIGN_32 "2147483648"
#define NAN_32 "2143289344"

void builder_require_places(struct builder *builder, struct size length, const char *what) {
    if (IS_LESS(INT32_MAX, length))
        arena_fail(builder->arena, GPUFUSE_ERROR_LIMIT, "there may be at most 2^31 - 1 %s", what);
}

/* A real's rank is the middle of the range, plus or minus the bits of its magnitude. */
struct tensor tensor_rank(struct tensor x) {
    enum gpufuse_dtype dtype = tensor_dtype(x);
    bool is_long = dtype_size(dtype) == 8;
    enum gpufuse_dtype ranks = is_long ? GPUFUSE_U64 : GPUFUSE_U32;
    struct tensor middle = tensor_number(x.node->builder, ranks, is_long ? 0x1p63 : 0x1p31);
    if (!dtype_is_float(dtype))
        return dtype_is_signed(dtype) ? APPLY(XOR, tensor_cast(x, ranks), middle)
                                      : tensor_cast(x, ranks);
    return POINTWISE("m = and(a, b - 1); where(isnan(c), not(0), where(a < b, b + m, b - m))",
                     APPLY(BITS, x), middle, x);
}

struct tensor tensor_unrank(struct tensor ranks, enum gpufuse_dtype dtype) {
    if (dtype_is_float(dtype))
        return POINTWISE(
            "s = " SIGN_32 "; bits(where(a < s, or(s - a, s), min(a - s, " NAN_32 ")))", ranks);
    struct tensor middle = tensor_number(ranks.node->builder, tensor_dtype(ranks),
                                         dtype_size(dtype) == 8 ? 0x1p63 : 0x1p31);
    return tensor_cast(dtype_is_signed(dtype) ? APPLY(XOR, ranks, middle) : ranks, dtype);
}

/* Sorts along the last axis by u32 keys. `mark`, a bool, rides along in each word's lowest bit. */
static struct tensor sort_words(struct tensor keys, struct tensor mark, struct size kept) {
    struct builder *builder = keys.node->builder;
    struct shape shape = tensor_shape(keys);
    int last = RANK(keys) - 1;
    struct tensor words =
        POINTWISE("or(shift_left(a, 32), b + b + c)", tensor_cast(keys, GPUFUSE_U64),
                  tensor_cast(tensor_coordinate(builder, shape, last), GPUFUSE_U64),
                  tensor_cast(mark, GPUFUSE_U64));
    struct ordering ordering = {
        .rows = shape_count(shape_part(shape, 0, last)), .length = shape.dims[last], .kept = kept};
    shape.dims[last] = kept;
    struct node draft = {.primitive = NODE_SORT,
                         .dtype = GPUFUSE_U64,
                         .count = shape_count(shape),
                         .operands = {tensor_spread(words)},
                         .ordering = INTERN(builder, ordering)};
    return tensor_of(node_make(builder, draft), shape);
}

static struct tensor high_half(struct tensor words) {
    return tensor_cast(POINTWISE("shift_right(a, 32)", words), GPUFUSE_U32);
}

static struct tensor places_of(struct tensor words) {
    return tensor_cast(POINTWISE("shift_right(a, 1)", tensor_cast(words, GPUFUSE_U32)),
                       GPUFUSE_I64);
}

/* The values are read back from the words. Only a negative zero needs the mark for that. */
static struct sorted sort_short_type(struct tensor x, struct size kept, const char *turn) {
    enum gpufuse_dtype dtype = tensor_dtype(x);
    bool is_real = dtype_is_float(dtype);
    struct tensor mark = is_real ? POINTWISE("equal(a, " SIGN_32 ")", APPLY(BITS, x))
                                 : tensor_number(x.node->builder, GPUFUSE_BOOL, 0);
    struct tensor words = sort_words(POINTWISE(turn, tensor_rank(x)), mark, kept);
    struct tensor values = tensor_unrank(POINTWISE(turn, high_half(words)), dtype);
    if (is_real)
        values = POINTWISE("bits(or(bits(b), shift_left(a, 31)))", tensor_cast(words, GPUFUSE_U32),
                           values);
    return (struct sorted){.values = values, .places = places_of(words)};
}

/* By the low halves of the ranks, and then by the high ones. */
static struct sorted sort_long_type(struct tensor x, struct size kept, const char *turn) {
    int last = RANK(x) - 1;
    struct tensor ranks = POINTWISE(turn, tensor_rank(x));
    struct tensor no = tensor_number(x.node->builder, GPUFUSE_BOOL, 0);
    struct tensor first = places_of(sort_words(tensor_cast(ranks, GPUFUSE_U32), no, DIM(x, last)));
    struct tensor second =
        places_of(sort_words(tensor_gather(high_half(ranks), last, first, false), no, kept));
    struct tensor places = tensor_gather(first, last, second, false);
    return (struct sorted){.values = tensor_gather(x, last, places, false), .places = places};
}

struct sorted tensor_sort(struct tensor x, int axis, struct size kept, bool descending) {
    struct builder *builder = x.node->builder;
    builder_require_places(builder, DIM(x, axis), "elements along an axis that is sorted");
    if (IS_EQUAL(TIMES(tensor_count(x), kept), 0) || SAME(DIM(x, axis), 1)) {
        x = tensor_slice(x, axis, SIZE(0), kept, 1);
        return (struct sorted){
            .values = x,
            .places = tensor_expand(tensor_number(builder, GPUFUSE_I64, 0), tensor_shape(x))};
    }
    int last = RANK(x) - 1;
    x = tensor_move_axis(tensor_round(x), axis, last);
    struct sorted sorted = (dtype_size(tensor_dtype(x)) == 8 ? sort_long_type : sort_short_type)(
        x, kept, descending ? "not(a)" : "a");
    return (struct sorted){.values = tensor_move_axis(sorted.values, last, axis),
                           .places = tensor_move_axis(sorted.places, last, axis)};
}

struct tensor tensor_search(struct tensor ascending, int axis, struct tensor keys) {
    struct builder *builder = keys.node->builder;
    builder_require_places(builder, DIM(ascending, axis), "elements to search among");
    struct node draft = {.primitive = NODE_SEARCH,
                         .dtype = GPUFUSE_I32,
                         .count = tensor_count(keys),
                         .operands = {ascending.node, tensor_settle(keys)},
                         .gathering = gathering_along(ascending, axis, tensor_shape(keys), false)};
    return tensor_of(node_make(builder, draft), tensor_shape(keys));
}

/* The last word is left out of the search, which then ends there at the latest. Within the word,
 * the place grows for as long as enough bits are set from there on. */
struct tensor compaction_positions(struct tensor ledger, struct size count) {
    struct builder *builder = ledger.node->builder;
    struct tensor number =
        POINTWISE("a + 1", tensor_cast(tensor_coordinate(builder, SHAPE(count), 0), GPUFUSE_U32));
    struct tensor place = tensor_expand(tensor_number(builder, GPUFUSE_I32, 0), SHAPE(count));
    if (IS_LESS(1, DIM(ledger, 0)))
        place = tensor_search(
            tensor_slice(high_half(ledger), 0, SIZE(0), MINUS(DIM(ledger, 0), 1), 1), 0, number);
    struct tensor word = tensor_gather(ledger, 0, place, false);
    struct tensor later = APPLY(SUBTRACT, high_half(word), number),
                  bit = tensor_number(builder, GPUFUSE_U32, 0);
    for (int step = WORD_BITS / 2; step > 0; step /= 2)
        bit = POINTWISE("n = a + b; where(popcount(shift_right(c, n)) > d, n, a)", bit,
                        tensor_number(builder, GPUFUSE_U32, step), tensor_cast(word, GPUFUSE_U32),
                        later);
    return POINTWISE("a * b + c", tensor_cast(place, GPUFUSE_U32),
                     tensor_number(builder, GPUFUSE_U32, WORD_BITS), bit);
}

struct compaction tensor_compact(struct tensor mask) {
    struct builder *builder = mask.node->builder;
    struct size length = tensor_count(mask), words = OVER_UP(length, WORD_BITS);
    builder_require_places(builder, length, "elements to choose among");
    if (IS_EQUAL(length, 0))
        return (struct compaction){
            .count = tensor_number(builder, GPUFUSE_I64, 0),
            .ledger = tensor_expand(tensor_number(builder, GPUFUSE_U64, 0), SHAPE(0))};
    struct shape shape = SHAPE(words, WORD_BITS);
    struct tensor bits = tensor_pad(tensor_cast(tensor_reshape(mask, SHAPE(length)), GPUFUSE_U32),
                                    SHAPE(0), SHAPE(MINUS(shape_count(shape), length)),
                                    PAD_CONSTANT, tensor_number(builder, GPUFUSE_U32, 0));
    bits = FORMULA(1U << 1, "sum(shift_left(a, b))", tensor_reshape(bits, shape),
                   tensor_cast(tensor_coordinate(builder, shape, 1), GPUFUSE_U32));
    bits = tensor_store(tensor_reshape(bits, SHAPE(words)));
    struct tensor running = tensor_scan(APPLY(COUNT_BITS, bits), 0, false, false);
    struct tensor ledger = POINTWISE("or(shift_left(a, 32), b)", tensor_cast(running, GPUFUSE_U64),
                                     tensor_cast(bits, GPUFUSE_U64));
    struct tensor count = high_half(tensor_slice(ledger, 0, MINUS(words, 1), SIZE(1), 1));
    return (struct compaction){
        .count = tensor_cast(tensor_reshape(count, (struct shape){0}), GPUFUSE_I64),
        .ledger = ledger};
}
