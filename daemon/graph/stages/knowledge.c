#include "daemon/graph/stages/knowledge.h"

#include <string.h>

/* A larger input would cost a plan for each new value, so the device reduces it instead. */
#define MAX_KNOWN_INPUT 16
#define MAX_KNOWN_CONSTANT 65536
#define MAX_UNROLLED_TURNS 32
#define MAX_UNROLLED_OPERATIONS 512

/* No operand of these has more elements than the result. They go with the formulas. */
#define PLUMBING                                                                                   \
    " Pow Mod Min Max Sum Mean Clip Equal Less LessOrEqual Greater GreaterOrEqual IsInf BitShift"  \
    " Cast CastLike Reshape Flatten Squeeze Unsqueeze Transpose Expand Tile Concat "
#define OTHERS_THAT_FOLD                                                                           \
    " Shape Size Range Constant ConstantOfShape Slice Split Pad Gather GatherElements GatherND"    \
    " ReduceSum ReduceProd ReduceMax ReduceMin ReduceL1 ReduceL2 ReduceMean ReduceSumSquare"       \
    " ArgMax ArgMin CumSum "
#define RANDOM                                                                                     \
    " Bernoulli Dropout Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike "

static bool is_among(const struct operation *operation, const char *names) {
    const char *name = operation->rule->name;
    for (const char *at = names; (at = strstr(at, name)); at++)
        if (at[-1] == ' ' && at[strlen(name)] == ' ')
            return true;
    return false;
}

static bool is_plumbing(const struct operation *operation) {
    return (operation->rule->formula && !operation->rule->lower) || is_among(operation, PLUMBING);
}

static bool reads_elements(const struct operation *operation, size_t place) {
    return operation_read(operation, place) &&
           (place >= operation->input_count || operation_input_letter(operation, place) != 'A');
}

static bool planning_reads(const struct operation *operation, size_t place) {
    if (!reads_elements(operation, place))
        return false;
    if (operation->rule->control)
        return place == 0 && operation->rule->control == CONTROL_IF;
    return operation->sets_shape || place >= operation->input_count ||
           strchr("NR", operation_input_letter(operation, place));
}

/* What the workload states */

static const struct graph_value *skip_copies(const struct graph_value *value) {
    while (value->producer && is_among(value->producer, " Identity "))
        value = value->producer->inputs[0];
    return value;
}

const struct graph_value *value_scattered_into(const struct graph_value *value) {
    const struct operation *producer = skip_copies(value)->producer;
    return producer && is_among(producer, " ScatterElements ScatterND TensorScatter ")
               ? skip_copies(producer->inputs[0])
               : NULL;
}

/* The one element of an integer or a bool that is written in the workload; else -1. */
static int64_t stated_number(const struct graph *graph, const struct graph_value *value) {
    value = skip_copies(value);
    struct inline_tensor tensor = value->contents;
    if (value->origin == VALUE_CONSTANT) {
        const struct graph_port *port = &graph->constants[value->port];
        tensor = (struct inline_tensor){port->dtype, port->shape, port->data};
    } else if (value->producer && is_among(value->producer, " Constant ")) {
        const struct attribute *given = operation_attribute(value->producer, "value");
        tensor = given ? given->tensor : tensor;
    }
    return tensor.data && SAME(shape_count(shape_from_public(&tensor.shape)), 1)
               ? element_load(tensor.dtype, tensor.data, 0).integer
               : -1;
}

bool loop_is_counted(const struct graph *graph, const struct operation *loop) {
    if (loop->rule->control == CONTROL_SCAN)
        return true;
    const struct graph_block *body = loop->blocks[0];
    return skip_copies(body->results[0]) == body->parameters[1] ||
           stated_number(graph, body->results[0]) > 0;
}

int64_t loop_stated_turns(const struct graph *graph, const struct operation *loop) {
    if (loop->rule->control == CONTROL_LOOP) {
        const struct graph_value *count = loop->input_count > 0 ? loop->inputs[0] : NULL;
        const struct graph_value *start = loop->input_count > 1 ? loop->inputs[1] : NULL;
        bool goes_on = (!start || stated_number(graph, start) > 0) && loop_is_counted(graph, loop);
        return count && goes_on ? stated_number(graph, count) : -1;
    }
    const struct graph_value *scanned = skip_copies(loop->inputs[loop->carried_count]);
    struct gpufuse_shape shape = scanned->contents.shape;
    if (scanned->origin == VALUE_INPUT || scanned->origin == VALUE_CONSTANT)
        shape = (scanned->origin == VALUE_INPUT ? graph->inputs : graph->constants)[scanned->port]
                    .shape;
    int64_t axis = operation_attribute_entry(loop, "scan_input_axes", 0);
    return axis >= -shape.rank && axis < shape.rank ? shape.dims[(axis + shape.rank) % shape.rank]
                                                    : -1;
}

