#include "daemon/server/objects/state.h"

#include "daemon/base/allocate.h"
#include "daemon/server/objects/geometry.h"
#include "proto/dtype.h"
#include "proto/error.h"
#include "proto/message.h"

#include <inttypes.h>
#include <string.h>

#define LONGEST_QUOTE 200
/* The arguments of "%.*s". */
#define QUOTE(text) (int)MIN((text)->via.str.size, LONGEST_QUOTE), (text)->via.str.ptr

/* How exporters begin the names of an input and of its output, which then go on alike. */
static const struct {
    const char *input, *output;
} usual_names[] = {
    {"past_key_values", "present"},
    {"past", "present"},
    {"in_cache", "out_cache"},
    {"state_in", "state_out"},
    {"state", "stateN"},
    {"h0", "hn"},
    {"c0", "cn"},
    {"initial_h", "Y_h"},
    {"initial_c", "Y_c"},
    {"", "new_"},
    {"", "next_"},
};

static struct client_state *state_allocate(struct workload *workload, size_t most,
                                           struct gpufuse_error *error) {
    struct client_state *state = allocate(1, sizeof *state + most * sizeof *state->members, error);
    if (!state)
        return NULL;
    state->references = 1;
    state->workload = workload;
    workload->references++;
    return state;
}

void state_release(struct client_state *state) {
    if (!state || --state->references > 0)
        return;
    for (size_t i = 0; i < state->count; i++)
        client_tensor_release(state->members[i].tensor);
    failure_release(state->failure);
    workload_release(state->workload);
    free(state);
}

/* Pairs */

static bool state_pair(struct client_state *state, size_t input, size_t output,
                       struct gpufuse_error *error) {
    const struct graph *graph = state->workload->model->graph;
    const struct graph_port *to = &graph->inputs[input], *from = &graph->outputs[output];
    if (to->dtype != from->dtype)
        return error_set(error, GPUFUSE_ERROR_INVALID,
                         "the input \"%s\" is %s, but the output \"%s\" is %s", to->name,
                         dtype_name(to->dtype), from->name, dtype_name(from->dtype));
    for (size_t i = 0; i < state->count; i++)
        if (state->members[i].input == input || state->members[i].output == output)
            return error_set(error, GPUFUSE_ERROR_INVALID, "\"%s\" is in two of the state's pairs",
                             state->members[i].input == input ? to->name : from->name);
    state->members[state->count++] = (struct state_member){.input = input, .output = output};
    return true;
}

static bool port_locate(const struct graph_port *ports, size_t count, const char *side,
                        const msgpack_object *name, size_t *index, struct gpufuse_error *error) {
    if (name->type != MSGPACK_OBJECT_STR)
        return error_set(error, GPUFUSE_ERROR_INVALID, "an %s's name must be a string", side);
    for (*index = 0; *index < count; ++*index)
        if (message_text_is(name, ports[*index].name))
            return true;
    return error_set(error, GPUFUSE_ERROR_INVALID, "there is no %s \"%.*s\"", side, QUOTE(name));
}

static bool state_pair_as_given(struct client_state *state, msgpack_object_map pairs,
                                struct gpufuse_error *error) {
    const struct graph *graph = state->workload->model->graph;
    for (size_t i = 0, input = 0, output = 0; i < pairs.size; i++)
        if (!port_locate(graph->inputs, graph->input_count, "input", &pairs.ptr[i].key, &input,
                         error) ||
            !port_locate(graph->outputs, graph->output_count, "output", &pairs.ptr[i].val, &output,
                         error) ||
            !state_pair(state, input, output, error))
            return false;
    return true;
}

static const char *text_after(const char *text, const char *start) {
    size_t length = strlen(start);
    return strncmp(text, start, length) == 0 ? text + length : NULL;
}

/* The number of outputs, if there is none. */
static size_t usual_output(const struct graph *graph, const char *input) {
    for (size_t rule = 0; rule < sizeof usual_names / sizeof *usual_names; rule++) {
        const char *rest = text_after(input, usual_names[rule].input);
        for (size_t i = 0; rest && i < graph->output_count; i++) {
            const char *other = text_after(graph->outputs[i].name, usual_names[rule].output);
            if (other && strcmp(rest, other) == 0)
                return i;
        }
    }
    return graph->output_count;
}

static bool state_pair_as_usual(struct client_state *state, struct gpufuse_error *error) {
    const struct graph *graph = state->workload->model->graph;
    for (size_t input = 0; input < graph->input_count; input++) {
        size_t output = usual_output(graph, graph->inputs[input].name);
        if (output < graph->output_count && !state_pair(state, input, output, error))
            return false;
    }
    return state->count > 0 ||
           error_set(error, GPUFUSE_ERROR_INVALID,
                     "no input and output have the usual names of a state, such as \"past\" and "
                     "\"present\": name the pairs");
}

/* Dimensions */

