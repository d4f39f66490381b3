/* Einsum: diagonals are views, and the operands are multiplied two at a time.
 *
 * Labels are numbered in the order in which they first appear, the result's before all others. A
 * term keeps its axes in that order, so a set of labels says all about them. */
#include "daemon/graph/operators/lowerings.h"

#include <ctype.h>
#include <string.h>

typedef uint64_t label_set;

#define LABEL(number) (UINT64_C(1) << (number))
#define MAX_TERMS 64
#define SYMBOLS 128 /* a letter, or for an axis of the ellipsis, how far it is from its end */

struct einsum {
    struct builder *builder;
    label_set labels[SYMBOLS];
    int label_count;
    struct size lengths[64];
};

struct labelled {
    struct tensor x;
    label_set labels;
};

/* The symbols of `rank` axes, or with a rank below 0, of an ellipsis of -1 - rank axes. */
static struct axes read_symbols(struct builder *builder, const char *text, int rank) {
    const char *dots = strstr(text, "...");
    int letters = (int)strlen(text) - (dots ? 3 : 0);
    int spanned = !dots ? 0 : rank < 0 ? -1 - rank : rank - letters;
    REQUIRE(builder, rank < 0 || (spanned >= 0 && letters + spanned == rank),
            "'%.200s' in the equation does not suit an operand of rank %d", text, rank);
    REQUIRE(builder, letters + spanned <= GPUFUSE_MAX_RANK, "the result has more than %d axes",
            GPUFUSE_MAX_RANK);
    struct axes symbols = {0};
    for (const char *at = text; *at; at += at == dots ? 3 : 1) {
        REQUIRE(builder, at == dots || (isascii(*at) && isalpha(*at)),
                "'%.200s' in the equation may have only letters and one ellipsis", text);
        for (int left = at == dots ? spanned : 1; left > 0; left--)
            symbols.axis[symbols.count++] = at == dots ? left : *at;
    }
    return symbols;
}

static label_set label_of(struct einsum *equation, int symbol) {
    if (!equation->labels[symbol]) {
        equation->lengths[equation->label_count] = SIZE(1);
        equation->labels[symbol] = LABEL(equation->label_count++);
    }
    return equation->labels[symbol];
}

static struct shape shape_of(const struct einsum *equation, label_set labels) {
    REQUIRE(equation->builder, __builtin_popcountll(labels) <= MAX_AXES,
            "a partial result has more than %d axes", MAX_AXES);
    struct shape shape = {0};
    for (; labels; labels &= labels - 1)
        shape.dims[shape.rank++] = equation->lengths[__builtin_ctzll(labels)];
    return shape;
}

static int axis_of(label_set labels, label_set label) {
    return __builtin_popcountll(labels & (label - 1));
}

static void measure(struct einsum *equation, struct tensor x, struct axes symbols) {
    for (int i = 0; i < RANK(x); i++) {
        struct size *length =
            &equation->lengths[__builtin_ctzll(label_of(equation, symbols.axis[i]))];
        *length = builder_broadcast(equation->builder, SHAPE(*length), SHAPE(DIM(x, i))).dims[0];
    }
}

/* Axes with one label become one, whose stride is the sum of theirs. */
static struct labelled term_of(struct einsum *equation, struct tensor x, struct axes symbols) {
    struct shape full = tensor_shape(x);
    label_set labels = 0;
    for (int i = 0; i < RANK(x); i++) {
        labels |= equation->labels[symbols.axis[i]];
        full.dims[i] = shape_of(equation, equation->labels[symbols.axis[i]]).dims[0];
    }
    x = tensor_expand(x, full);
    struct layout layout = {.shape = shape_of(equation, labels), .offset = x.layout.offset};
    for (int i = 0; i < RANK(x); i++) {
        struct size *stride = &layout.strides[axis_of(labels, equation->labels[symbols.axis[i]])];
        *stride = PLUS(*stride, x.layout.strides[i]);
    }
    return (struct labelled){{x.node, layout}, labels};
}

static struct labelled sum_except(const struct einsum *equation, struct labelled term,
                                  label_set kept) {
    axis_set axes = 0;
    for (label_set rest = term.labels & ~kept; rest; rest &= rest - 1)
        axes |= 1U << axis_of(term.labels, rest & -rest);
    term.labels &= kept;
    if (axes)
        term.x = tensor_reshape(tensor_reduce(term.x, SCALAR_ADD, axes),
                                shape_of(equation, term.labels));
    return term;
}

/* The axes of `labels`, as three groups one after the other. */
static struct axes grouped(label_set labels, const label_set *groups) {
    struct axes order = {0};
    for (int i = 0; i < 3; i++)
        for (label_set rest = groups[i]; rest; rest &= rest - 1)
            order.axis[order.count++] = axis_of(labels, rest & -rest);
    return order;
}

static struct tensor as_matrices(const struct einsum *equation, struct labelled term,
                                 const label_set *groups) {
    struct shape shape = {.rank = 3};
    for (int i = 0; i < 3; i++)
        shape.dims[i] = shape_count(shape_of(equation, groups[i]));
    return tensor_reshape(tensor_permute(term.x, grouped(term.labels, groups)), shape);
}

