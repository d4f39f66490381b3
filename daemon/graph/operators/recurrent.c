/* RNN, GRU and LSTM. The input's product is taken for all times at once, and the rest is a
 * recurrence. Tensors are [turn, direction, sample, unit], where the backward direction's turns run
 * from the last time to the first. */
#include "daemon/graph/operators/lowerings.h"

#include <string.h>
#include <strings.h>

enum { FORWARD, REVERSE, BIDIRECTIONAL };
enum { IN_X, IN_WEIGHTS, IN_RECURRENT, IN_BIAS, IN_LENGTHS, IN_FIRST, IN_FIRST_CELL, IN_PEEPHOLES };

/* In a formula, b is alpha and c is beta. */
struct activation {
    const char *name, *formula;
    int parameter_count;
    double parameters[2];
};

static const struct activation activations[] = {
    {"Sigmoid", "quotient(1, 1 + exp(-a))", 0, {0}},
    {"Tanh", "tanh(a)", 0, {0}},
    {"Relu", "max(a, 0)", 0, {0}},
    {"Softsign", "a / (1 + abs(a))", 0, {0}},
    {"Softplus", "max(a, 0) + log1p(exp(-abs(a)))", 0, {0}},
    {"LeakyRelu", "where(a < 0, b * a, a)", 1, {0.01}},
    {"ThresholdedRelu", "where(at_most(a, b), 0, a)", 1, {1}},
    {"Elu", "where(a < 0, b * expm1(a), a)", 1, {1}},
    {"Affine", "b * a + c", 2, {1, 0}},
    {"ScaledTanh", "b * tanh(c * a)", 2, {1, 1}},
    {"HardSigmoid", "max(min(b * a + c, 1), 0)", 2, {0.2, 0.5}},
};

struct layer {
    struct builder *builder;
    int64_t directions;
    struct size times, samples, units;
    struct activation functions[2][3];
    struct tensor inputs; /* times the weights, with their bias */
    struct tensor bias;   /* of the recurrent weights */
    struct tensor live;   /* no node if every sample has every time */
    struct tensor products, state;
};

static struct activation find_activation(struct builder *builder, const char *name) {
    for (size_t i = 0; i < sizeof activations / sizeof *activations; i++)
        if (strcasecmp(activations[i].name, name) == 0)
            return activations[i];
    arena_refuse(builder->arena, "'%.200s' is no activation of a recurrent layer", name);
}

/* Each function that has an alpha or a beta takes the next of its list. */
static void read_activations(struct layer *layer, const char *usual, int count) {
    struct builder *builder = layer->builder;
    const struct attribute *lists[] = {operation_attribute(builder->operation, "activation_alpha"),
                                       operation_attribute(builder->operation, "activation_beta")};
    char *names =
        (char *)(attribute_is_given(builder, "activations")
                     ? arena_print(builder->arena, "%s", attribute_text(builder, "activations"))
                     : arena_print(builder->arena, "%s %s", usual, usual));
    int64_t taken[2] = {0};
    for (int i = 0; i < count * layer->directions; i++) {
        REQUIRE(builder, names, "'activations' must have %d for each direction", count);
        struct activation *function = &layer->functions[i / count][i % count];
        *function = find_activation(builder, strsep(&names, " "));
        for (int j = 0; j < 2; j++)
            if (j < function->parameter_count && lists[j] &&
                taken[j] < lists[j]->tensor.shape.dims[0])
                function->parameters[j] =
                    element_load(GPUFUSE_F32, lists[j]->tensor.data, taken[j]++).real;
    }
}

static struct tensor activate(const struct layer *layer, int which, struct tensor x) {
    struct builder *builder = layer->builder;
    struct tensor results[2] = {0};
    for (int i = 0; i < layer->directions; i++) {
        const struct activation *function = &layer->functions[i][which];
        results[i] = POINTWISE(function->formula, x,
                               tensor_parameter(builder, tensor_dtype(x), function->parameters[0]),
                               tensor_parameter(builder, tensor_dtype(x), function->parameters[1]));
    }
    if (layer->directions == 1 || results[0].node == results[1].node)
        return results[0];
    return POINTWISE("where(a < 1, b, c)", tensor_coordinate(builder, tensor_shape(x), 1),
                     results[0], results[1]);
}

static struct tensor open_gate(const struct layer *layer, int which, struct tensor x) {
    return activate(
        layer, which,
        attribute_is_given(layer->builder, "clip") ? POINTWISE("max(min(a, clip), -clip)", x) : x);
}

static struct tensor part(const struct layer *layer, struct tensor x, int number) {
    return tensor_slice(x, 3, TIMES(layer->units, number), layer->units, 1);
}

