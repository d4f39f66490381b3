#include "daemon/kernels/writer/evaluate.h"

#include "daemon/kernels/writer/functions.h"
#include "daemon/kernels/writer/run.h"

static struct value compute_once(struct code *code, const struct node *node,
                                 const struct index *position);

static void remember(struct code *code, const void *key, const void *other_key,
                     struct value value) {
    code_remember(code, key, other_key, arena_copy(code->arena, &value, sizeof value));
}

void supply(struct code *code, const struct node *node, const struct index *position,
            struct value value) {
    remember(code, node, position, value);
}

/* Each use of a parameter is an argument of its own, so that the text is the same whether or not
 * two of a workload's numbers happen to be equal. */
static struct value literal(struct code *code, const struct node *node, const void *use) {
    if (!node->parameter)
        return value_literal(code, node->dtype, node->value);
    void **known = code_slot(code, use);
    if (!*known) {
        struct value value = node->sizes ? value_size(code, node->dtype, *node->sizes)
                                         : value_parameter(code, node->dtype, node->value);
        *known = arena_copy(code->arena, &value, sizeof value);
    }
    return *(struct value *)*known;
}

static struct value operand(struct code *code, const struct node *node, int which,
                            const struct index *position) {
    if (node->operands[which]->primitive == NODE_LITERAL)
        return literal(code, node->operands[which], &node->operands[which]);
    return evaluate(code, node->operands[which], position);
}

static struct value compute_scalar(struct code *code, const struct node *node,
                                   const struct index *position) {
    struct value operands[MAX_OPERANDS] = {0};
    for (int i = 0; i < node->operand_count; i++)
        operands[i] = operand(code, node, i, position);
    if (node->scalar == SCALAR_KEEP)
        return operands[0];
    if (node->scalar == SCALAR_CAST)
        return value_cast(code, operands[0], node->dtype);
    if (node->scalar == SCALAR_BITS)
        return value_define(code, node->dtype, operands[0].lanes, "as_%s(%s)",
                            type_name(code, node->dtype, operands[0].lanes), operands[0].text);
    return value_apply(code, node->scalar, operands);
}

static struct value is_inside(struct code *code, struct confinement confinement) {
    const struct value *known = code_recall(code, confinement.tested, confinement.limited);
    if (known)
        return *known;
    struct value tested = index_value(code, confinement.tested);
    struct value inside = COMPUTE(code, EQUAL, tested, index_value(code, confinement.limited));
    remember(code, confinement.tested, confinement.limited, inside);
    return inside;
}

static const struct index *variable_of(struct code *code, struct value value, struct size count) {
    value = value_cast(code, value, code_index_dtype(code));
    code_bound_size(code, count, INT32_MAX);
    return index_variable(code, value.text, count, value.lanes);
}

/* As padding_source, for the modes that repeat elements. `at` counts from the source's start. */
static const struct index *repeat_edges(struct code *code, enum pad_mode mode,
                                        const struct index *at, struct size size) {
    if (mode == PAD_EDGE || IS_EQUAL(size, 1))
        return index_clamp(code, at, SIZE(0), MINUS(size, 1));
    if (mode == PAD_WRAP)
        return index_divide(code, at, size).remainder;
    const struct index *inner = run_clamp(code, at, SIZE(0), MINUS(size, 1));
    if (inner)
        return inner;
    struct size period = TIMES(MINUS(size, 1), 2);
    const struct index *phase = index_divide(code, at, period).remainder;
    const struct index *back = index_scale_add(code, phase, -1, index_constant(code, period));
    struct value forth = index_value(code, phase);
    return variable_of(code, COMPUTE(code, MIN, forth, index_value(code, back)), size);
}