static bool port_has_symbol(const struct graph_port *port, const char *symbol) {
    for (int axis = 0; axis < port->shape.rank; axis++)
        if (port->symbols[axis] && strcmp(port->symbols[axis], symbol) == 0)
            return true;
    return false;
}

/* A dimension grows unless the job's own inputs set it, as they do a batch's. */
static void state_find_growth(struct client_state *state) {
    const struct graph *graph = state->workload->model->graph;
    bool is_carried[MAX_STATE_PORTS] = {0};
    for (size_t i = 0; i < state->count; i++)
        is_carried[state->members[i].input] = true;
    for (size_t i = 0; i < state->count; i++) {
        const struct graph_port *port = state_port(state, &state->members[i]);
        for (int axis = 0; axis < GPUFUSE_MAX_RANK; axis++) {
            bool grows = axis < port->shape.rank && port->symbols[axis];
            for (size_t j = 0; grows && j < graph->input_count; j++)
                grows = is_carried[j] || !port_has_symbol(&graph->inputs[j], port->symbols[axis]);
            state->members[i].capacities[axis] = grows ? INT64_MAX : -1;
        }
    }
}

static bool state_limit(struct client_state *state, const msgpack_object_kv *capacity,
                        struct gpufuse_error *error) {
    if (capacity->key.type != MSGPACK_OBJECT_STR ||
        capacity->val.type != MSGPACK_OBJECT_POSITIVE_INTEGER || capacity->val.via.u64 > INT64_MAX)
        return error_set(error, GPUFUSE_ERROR_INVALID,
                         "a capacity is a dimension's name and a whole number, 0 or more");
    bool found = false;
    for (size_t i = 0; i < state->count; i++) {
        const struct graph_port *port = state_port(state, &state->members[i]);
        for (int axis = 0; axis < port->shape.rank; axis++) {
            if (port->symbols[axis] && message_text_is(&capacity->key, port->symbols[axis])) {
                state->members[i].capacities[axis] = (int64_t)capacity->val.via.u64;
                found = true;
            }
        }
    }
    return found ||
           error_set(error, GPUFUSE_ERROR_INVALID,
                     "no input of the state has a dimension named \"%.*s\"", QUOTE(&capacity->key));
}

/* The host reads an input that sets a shape, and stages hand dense tensors to each other. */
static int member_find_row_axis(const struct client_state *state,
                                const struct state_member *member) {
    int count = 0, last = 0;
    for (int axis = 0; axis < GPUFUSE_MAX_RANK; axis++) {
        count += member->capacities[axis] >= 0;
        last = member->capacities[axis] >= 0 ? axis : last;
    }
    bool is_free = !state->workload->model->graph->script && !state_port(state, member)->sets_shape;
    return count == 1 && is_free ? last : 0;
}

struct client_state *state_create(struct workload *workload, msgpack_object_map pairs,
                                  msgpack_object_map capacities, struct gpufuse_error *error) {
    const struct graph *graph = workload->model->graph;
    if (MAX(graph->input_count, graph->output_count) > MAX_STATE_PORTS ||
        capacities.size > MAX_STATE_PORTS) {
        error_set(error, GPUFUSE_ERROR_LIMIT,
                  "with a state, there may be %d inputs, outputs and capacities each at most",
                  MAX_STATE_PORTS);
        return NULL;
    }
    struct client_state *state = state_allocate(workload, graph->input_count, error);
    bool made = state && (pairs.size > 0 ? state_pair_as_given(state, pairs, error)
                                         : state_pair_as_usual(state, error));
    if (made)
        state_find_growth(state);
    for (size_t i = 0; made && i < capacities.size; i++)
        made = state_limit(state, &capacities.ptr[i], error);
    for (size_t i = 0; made && i < state->count; i++)
        state->members[i].row_axis = member_find_row_axis(state, &state->members[i]);
    if (made)
        return state;
    state_release(state);
    return NULL;
}

struct client_state *state_create_like(const struct client_state *other,
                                       struct gpufuse_error *error) {
    struct client_state *state = state_allocate(other->workload, other->count, error);
    for (; state && state->count < other->count; state->count++) {
        state->members[state->count] = other->members[state->count];
        state->members[state->count].tensor = NULL;
        state->members[state->count].room = 0;
    }
    return state;
}

struct state_member *state_find_member(struct client_state *state, const msgpack_object *input,
                                       struct gpufuse_error *error) {
    for (size_t i = 0; i < state->count; i++)
        if (message_text_is(input, state_port(state, &state->members[i])->name))
            return &state->members[i];
    error_set(error, GPUFUSE_ERROR_INVALID, "the state has no input \"%.*s\"", QUOTE(input));
    return NULL;
}