/* Forwards: what is known */

static bool port_has_at_most(const struct graph_port *port, int64_t count) {
    for (int axis = 0; axis < port->shape.rank; axis++)
        if (port->symbols[axis])
            return false;
    return SURELY_AT_MOST(shape_count(shape_from_public(&port->shape)), count);
}

static bool is_known(const struct knowledge *knowledge, const struct graph_value *value) {
    return value->origin == VALUE_INLINE || knowledge->values[value->id].is_known;
}

static bool results_are_known(const struct knowledge *knowledge, const struct graph_block *block) {
    for (size_t i = 0; i < block->result_count; i++)
        if (!is_known(knowledge, block->results[i]))
            return false;
    return true;
}

static void find_known(struct knowledge *knowledge, const struct graph_block *block) {
    for (size_t i = 0; i < block->operation_count; i++) {
        const struct operation *operation = block->operations[i];
        enum control_flow control = operation->rule->control;
        bool known = control == CONTROL_IF || is_plumbing(operation) ||
                     is_among(operation, OTHERS_THAT_FOLD);
        if (control == CONTROL_LOOP)
            knowledge->values[operation->blocks[0]->parameters[0]->id].is_known = true;
        for (size_t j = 0; j < 2 && operation->blocks[j]; j++) {
            find_known(knowledge, operation->blocks[j]);
            known &= results_are_known(knowledge, operation->blocks[j]);
        }
        for (size_t j = 0; j < operation->input_count; j++)
            known &= !reads_elements(operation, j) || is_known(knowledge, operation->inputs[j]);
        knowledge->operations[operation->id].is_known = known;
        for (size_t j = 0; j < operation->output_count; j++)
            if (operation->outputs[j])
                knowledge->values[operation->outputs[j]->id].is_known = known;
    }
}

/* Backwards: what must be known */

/* Whole numbers keep their formulas through plumbing. So what is read back is the one length that a
 * shape is made of, and the rest of that shape stays known. */
static bool can_fold(const struct knowledge *knowledge, const struct operation *operation) {
    if (knowledge->operations[operation->id].is_known)
        return true;
    for (size_t i = 0; i < operation->input_count; i++)
        if (operation->inputs[i] && dtype_is_float(operation->inputs[i]->dtype))
            return false;
    return is_plumbing(operation);
}

struct demands {
    bool needs_script;
    bool draws; /* unrolled, it would draw the same in every turn */
    size_t unrolled_operations;
};

static struct demands find_demands(struct knowledge *knowledge, const struct graph_block *block);

static struct demands find_inner_demands(struct knowledge *knowledge,
                                         const struct operation *operation) {
    struct demands all = {0};
    for (size_t i = 0; i < 2 && operation->blocks[i]; i++) {
        const struct graph_block *block = operation->blocks[i];
        for (size_t j = 0; operation->sets_shape && j < block->result_count; j++)
            block->results[j]->sets_shape |= operation->outputs[j]->sets_shape;
        struct demands own = find_demands(knowledge, block);
        all.needs_script |= own.needs_script;
        all.draws |= own.draws;
        all.unrolled_operations += own.unrolled_operations;
    }
    if (operation->rule->control == CONTROL_IF)
        return all;
    const struct graph_block *body = operation->blocks[0];
    for (size_t i = 0; i < body->parameter_count; i++)
        all.needs_script |=
            body->parameters[i]->sets_shape && !is_known(knowledge, body->parameters[i]);
    int64_t turns = loop_stated_turns(knowledge->graph, operation);
    all.needs_script |= all.draws || turns < 1 || turns > MAX_UNROLLED_TURNS;
    all.unrolled_operations =
        all.needs_script ? 0 : (all.unrolled_operations + body->result_count) * (size_t)turns;
    all.needs_script |= all.unrolled_operations > MAX_UNROLLED_OPERATIONS;
    return all;
}