/* The position in a padding's source. It is a valid one even where `inside` is false. */
static const struct index *unpad(struct code *code, const struct padding *padding,
                                 const struct index *position, struct value *inside) {
    const struct index *source = index_constant(code, 0);
    struct size stride = SIZE(1);
    for (int64_t axis = padding->source.rank - 1; axis >= 0; axis--) {
        struct size size = padding->source.dims[axis], before = padding->before.dims[axis];
        struct division division = {.remainder = position};
        if (axis > 0)
            division = index_divide(code, position, padding->padded.dims[axis]);
        const struct index *at = division.remainder;
        bool padded = !SAME(size, padding->padded.dims[axis]);
        if (padded && padding->mode != PAD_CONSTANT) {
            at = repeat_edges(code, padding->mode, index_offset(code, at, MINUS(0, before)), size);
        } else if (padded) {
            struct confinement confinement = index_confine(code, at, before, size);
            at = confinement.result;
            if (confinement.tested != confinement.limited) {
                struct value test = is_inside(code, confinement);
                *inside = inside->text ? COMPUTE(code, AND, *inside, test) : test;
            }
        }
        source = index_scale_add(code, at, stride, source);
        stride = TIMES(stride, size);
        position = division.quotient;
    }
    return source;
}

static struct value compute_pad(struct code *code, const struct node *node,
                                const struct index *position) {
    struct value inside = {0};
    struct value value = operand(code, node, 0, unpad(code, node->padding, position, &inside));
    if (!inside.text)
        return value;
    return COMPUTE(code, WHERE, inside, value, operand(code, node, 1, index_constant(code, 0)));
}

/* Where all lanes take the same side, only that side is computed. */
static struct value compute_concat(struct code *code, const struct node *node,
                                   const struct index *position) {
    struct size sizes[] = {node->concatenation->left, node->concatenation->right};
    struct division row = index_divide(code, position, PLUS(sizes[0], sizes[1]));
    struct confinement columns[2];
    const struct index *sides[2];
    for (int i = 0; i < 2; i++) {
        columns[i] = index_confine(code, row.remainder, TIMES(i, sizes[0]), sizes[i]);
        sides[i] = index_scale_add(code, row.quotient, sizes[i], columns[i].result);
        if (columns[i].tested == columns[i].limited)
            return operand(code, node, i, sides[i]);
    }
    struct value on_left = is_inside(code, columns[0]);
    if (on_left.lanes > 1) {
        struct value left = operand(code, node, 0, sides[0]);
        return COMPUTE(code, WHERE, on_left, left, operand(code, node, 1, sides[1]));
    }
    struct value result =
        value_variable(code, "part", value_number(code, node->dtype, 0), (int)position->lanes);
    emit(code, "if (%s) {", on_left.text);
    value_assign(code, result, operand(code, node, 0, sides[0]));
    emit(code, "} else {");
    value_assign(code, result, operand(code, node, 1, sides[1]));
    emit(code, "}");
    return result;
}

/* The arguments of a checked gather, which all its evaluations in a kernel share. */
struct check {
    struct value length, blame;
};

static const struct check *check_of(struct code *code, const struct node *node) {
    void **known = code_slot(code, &node->origin);
    if (!*known) {
        union element blame = {.integer = ((int64_t)node->origin->index + 1) |
                                          (code->group->is_early ? FAULT_EARLY : 0)};
        struct check *check = *known = NEW(code->arena, struct check);
        check->length = value_size(code, GPUFUSE_U64, node->gathering->length);
        check->blame = value_parameter(code, GPUFUSE_U32, blame);
    }
    return *known;
}

/* A negative index counts from the end. One out of range fails the job, and reads element 0. */
static struct value check_index(struct code *code, const struct node *node, struct value given) {
    struct value zero = value_number(code, GPUFUSE_U64, 0);
    struct value length = check_of(code, node)->length, blame = check_of(code, node)->blame;
    struct value forward = value_cast(code, given, GPUFUSE_U64);
    struct value at = COMPUTE(code, MIN, forward, COMPUTE(code, ADD, forward, length));
    struct value outside = COMPUTE(code, AT_MOST, length, at);
    emit(code, "if (%s(%s))\n    atomic_max(%s, %s);",
         function_of_builtin(code, "any", GPUFUSE_I32, outside.lanes), outside.text,
         code_fault(code), blame.text);
    return COMPUTE(code, WHERE, outside, zero, at);
}

