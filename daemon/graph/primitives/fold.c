/* Computes small nodes on the host. This is how shapes and axes that a graph computes are known
 * when planning, and why arithmetic on inline numbers costs nothing at run time.
 *
 * Whole-number arithmetic on a job's dimensions gives formulas. Any other is left to the device,
 * unless a shape depends on it: then its operands are pinned. */
#include "daemon/graph/primitives/node.h"

#include <inttypes.h>

#define MAX_FOLDED_ELEMENTS 64
#define MAX_FOLDED_ROW 256
#define MAX_SHAPING_ELEMENTS 65536 /* of a node that a shape depends on, which must be folded */

bool node_is_known(const struct node *node) {
    return node->primitive == NODE_LITERAL || node->primitive == NODE_TABLE ||
           node->primitive == NODE_IOTA;
}

static bool holds_sizes(enum gpufuse_dtype dtype) {
    return dtype == GPUFUSE_I64 || dtype == GPUFUSE_I32;
}

struct known known_of_size(enum gpufuse_dtype dtype, struct size size) {
    union element integer = {.integer = size.at_hand};
    bool wraps = dtype == GPUFUSE_I32 && (IS_LESS(INT32_MAX, size) || IS_LESS(size, INT32_MIN));
    if (wraps || !(holds_sizes(dtype) || dtype == GPUFUSE_F32 || dtype == GPUFUSE_F64))
        size = SIZE(size_pin(size));
    return (struct known){.value = scalar_evaluate(SCALAR_CAST, GPUFUSE_I64, dtype, &integer),
                          .size = size};
}

struct size known_size(struct known known) {
    return known.size.formula ? known.size : SIZE(known.value.integer);
}

union element known_pin(struct known known) {
    size_pin(known.size);
    return known.value;
}

struct known node_element(const struct node *node, struct size position) {
    if (node->primitive == NODE_IOTA)
        return known_of_size(GPUFUSE_I64, position);
    int64_t at = node->primitive == NODE_LITERAL ? 0 : size_pin(position);
    return (struct known){.value =
                              node->primitive == NODE_LITERAL ? node->value : node->elements[at],
                          .size = node->sizes ? node->sizes[at] : SIZE(0)};
}

static struct known known_truth(bool truth) {
    return (struct known){.value.integer = truth};
}

/* Far from the ends of i64, where a formula and the type's own arithmetic might differ. */
static bool is_moderate(struct size a) {
    return a.at_hand <= MAX_ELEMENTS && a.at_hand >= -MAX_ELEMENTS;
}

/* False if the result would be no formula. */
static bool compute_sizes(enum scalar scalar, enum gpufuse_dtype to, struct size a, struct size b,
                          struct known *result) {
    bool divides = scalar == SCALAR_DIVIDE || scalar == SCALAR_REMAINDER;
    if (!is_moderate(a) || !is_moderate(b) || (divides && (IS_LESS(a, 0) || IS_LESS(b, 1))))
        return false;
    switch (scalar) {
#define GIVES(scalar, known)                                                                       \
    case SCALAR_##scalar:                                                                          \
        *result = known;                                                                           \
        return true;
        GIVES(ADD, known_of_size(to, PLUS(a, b)))
        GIVES(SUBTRACT, known_of_size(to, MINUS(a, b)))
        GIVES(MULTIPLY, known_of_size(to, TIMES(a, b)))
        GIVES(DIVIDE, known_of_size(to, OVER(a, b)))
        GIVES(REMAINDER, known_of_size(to, MODULO(a, b)))
        GIVES(NEGATE, known_of_size(to, MINUS(0, a)))
        GIVES(ABS, known_of_size(to, size_magnitude(a)))
        GIVES(MIN, known_of_size(to, LESSER(a, b)))
        GIVES(MAX, known_of_size(to, GREATER(a, b)))
        GIVES(LESS, known_truth(IS_LESS(a, b)))
        GIVES(AT_MOST, known_truth(!IS_LESS(b, a)))
        GIVES(EQUAL, known_truth(IS_EQUAL(a, b)))
#undef GIVES
    case SCALAR_CAST:
        *result = to == GPUFUSE_BOOL ? known_truth(!IS_EQUAL(a, 0)) : known_of_size(to, a);
        return true;
    default:
        return false;
    }
}