/* From times to turns, and back. */
static struct tensor turned(const struct layer *layer, struct tensor x) {
    if (layer->directions == 1)
        return attribute_integer(layer->builder, "direction") == REVERSE ? tensor_flip(x, 0) : x;
    struct tensor halves[] = {tensor_slice(x, 1, SIZE(0), SIZE(1), 1),
                              tensor_flip(tensor_slice(x, 1, SIZE(1), SIZE(1), 1), 0)};
    return tensor_concat(halves, 2, 1);
}

/* An operand of [direction, count * unit], or zeros. */
static struct tensor read_per_unit(const struct layer *layer, int input, const char *what,
                                   int count) {
    struct tensor x = layer->builder->in[input];
    struct shape shape = SHAPE(layer->directions, TIMES(layer->units, count));
    x = x.node
            ? operand_shaped(x, what, shape)
            : tensor_expand(
                  tensor_number(layer->builder, tensor_dtype(layer->builder->in[IN_X]), 0), shape);
    return tensor_reshape(x, SHAPE(1, layer->directions, 1, shape.dims[1]));
}

static struct tensor time_first(const struct layer *layer, struct tensor x) {
    return attribute_integer(layer->builder, "layout") ? tensor_move_axis(x, 1, 0) : x;
}

static struct tensor read_first(const struct layer *layer, int input) {
    struct tensor x = layer->builder->in[input];
    struct shape shape = SHAPE(layer->directions, layer->samples, layer->units);
    if (!x.node)
        return tensor_expand(
            tensor_number(layer->builder, tensor_dtype(layer->builder->in[IN_X]), 0), shape);
    operand_require_rank(x, "the first state", 3, 3);
    return operand_shaped(time_first(layer, x), "the first state", shape);
}

/* The state has `parts` for each unit, and each time takes `turns`. */
static struct layer read_layer(struct builder *builder, int gates, int parts, int turns) {
    struct tensor x = builder->in[IN_X], weights = builder->in[IN_WEIGHTS],
                  lengths = builder->in[IN_LENGTHS];
    operand_require_rank(x, "the input", 3, 3);
    operand_require_rank(builder->in[IN_RECURRENT], "the tensor of recurrent weights", 3, 3);
    struct layer layer = {.builder = builder,
                          .directions =
                              1 + (attribute_integer(builder, "direction") == BIDIRECTIONAL),
                          .units = DIM(builder->in[IN_RECURRENT], 2)};
    x = time_first(&layer, x);
    layer.times = DIM(x, 0);
    layer.samples = DIM(x, 1);
    struct size width = TIMES(layer.units, gates);
    REQUIRE(builder,
            !attribute_is_given(builder, "hidden_size") ||
                IS_EQUAL(layer.units, attribute_integer(builder, "hidden_size")),
            "'hidden_size' does not match the recurrent weights %s",
            SHAPE_TEXT(builder->in[IN_RECURRENT]));
    operand_shaped(weights, "the tensor of weights", SHAPE(layer.directions, width, DIM(x, 2)));
    operand_shaped(builder->in[IN_RECURRENT], "the tensor of recurrent weights",
                   SHAPE(layer.directions, width, layer.units));

    struct tensor bias = read_per_unit(&layer, IN_BIAS, "the bias", 2 * gates);
    weights = tensor_reshape(weights, SHAPE(TIMES(width, layer.directions), DIM(x, 2)));
    x = tensor_reshape(product_multiply(x, tensor_move_axis(weights, 1, 0)),
                       SHAPE(layer.times, layer.samples, layer.directions, width));
    x = APPLY(ADD, tensor_move_axis(x, 2, 1), tensor_slice(bias, 3, SIZE(0), width, 1));
    layer.inputs = tensor_repeat(turned(&layer, x), 0, SIZE(turns));
    layer.bias = tensor_slice(bias, 3, width, width, 1);

    struct shape rows = SHAPE(TIMES(layer.times, turns), layer.directions, layer.samples);
    layer.products =
        tensor_of_turn(builder, TURN_PRODUCTS, tensor_dtype(x), shape_join(rows, SHAPE(width)));
    layer.state = tensor_of_turn(builder, TURN_STATE, tensor_dtype(x),
                                 shape_join(rows, SHAPE(TIMES(layer.units, parts))));
    if (lengths.node) {
        struct shape flags = SHAPE(layer.times, layer.directions, layer.samples, 1);
        lengths = operand_below(operand_vector(lengths, "the list of lengths", layer.samples),
                                PLUS(layer.times, 1));
        layer.live = tensor_expand(
            APPLY(LESS, tensor_coordinate(builder, flags, 0), tensor_along(lengths, 2, 4)), flags);
    }
    return layer;
}

static struct tensor sum_at(const struct layer *layer, int gate) {
    return POINTWISE("a + (b + c)", part(layer, layer->products, gate),
                     part(layer, layer->inputs, gate), part(layer, layer->bias, gate));
}

/* The first part of the state is the layer's output. Results after that are the last state's parts.
 */