static struct value compute_gather(struct code *code, const struct node *node,
                                   const struct index *position) {
    const struct gathering *gathering = node->gathering;
    struct value given = operand(code, node, 1, position);
    const struct index *chosen = code_recall(code, given.text, gathering);
    if (!chosen) {
        struct value at = gathering->checked ? check_index(code, node, given) : given;
        chosen = variable_of(code, at, gathering->length);
        code_remember(code, given.text, gathering, chosen);
    }
    const struct index *first = index_locate(code, &gathering->layout, position);
    return operand(code, node, 0, index_scale_add(code, chosen, gathering->stride, first));
}

/* Operand 0 of a search or a stretch, so far along its axis from `first`. */
static struct value element_along(struct code *code, const struct node *node,
                                  const struct index *first, struct value at) {
    const struct index *chosen = variable_of(code, at, node->gathering->length);
    return operand(code, node, 0, index_scale_add(code, chosen, node->gathering->stride, first));
}

/* The answer is from `below` to `below + left`. Every lane takes the same number of turns. */
static struct value compute_search(struct code *code, const struct node *node,
                                   const struct index *position) {
    const struct index *first = index_locate(code, &node->gathering->layout, position);
    struct value key = operand(code, node, 1, position);
    struct value below = value_variable(code, "below", value_number(code, GPUFUSE_I32, 0),
                                        MAX(key.lanes, (int)first->lanes));
    const char *left = code_name(code, "left");
    emit(code, "for (int %s = %s; %s > 0; %s >>= 1) {", left,
         code_size(code, "length", node->gathering->length), left, left);
    struct value probe =
        value_define(code, GPUFUSE_I32, below.lanes, "%s + ((%s - 1) >> 1)", below.text, left);
    struct value is_less = COMPUTE(code, LESS, element_along(code, node, first, probe), key);
    struct value past = COMPUTE(code, ADD, probe, value_number(code, GPUFUSE_I32, 1));
    value_assign(code, below, COMPUTE(code, WHERE, is_less, past, below));
    emit(code, "}");
    return below;
}

/* A lane whose stretch has ended reads on, within the axis, and ignores what it finds. */
static struct value compute_stretch(struct code *code, const struct node *node,
                                    const struct index *position) {
    const struct index *first = index_locate(code, &node->gathering->layout, position);
    struct value begin = operand(code, node, 1, position), end = operand(code, node, 2, position);
    struct value identity =
        value_literal(code, node->dtype, scalar_identity(node->scalar, node->dtype));
    struct value total = value_variable(code, "total", identity, (int)position->lanes);
    struct value last = value_size(code, GPUFUSE_I32, MINUS(node->gathering->length, 1));
    struct value count = COMPUTE(code, SUBTRACT, end, begin), most = value_part(code, count, 0, 1);
    for (int lane = 1; lane < count.lanes; lane++)
        most = COMPUTE(code, MAX, most, value_part(code, count, lane, 1));
    struct value turn = {.text = code_name(code, "turn"), .dtype = GPUFUSE_I32, .lanes = 1};
    emit(code, "for (int %s = 0; %s < min(%s, %d); %s++) {", turn.text, turn.text, most.text,
         MAX_STRETCH, turn.text);
    struct value at = COMPUTE(code, MIN, COMPUTE(code, ADD, begin, turn), last);
    struct value term = element_along(code, node, first, at);
    if (count.lanes > 1)
        term = COMPUTE(code, WHERE, COMPUTE(code, LESS, turn, count), term, identity);
    value_assign(code, total, value_apply(code, node->scalar, (struct value[]){term, total}));
    emit(code, "}");
    return total;
}