/* A comparison's guard would split the class, which is worth it only for a shape. */
static bool keeps_formulas(const struct node *node) {
    enum gpufuse_dtype from = node->operands[node->operand_count - 1]->dtype;
    if (node->scalar == SCALAR_KEEP || node->scalar == SCALAR_WHERE)
        return true;
    if (node->scalar == SCALAR_CAST)
        return holds_sizes(from) && (holds_sizes(node->dtype) || node->dtype == GPUFUSE_F32 ||
                                     node->dtype == GPUFUSE_F64);
    return holds_sizes(from) && (node->scalar == SCALAR_ADD || node->scalar == SCALAR_SUBTRACT ||
                                 node->scalar == SCALAR_MULTIPLY || node->scalar == SCALAR_NEGATE);
}

static struct known compute(enum scalar scalar, enum gpufuse_dtype from, enum gpufuse_dtype to,
                            const struct known *operands) {
    int arity = scalar_rules[scalar].arity;
    struct known a = operands[0], b = operands[arity > 1], result = {0};
    if (scalar == SCALAR_KEEP || scalar == SCALAR_WHERE)
        return operands[scalar == SCALAR_KEEP ? 0 : a.value.integer ? 1 : 2];
    if ((a.size.formula || b.size.formula) && holds_sizes(from) &&
        compute_sizes(scalar, to, known_size(a), known_size(b), &result))
        return result;
    result.value = scalar_evaluate(scalar, from, to, (union element[]){known_pin(a), known_pin(b)});
    return result;
}

static struct known fold_scalar(const struct node *node, int64_t position) {
    struct known operands[MAX_OPERANDS] = {0};
    for (int i = 0; i < node->operand_count; i++)
        operands[i] = node_element(node->operands[i], SIZE(position));
    return compute(node->scalar, node->operands[node->operand_count - 1]->dtype, node->dtype,
                   operands);
}

static int64_t wrap(int64_t value, int64_t period) {
    return (value % period + period) % period;
}

/* The coordinate of the source that a padded one repeats; for PAD_CONSTANT, -1 if none. */
static int64_t padding_source(const struct padding *padding, int axis, int64_t coordinate) {
    int64_t size = size_pin(padding->source.dims[axis]);
    int64_t at = coordinate - size_pin(padding->before.dims[axis]);
    switch (padding->mode) {
    case PAD_REFLECT:
        at = wrap(at, MAX(2 * (size - 1), 1));
        return at < size ? at : 2 * (size - 1) - at;
    case PAD_EDGE:
        return MAX(0, MIN(at, size - 1));
    case PAD_WRAP:
        return wrap(at, size);
    default:
        return at >= 0 && at < size ? at : -1;
    }
}

static struct known fold_pad(const struct node *node, int64_t position) {
    const struct padding *padding = node->padding;
    int64_t source = 0, stride = 1;
    for (int axis = (int)padding->source.rank - 1; axis >= 0; axis--) {
        int64_t padded = size_pin(padding->padded.dims[axis]);
        int64_t at = padding_source(padding, axis, position % padded);
        if (at < 0)
            return node_element(node->operands[1], SIZE(0));
        source += at * stride;
        stride *= size_pin(padding->source.dims[axis]);
        position /= padded;
    }
    return node_element(node->operands[0], SIZE(source));
}

static struct known fold_concat(const struct node *node, int64_t position) {
    int64_t left = size_pin(node->concatenation->left);
    int64_t right = size_pin(node->concatenation->right);
    int64_t row = position / (left + right), column = position % (left + right);
    return column < left ? node_element(node->operands[0], SIZE(row * left + column))
                         : node_element(node->operands[1], SIZE(row * right + column - left));
}

static struct known fold_gather(struct arena *arena, const struct node *node, int64_t position) {
    const struct gathering *gathering = node->gathering;
    int64_t index = known_pin(node_element(node->operands[1], SIZE(position))).integer;
    int64_t length = size_pin(gathering->length);
    if (index < -length || index >= length)
        arena_fail(arena, GPUFUSE_ERROR_INDEX,
                   "the index %" PRId64 " is out of range for an axis of %" PRId64, index, length);
    return node_element(node->operands[0], PLUS(layout_locate(&gathering->layout, SIZE(position)),
                                                TIMES(wrap(index, length), gathering->stride)));
}