static struct tensor among(const struct einsum *equation, struct labelled term, label_set all) {
    struct shape shape = shape_of(equation, all);
    for (label_set rest = all & ~term.labels; rest; rest &= rest - 1)
        shape.dims[axis_of(all, rest & -rest)] = SIZE(1);
    return tensor_reshape(term.x, shape);
}

static struct labelled multiply(const struct einsum *equation, struct labelled a, struct labelled b,
                                label_set kept) {
    a = sum_except(equation, a, kept | b.labels);
    b = sum_except(equation, b, kept | a.labels);
    label_set shared = a.labels & b.labels, batch = shared & kept, depth = shared & ~kept;
    label_set rows = a.labels & ~shared, columns = b.labels & ~shared, all = batch | rows | columns;
    if (!depth)
        return (struct labelled){APPLY(MULTIPLY, among(equation, a, all), among(equation, b, all)),
                                 all};
    struct tensor left = as_matrices(equation, a, (label_set[]){batch, rows, depth});
    struct tensor right = as_matrices(equation, b, (label_set[]){batch, depth, columns});
    struct tensor y = product_multiply(left, right);
    struct shape shape = shape_of(equation, all);
    struct axes order = grouped(all, (label_set[]){batch, rows, columns});
    return (struct labelled){tensor_unpermute(tensor_reshape(y, shape_pick(shape, order)), order),
                             all};
}

static label_set needed_beside(const struct labelled *terms, size_t count, size_t a, size_t b,
                               label_set result) {
    for (size_t i = 0; i < count; i++)
        result |= i == a || i == b ? 0 : terms[i].labels;
    return result;
}

/* Multiplies the pair that is least work, and leaves the last term unused. */
static void multiply_cheapest(const struct einsum *equation, struct labelled *terms, size_t count,
                              label_set result) {
    size_t first = 0, second = 1;
    double least = 0;
    for (size_t b = 1; b < count; b++) {
        for (size_t a = 0; a < b; a++) {
            double work = terms[a].labels & terms[b].labels ? 1 : 0x1p60;
            for (label_set rest = terms[a].labels | terms[b].labels; rest; rest &= rest - 1)
                work *= (double)size_estimate(equation->lengths[__builtin_ctzll(rest)]);
            if (b == 1 || work < least) {
                least = work;
                first = a;
                second = b;
            }
        }
    }
    terms[first] = multiply(equation, terms[first], terms[second],
                            needed_beside(terms, count, first, second, result));
    terms[first].x = tensor_keep(terms[first].x, result_dtype(equation->builder));
    terms[second] = terms[count - 1];
}

/* With no arrow, the result has the ellipsis, and then the letters that appear once. */
static const char *implied_result(struct arena *arena, const int *uses) {
    struct text text = {0};
    text_print(arena, &text, "...");
    for (int symbol = 'A'; symbol <= 'z'; symbol++)
        if (uses[symbol] == 1)
            text_print(arena, &text, "%c", symbol);
    return text_string(&text);
}

void lower_einsum(struct builder *builder) {
    const char *given = attribute_text(builder, "equation");
    char *text = NEW_ARRAY(builder->arena, char, strlen(given) + 1), *end = text;
    for (; *given; given++)
        if (*given != ' ')
            *end++ = *given;
    char *arrow = strstr(text, "->");
    if (arrow)
        *arrow = '\0';

    size_t count = builder->operation->input_count;
    REQUIRE(builder, count <= MAX_TERMS, "there may be at most %d operands", MAX_TERMS);
    struct axes *symbols = NEW_ARRAY(builder->arena, struct axes, count);
    int uses[SYMBOLS] = {0}, spanned = 0;
    for (size_t i = 0; i < count; i++) {
        const char *part = strsep(&text, ",");
        REQUIRE(builder, part && !text == (i + 1 == count),
                "the equation must have a term for each of the %zu operands", count);
        symbols[i] = read_symbols(builder, part, RANK(builder->in[i]));
        for (int j = 0; j < symbols[i].count; j++)
            spanned += uses[symbols[i].axis[j]]++ == 0 && symbols[i].axis[j] < 'A';
    }

    struct einsum equation = {.builder = builder};
    struct axes wanted = read_symbols(
        builder, arrow ? arrow + 2 : implied_result(builder->arena, uses), -1 - spanned);
    label_set result = 0;
    for (int i = 0; i < wanted.count; i++) {
        REQUIRE(builder, uses[wanted.axis[i]] && !equation.labels[wanted.axis[i]],
                "the result's '%c' is in no operand, or is repeated", wanted.axis[i]);
        result |= label_of(&equation, wanted.axis[i]);
    }
    for (size_t i = 0; i < count; i++)
        measure(&equation, builder->in[i], symbols[i]);
    struct labelled *terms = NEW_ARRAY(builder->arena, struct labelled, count);
    for (size_t i = 0; i < count; i++)
        terms[i] = term_of(&equation, builder->in[i], symbols[i]);
    for (; count > 1; count--)
        multiply_cheapest(&equation, terms, count, result);
    builder->out[0] = sum_except(&equation, terms[0], result).x;
}