/* The bytes of all lanes as one word, if they lie together; else a value with no text. */
static struct value unpack_word(struct code *code, const struct node *node,
                                const struct index *position) {
    int per_byte = 8 / (int)node->bits, bytes = (int)position->lanes / per_byte;
    const struct index *first = index_first_lane(code, position);
    if (!first || bytes < 1 || bytes > 4 ||
        index_alignment(code, first, (int)position->lanes) < position->lanes)
        return (struct value){0};
    const struct index *word = index_divide(code, first, SIZE(position->lanes)).quotient;
    struct value parts =
        value_spread(code, operand(code, node, 0, index_lanes(code, word, bytes)), bytes);
    return value_define(code, GPUFUSE_U32, 1, "as_%s(%s)",
                        bytes == 4   ? "uint"
                        : bytes == 2 ? "ushort"
                                     : "uchar",
                        value_encode(code, parts, GPUFUSE_U8));
}

/* A code goes to the top of a word and back, which cuts off its neighbours and spreads its sign. */
static struct value compute_unpack(struct code *code, const struct node *node,
                                   const struct index *position) {
    struct value word = unpack_word(code, node, position);
    struct division place =
        index_divide(code, position, SIZE(word.text ? position->lanes : 8 / node->bits));
    if (!word.text)
        word = operand(code, node, 0, place.quotient);
    int lanes = (int)position->lanes, bits = (int)node->bits;
    struct value at = value_cast(code, index_value(code, place.remainder), GPUFUSE_U32);
    return value_define(code, node->dtype, lanes, "as_%s(%s << (%du - %du * %s)) >> %d",
                        type_name(code, node->dtype, lanes), value_spread(code, word, lanes).text,
                        32 - bits, bits, at.text, 32 - bits);
}

static bool is_unstored(const struct code *code, const struct node *node, enum scalar scalar) {
    return node->primitive == NODE_SCALAR && node->scalar == scalar &&
           code->group->placements[node->id].buffer == NO_BUFFER;
}

struct value accumulate(struct code *code, enum scalar scalar, struct value accumulator,
                        const struct node *node, const struct index *position) {
    while (is_unstored(code, node, SCALAR_KEEP))
        node = node->operands[0];
    if (scalar != SCALAR_ADD || !is_unstored(code, node, SCALAR_MULTIPLY))
        return value_apply(code, scalar,
                           (struct value[]){evaluate(code, node, position), accumulator});
    struct value a = operand(code, node, 0, position);
    return value_multiply_add(code, a, operand(code, node, 1, position), accumulator);
}

/* Vectors of neighbouring taps would overlap, and could not load at once. One lane at a time, each
 * element is loaded once for all of them. */
static struct value compute_by_lanes(struct code *code, const struct node *node,
                                     const struct index *start, int lanes) {
    const char *parts[MAX_LANES];
    for (int lane = 0; lane < lanes; lane++)
        parts[lane] = compute_once(code, node, index_offset(code, start, lane)).text;
    return value_define(code, node->dtype, lanes, "%s",
                        vector_text(code, type_name(code, node->dtype, lanes), parts, lanes));
}

static bool goes_by_lanes(struct code *code, const struct node *node,
                          const struct index *position) {
    int lanes = (int)position->lanes;
    const struct index *start = index_first_lane(code, position);
    return lanes > 1 && start && !code->family->unaligned_vectors &&
           SURELY_DIVIDES(lanes, node->window->run) && index_alignment(code, start, lanes) == lanes;
}

static void sum_taps(struct code *code, const struct node *node,
                     const struct index *const *positions, int count, struct value *sums) {
    int64_t taps = node->window->taps;
    for (int64_t tap = 0; tap < taps; tap++)
        for (int i = 0; i < count; i++) {
            const struct index *at =
                index_scale_add(code, positions[i], taps, index_constant(code, tap));
            sums[i] = tap == 0 ? operand(code, node, 0, at)
                               : accumulate(code, node->scalar, sums[i], node->operands[0], at);
        }
}