static struct known fold_reduce(const struct node *node, int64_t row) {
    const struct reduction *reduction = node->reduction;
    enum gpufuse_dtype exact = dtype_is_float(node->dtype) ? GPUFUSE_F64 : node->dtype;
    struct size start = layout_locate(&reduction->rows, SIZE(row));
    struct known pair[2] = {{.value = scalar_identity(node->scalar, exact)}};
    for (int64_t column = 0, length = size_pin(reduction->length); column < length; column++) {
        pair[1] = node_element(node->operands[0],
                               PLUS(start, layout_locate(&reduction->columns, SIZE(column))));
        pair[0] =
            column == 0 && holds_sizes(exact) ? pair[1] : compute(node->scalar, exact, exact, pair);
    }
    pair[0].value = element_fit(node->dtype, pair[0].value);
    return pair[0];
}

static void fold_scan(const struct node *node, struct known *elements) {
    const struct reduction *scan = node->reduction;
    enum gpufuse_dtype exact = dtype_is_float(node->dtype) ? GPUFUSE_F64 : node->dtype;
    int64_t rows = size_pin(scan->row_count), length = size_pin(scan->length);
    for (int64_t row = 0; row < rows; row++) {
        struct known pair[2] = {0};
        for (int64_t step = 0; step < length; step++) {
            struct size column = SIZE(scan->reverse ? length - 1 - step : step);
            struct size at =
                PLUS(layout_locate(&scan->rows, SIZE(row)), layout_locate(&scan->columns, column));
            struct known before = pair[0], *result = &elements[size_pin(at)];
            pair[1] = node_element(node->operands[0], at);
            pair[0] = compute(SCALAR_ADD, exact, exact, pair);
            *result = scan->exclusive ? before : pair[0];
            result->value = element_fit(node->dtype, result->value);
        }
    }
}

static struct known fold_element(struct arena *arena, const struct node *node, int64_t position) {
    switch (node->primitive) {
    case NODE_VIEW:
        return node_element(node->operands[0], layout_locate(node->layout, SIZE(position)));
    case NODE_PAD:
        return fold_pad(node, position);
    case NODE_CONCAT:
        return fold_concat(node, position);
    case NODE_GATHER:
        return fold_gather(arena, node, position);
    case NODE_REDUCE:
        return fold_reduce(node, position);
    default:
        return fold_scalar(node, position);
    }
}

static bool is_small(const struct node *node, bool is_needed) {
    int64_t count = node->count.at_hand;
    if (is_needed ? count > MAX_SHAPING_ELEMENTS
                  : count > MAX_FOLDED_ELEMENTS || !node_is_constant(node))
        return false;
    if (node->primitive == NODE_REDUCE)
        return is_needed ? count * node->reduction->length.at_hand <= MAX_SHAPING_ELEMENTS
                         : node->reduction->length.at_hand <= MAX_FOLDED_ROW;
    return node->primitive == NODE_SCALAR || (node->primitive == NODE_SCAN && is_needed) ||
           (node->primitive >= NODE_VIEW && node->primitive <= NODE_GATHER);
}

struct node *node_fold(struct builder *builder, const struct node *draft) {
    bool uniform = draft->primitive == NODE_SCALAR, parameter = false, secret = false;
    bool has_formulas = false, is_needed = builder->operation && builder->operation->sets_shape;
    for (int i = 0; i < draft->operand_count; i++) {
        const struct node *operand = draft->operands[i];
        if (!node_is_known(operand))
            return NULL;
        uniform &= operand->primitive == NODE_LITERAL;
        parameter |= operand->parameter;
        secret |= operand->secret;
        has_formulas |= operand->sizes != NULL;
    }
    if (has_formulas && !is_needed && draft->primitive == NODE_SCALAR && !keeps_formulas(draft))
        return NULL;
    if (uniform && !has_formulas)
        return node_literal(builder, draft->dtype, fold_scalar(draft, 0).value, parameter);
    if (!uniform && !is_small(draft, is_needed))
        return NULL;

    int64_t count = uniform ? 1 : size_pin(draft->count);
    struct known *elements = NEW_ARRAY(builder->arena, struct known, count);
    if (draft->primitive == NODE_SCAN)
        fold_scan(draft, elements);
    else
        for (int64_t i = 0; i < count; i++)
            elements[i] = fold_element(builder->arena, draft, i);
    return node_of_known(builder, draft->dtype, count, elements, secret);
}