static void run_layer(const struct layer *layer, const struct tensor *firsts,
                      const struct tensor *nexts, int parts, int turns) {
    struct builder *builder = layer->builder;
    struct tensor first = tensor_concat(firsts, parts, 2), next = tensor_concat(nexts, parts, 3);
    if (layer->live.node)
        next = APPLY(WHERE, tensor_repeat(turned(layer, layer->live), 0, SIZE(turns)), next,
                     layer->state);
    struct tensor states =
        tensor_recur(tensor_move_axis(tensor_factor(builder->in[IN_RECURRENT]), 2, 1), first, next);
    states = tensor_slice(states, 0, SIZE(turns - 1), layer->times, turns);

    struct tensor y = turned(layer, part(layer, states, 0));
    y = layer->live.node ? POINTWISE("where(b, a, 0)", y, layer->live) : y;
    builder->out[0] = attribute_integer(builder, "layout") ? tensor_move_axis(y, 2, 0) : y;
    for (int i = 0; i < MIN(parts, 2); i++) {
        struct tensor last = firsts[i];
        if (IS_LESS(0, layer->times))
            last = tensor_reshape(
                tensor_slice(part(layer, states, i), 0, MINUS(layer->times, 1), SIZE(1), 1),
                tensor_shape(last));
        builder->out[1 + i] = time_first(layer, last);
    }
}

void lower_rnn(struct builder *builder) {
    struct layer layer = read_layer(builder, 1, 1, 1);
    read_activations(&layer, "Tanh", 1);
    struct tensor first = read_first(&layer, IN_FIRST),
                  next = open_gate(&layer, 0, sum_at(&layer, 0));
    run_layer(&layer, &first, &next, 1, 1);
}

/* Unless `linear_before_reset`, one product needs the other, so a time takes two turns. Between
 * them the state is what is to be multiplied, the output so far, and the update gate. */
void lower_gru(struct builder *builder) {
    bool is_linear = attribute_integer(builder, "linear_before_reset");
    struct layer layer = read_layer(builder, 3, is_linear ? 1 : 3, is_linear ? 1 : 2);
    read_activations(&layer, "Sigmoid Tanh", 2);
    struct tensor first = read_first(&layer, IN_FIRST), old = part(&layer, layer.state, !is_linear);
    struct tensor update = open_gate(&layer, 0, sum_at(&layer, 0)),
                  reset = open_gate(&layer, 0, sum_at(&layer, 1));
    struct tensor sum =
        is_linear ? POINTWISE("a + b * (c + d)", part(&layer, layer.inputs, 2), reset,
                              part(&layer, layer.products, 2), part(&layer, layer.bias, 2))
                  : sum_at(&layer, 2);
    struct tensor output =
        POINTWISE("(1 - a) * b + a * c", is_linear ? update : part(&layer, layer.state, 2),
                  open_gate(&layer, 1, sum), old);
    if (is_linear) {
        run_layer(&layer, &first, &output, 1, 1);
        return;
    }
    struct tensor is_second =
        POINTWISE("0 < and(a, 1)", tensor_coordinate(builder, tensor_shape(old), 0));
    struct tensor nexts[] = {APPLY(WHERE, is_second, output, APPLY(MULTIPLY, reset, old)),
                             APPLY(WHERE, is_second, output, old), update};
    run_layer(&layer, (struct tensor[]){first, first, first}, nexts, 3, 2);
}

static struct tensor peeping_gate(const struct layer *layer, int gate, struct tensor cell) {
    struct tensor sum = sum_at(layer, gate);
    if (layer->builder->in[IN_PEEPHOLES].node)
        sum = POINTWISE(
            "a + b * c", sum, cell,
            part(layer, read_per_unit(layer, IN_PEEPHOLES, "the tensor of peepholes", 3), gate));
    return open_gate(layer, 0, sum);
}

void lower_lstm(struct builder *builder) {
    enum { INPUT, OUTPUT, FORGET, CANDIDATE };
    struct layer layer = read_layer(builder, 4, 2, 1);
    read_activations(&layer, "Sigmoid Tanh Tanh", 3);
    struct tensor cell = part(&layer, layer.state, 1), input = peeping_gate(&layer, INPUT, cell);
    struct tensor forget = attribute_integer(builder, "input_forget")
                               ? POINTWISE("1 - a", input)
                               : peeping_gate(&layer, FORGET, cell);
    cell = POINTWISE("a * b + c * d", forget, cell, input,
                     open_gate(&layer, 1, sum_at(&layer, CANDIDATE)));
    struct tensor output =
        APPLY(MULTIPLY, peeping_gate(&layer, OUTPUT, cell), activate(&layer, 2, cell));
    run_layer(&layer,
              (struct tensor[]){read_first(&layer, IN_FIRST), read_first(&layer, IN_FIRST_CELL)},
              (struct tensor[]){output, cell}, 2, 1);
}