static struct demands find_demands(struct knowledge *knowledge, const struct graph_block *block) {
    struct demands demands = {0};
    for (size_t i = block->operation_count; i-- > 0;) {
        struct operation *operation = block->operations[i];
        bool is_wanted = false;
        for (size_t j = 0; j < operation->output_count; j++)
            is_wanted |= operation->outputs[j] && operation->outputs[j]->sets_shape;
        operation->sets_shape = is_wanted && can_fold(knowledge, operation);

        struct demands inner = {.needs_script = operation->rule->on_host != NULL};
        if (operation->rule->control)
            inner = find_inner_demands(knowledge, operation);
        knowledge->operations[operation->id].is_scripted = inner.needs_script;
        operation->sets_shape &= !inner.needs_script;
        demands.needs_script |= inner.needs_script || (is_wanted && !operation->sets_shape);
        demands.draws |= inner.draws || is_among(operation, RANDOM);
        demands.unrolled_operations += 1 + inner.unrolled_operations;
        if (inner.needs_script)
            continue;
        for (size_t j = 0; !operation->sets_shape && j < operation->output_count; j++)
            if (operation->outputs[j] && operation->outputs[j]->sets_shape)
                knowledge->values[operation->outputs[j]->id].is_read_back = true;
        for (size_t j = 0; j < operation_read_count(operation); j++)
            if (planning_reads(operation, j))
                operation_read(operation, j)->sets_shape = true;
    }
    return demands;
}

/* Forwards again: each operation goes into the first stage that can do it */

size_t knowledge_level(const struct knowledge *knowledge, const struct graph_block *block,
                       const struct graph_value *value) {
    return value->block == block ? knowledge->values[value->id].level : 0;
}

static void place_operation(struct knowledge *knowledge, const struct graph_block *block,
                            const struct operation *operation) {
    struct operation_facts *facts = &knowledge->operations[operation->id];
    facts->is_fixed =
        !facts->is_scripted && !operation->rule->control && !is_among(operation, RANDOM);
    for (size_t i = 0; i < operation_read_count(operation); i++) {
        const struct graph_value *value = operation_read(operation, i);
        if (!value || value->origin == VALUE_INLINE)
            continue;
        const struct value_facts *read = &knowledge->values[value->id];
        bool waits = read->is_read_back && value->block == block && !facts->is_scripted &&
                     (operation->rule->control || planning_reads(operation, i));
        facts->level = MAX(facts->level, knowledge_level(knowledge, block, value) + waits);
        facts->is_fixed &= read->is_fixed;
    }
    for (size_t i = 0; i < operation->output_count; i++)
        if (operation->outputs[i] && knowledge->values[operation->outputs[i]->id].is_read_back)
            facts->is_fixed = false;
    for (size_t i = 0; i < operation->output_count; i++) {
        if (!operation->outputs[i])
            continue;
        struct value_facts *result = &knowledge->values[operation->outputs[i]->id];
        result->level = facts->level + facts->is_scripted;
        result->is_fixed = facts->is_fixed;
    }
}

static void find_levels(struct knowledge *knowledge, const struct graph_block *block) {
    for (size_t i = 0; i < block->operation_count; i++) {
        const struct operation *operation = block->operations[i];
        place_operation(knowledge, block, operation);
        for (size_t j = 0; j < 2 && operation->blocks[j]; j++)
            find_levels(knowledge, operation->blocks[j]);
    }
}

struct knowledge knowledge_gather(struct graph *graph) {
    struct knowledge knowledge = {
        .graph = graph,
        .values = NEW_ARRAY(graph->arena, struct value_facts, graph->value_count),
        .operations = NEW_ARRAY(graph->arena, struct operation_facts, 2 * graph->operation_count)};
    for (struct graph_port *port = graph->inputs; port < graph->inputs + graph->input_count; port++)
        knowledge.values[port->value->id].is_known = port_has_at_most(port, MAX_KNOWN_INPUT);
    for (size_t i = 0; i < graph->constant_count; i++)
        knowledge.values[graph->constants[i].value->id] = (struct value_facts){
            .is_known = port_has_at_most(&graph->constants[i], MAX_KNOWN_CONSTANT),
            .is_fixed = true};
    find_known(&knowledge, graph->body);
    knowledge.needs_script = find_demands(&knowledge, graph->body).needs_script;
    if (knowledge.needs_script)
        find_levels(&knowledge, graph->body);

    for (size_t i = 0; i < graph->input_count; i++)
        graph->inputs[i].sets_shape = graph->inputs[i].value->sets_shape;
    for (size_t i = 0; i < graph->constant_count; i++)
        graph->constants[i].sets_shape = graph->constants[i].value->sets_shape;
    return knowledge;
}