static struct value compute_window(struct code *code, const struct node *node,
                                   const struct index *position) {
    if (goes_by_lanes(code, node, position))
        return compute_by_lanes(code, node, index_first_lane(code, position), (int)position->lanes);
    struct value sum = {0};
    sum_taps(code, node, &position, 1, &sum);
    return sum;
}

void evaluate_windows(struct code *code, const struct node *node,
                      const struct index *const *positions, int count) {
    if (goes_by_lanes(code, node, positions[0]))
        return;
    struct value *sums = NEW_ARRAY(code->arena, struct value, count);
    sum_taps(code, node, positions, count, sums);
    for (int i = 0; i < count; i++) {
        sums[i].dtype = node->dtype;
        supply(code, node, positions[i], sums[i]);
    }
}

static struct value compute(struct code *code, const struct node *node,
                            const struct index *position) {
    const struct group *group = code->group;
    if (group_loads(group, node))
        return buffer_load(code, group->placements[node->id].buffer, position);
    if (node == code->tabled)
        return code->look_up(code, node, position);
    switch (node->primitive) {
    case NODE_LITERAL:
        return literal(code, node, node);
    case NODE_IOTA:
        return value_cast(code, index_value(code, position), node->dtype);
    case NODE_SEED:
        return (struct value){.text = code_seed(code), .dtype = node->dtype, .lanes = 1};
    case NODE_SCALAR:
        return compute_scalar(code, node, position);
    case NODE_STORE:
        return operand(code, node, 0, position);
    case NODE_VIEW:
        return operand(code, node, 0,
                       group->anchor && group_owns(group, node)
                           ? code->row
                           : index_locate(code, node->layout, position));
    case NODE_PAD:
        return compute_pad(code, node, position);
    case NODE_CONCAT:
        return compute_concat(code, node, position);
    case NODE_GATHER:
        return compute_gather(code, node, position);
    case NODE_SEARCH:
        return compute_search(code, node, position);
    case NODE_STRETCH:
        return compute_stretch(code, node, position);
    case NODE_UNPACK:
        return compute_unpack(code, node, position);
    case NODE_WINDOW:
        return compute_window(code, node, position);
    case NODE_PRODUCTS:
        return code->read_turn ? code->read_turn(code, node, position) : code->products;
    default:
        arena_fail(code->arena, GPUFUSE_ERROR_UNSUPPORTED,
                   "a kernel needs a value that its plan neither stores nor computes");
    }
}

static struct value compute_once(struct code *code, const struct node *node,
                                 const struct index *position) {
    const struct value *known = code_recall(code, node, position);
    if (known)
        return *known;
    struct value value = compute(code, node, position);
    value.dtype = node->dtype;
    supply(code, node, position, value);
    return value;
}

/* What other kernels will read as a half type is rounded for this one's use too, so all agree. */
struct value evaluate(struct code *code, const struct node *node, const struct index *position) {
    const struct placement *placement = &code->group->placements[node->id];
    struct value value = compute_once(code, node, position);
    if (placement->home != code->group || placement->buffer == NO_BUFFER ||
        !dtype_is_half(node->dtype))
        return value;
    if (!code_recall(code, placement, position))
        remember(code, placement, position, value_cast(code, value, node->dtype));
    return *(const struct value *)code_recall(code, placement, position);
}

struct value evaluate_streaming(struct code *code, const struct node *node,
                                const struct index *position) {
    code->reads_once = true;
    struct value value = evaluate(code, node, position);
    code->reads_once = false;
    return value;
}

/* A cast to a half type is left to the store, which rounds the same way. */
static struct value compute_sink(struct code *code, const struct node *node,
                                 const struct index *position) {
    if (node->primitive == NODE_SCALAR && node->scalar == SCALAR_CAST &&
        dtype_is_half(node->dtype) && dtype_widened(node->operands[0]->dtype) == GPUFUSE_F32 &&
        !group_loads(code->group, node))
        return operand(code, node, 0, position);
    return compute_once(code, node, position);
}