const char *state_find_dimension(const struct client_state *state, const msgpack_object *name,
                                 struct gpufuse_error *error) {
    const char *found = NULL;
    for (size_t i = 0; i < state->count; i++) {
        const struct graph_port *port = state_port(state, &state->members[i]);
        for (int axis = 0; axis < port->shape.rank; axis++) {
            const char *symbol = port->symbols[axis];
            if (state->members[i].capacities[axis] < 0 || (name && !message_text_is(name, symbol)))
                continue;
            if (found && strcmp(found, symbol) != 0) {
                error_set(error, GPUFUSE_ERROR_INVALID, "both \"%s\" and \"%s\" grow: name one",
                          found, symbol);
                return NULL;
            }
            found = symbol;
        }
    }
    if (!found)
        error_set(error, GPUFUSE_ERROR_INVALID, "the state has no dimension%s that grows",
                  name ? " of that name" : "");
    return found;
}

/* Contents */

void state_describe(const struct client_state *state, struct binding *inputs,
                    struct binding *outputs) {
    for (size_t i = 0; i < state->count; i++) {
        const struct state_member *member = &state->members[i];
        struct binding *input = &inputs[member->input], *output = &outputs[member->output];
        input->is_carried = output->is_carried = true;
        input->row_axis = output->row_axis = member->row_axis;
        input->grows = member->capacities[member->row_axis] >= 0;
        output->carries_on = member->input;
    }
}

bool state_admits(const struct client_state *state, const struct state_member *member,
                  const struct view *view, struct gpufuse_error *error) {
    const struct graph_port *port = state_port(state, member);
    if (view->dtype != port->dtype || view->shape.rank != port->shape.rank)
        return error_set(error, GPUFUSE_ERROR_INVALID,
                         "the state's \"%s\" is %s with %d axes, not %s with %d", port->name,
                         dtype_name(port->dtype), port->shape.rank, dtype_name(view->dtype),
                         view->shape.rank);
    for (int axis = 0; axis < port->shape.rank; axis++) {
        int64_t size = view->shape.dims[axis], capacity = member->capacities[axis];
        if (!port->symbols[axis] && size != port->shape.dims[axis])
            return error_set(error, GPUFUSE_ERROR_INVALID,
                             "axis %d of the state's \"%s\" has the size %" PRId64 ", not %" PRId64,
                             axis, port->name, port->shape.dims[axis], size);
        if (capacity >= 0 && size > capacity)
            return error_set(error, GPUFUSE_ERROR_LIMIT,
                             "the state's \"%s\" would be %" PRId64
                             ", past its capacity of %" PRId64,
                             port->symbols[axis], size, capacity);
    }
    return true;
}

void state_member_hold(struct state_member *member, struct client_tensor *tensor,
                       const struct view *view) {
    if (tensor)
        tensor->references++;
    client_tensor_release(member->tensor);
    member->tensor = tensor;
    member->view = *view;
}

static bool axis_is_named(const struct graph_port *port, int axis, const char *dimension) {
    return port->symbols[axis] && strcmp(port->symbols[axis], dimension) == 0;
}

static void member_cut(struct state_member *member, int axis, int64_t length) {
    struct view *view = &member->view;
    if (view->shape.dims[axis] == length)
        return;
    if (axis != member->row_axis && !view->strided && view_element_count(view) > 0) {
        int64_t stride = 1;
        for (int each = view->shape.rank; each-- > 0; stride *= view->shape.dims[each])
            view->strides[each] = stride;
        view->strided = true;
    }
    view->shape.dims[axis] = length;
    view_simplify(view);
    if (member->is_lent)
        member->room = 0;
}

bool state_cut(struct client_state *state, const char *dimension, uint64_t length,
               struct gpufuse_error *error) {
    struct state_member *end = state->members + state->count;
    for (const struct state_member *member = state->members; member < end; member++) {
        const struct graph_port *port = state_port(state, member);
        for (int axis = 0; axis < port->shape.rank; axis++) {
            uint64_t size = member->tensor ? (uint64_t)member->view.shape.dims[axis] : 0;
            if (axis_is_named(port, axis, dimension) && size < length)
                return error_set(error, GPUFUSE_ERROR_INVALID,
                                 "the state's \"%s\" is %" PRIu64
                                 ", and cannot be cut back to %" PRIu64,
                                 dimension, size, length);
        }
    }
    for (struct state_member *member = state->members; member < end; member++)
        for (int axis = 0; member->tensor && axis < member->view.shape.rank; axis++)
            if (axis_is_named(state_port(state, member), axis, dimension))
                member_cut(member, axis, (int64_t)length);
    return true;
}

void state_assign(struct client_state *state, struct client_state *source) {
    for (size_t i = 0; i < state->count; i++) {
        state_member_hold(&state->members[i], source->members[i].tensor, &source->members[i].view);
        source->members[i].is_lent = true;
    }
    if (source->failure)
        state_note_failure(state, source->failure);
}

void state_note_failure(struct client_state *state, struct failure *failure) {
    if (state->failure && state->failure->serial >= failure->serial)
        return;
    failure_release(state->failure);
    state->failure = failure_retain(failure);
}

const struct failure *state_find_failure(const struct client_state *state, uint64_t moment) {
    return state->failure && moment < state->failure->known_at ? state->failure : NULL;
}