void sinks_compute(struct code *code, struct size count, const struct index *position) {
    for (size_t i = code->group->sink_count; i-- > 0;)
        if (SAME(code->group->sinks[i].node->count, count) && !code->group->sinks[i].overwrites)
            compute_sink(code, code->group->sinks[i].node, position);
}

/* False if the lanes may choose differently. */
static bool store_if_new(struct code *code, const struct sink *sink, const struct index *position) {
    struct value condition = operand(code, sink->choice, 0, position);
    if (condition.lanes > 1)
        return false;
    struct value value = operand(code, sink->choice, sink->new_operand, position);
    emit(code, "if (%s%s) {", sink->new_operand == 1 ? "" : "!", condition.text);
    buffer_store(code, sink->buffer, position, value);
    emit(code, "}");
    return true;
}

/* A choice that another kernel has made, and so has been stored, is new everywhere. */
static struct value is_new(struct code *code, const struct sink *sink,
                           const struct index *position) {
    const struct node *old = sink->choice->operands[3 - sink->new_operand];
    if (group_loads(code->group, sink->choice))
        return value_number(code, GPUFUSE_BOOL, 1);
    struct value condition = operand(code, sink->choice, 0, position), inside = {0};
    if (sink->new_operand == 2)
        condition = COMPUTE(code, NOT, condition);
    if (old->primitive == NODE_PAD)
        unpad(code, old->padding, position, &inside);
    return inside.text ? COMPUTE(code, OR, condition, COMPUTE(code, NOT, inside)) : condition;
}

static void store_over(struct code *code, const struct sink *sink, const struct index *position) {
    const char *is_sound = code->plan->may_fault ? PRINT(code, " && !*%s", code_fault(code)) : "";
    emit(code, "if (any(%s)%s) {", is_new(code, sink, position).text, is_sound);
    buffer_store(code, sink->buffer, position, compute_sink(code, sink->node, position));
    emit(code, "}");
}

void sinks_store(struct code *code, struct size count, const struct index *position) {
    sinks_compute(code, count, position);
    for (size_t i = code->group->sink_count; i-- > 0;) {
        const struct sink *sink = &code->group->sinks[i];
        if (!SAME(sink->node->count, count))
            continue;
        if (sink->overwrites)
            store_over(code, sink, position);
        else if (!(sink->choice && store_if_new(code, sink, position)))
            buffer_store(code, sink->buffer,
                         sink->scatter ? index_locate(code, sink->scatter, position) : position,
                         compute_sink(code, sink->node, position));
    }
}

void sinks_store_if(struct code *code, const char *condition, struct size count,
                    const struct index *position) {
    if (code->family->store_if) {
        code->stores_if = condition;
        sinks_store(code, count, position);
        code->stores_if = NULL;
        return;
    }
    sinks_compute(code, count, position);
    emit(code, "if (%s) {", condition);
    sinks_store(code, count, position);
    emit(code, "}");
}

static bool pads_with_zero(const struct node *node) {
    const struct node *filling = node->operands[1];
    return node->padding->mode != PAD_CONSTANT ||
           (node_is_number(filling) && filling->value.integer == 0);
}

bool locate(struct code *code, const struct node *node, const struct index *position,
            struct location *location) {
    *location = (struct location){0};
    for (; !group_loads(code->group, node); node = node->operands[0]) {
        if (node->primitive == NODE_VIEW)
            position = index_locate(code, node->layout, position);
        else if (node->primitive == NODE_PAD && pads_with_zero(node))
            position = unpad(code, node->padding, position, &location->inside);
        else
            return false;
    }
    location->buffer = code->group->placements[node->id].buffer;
    location->place = buffer_place(code, location->buffer, position);
    return true;
}
