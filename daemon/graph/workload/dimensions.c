#include "daemon/graph/workload/dimensions.h"

#include "daemon/graph/sizes/layout.h"
#include "daemon/graph/support/dictionary.h"
#include "proto/dtype.h"
#include "proto/error.h"

#include <inttypes.h>
#include <string.h>

static const char *declared_shape(struct arena *arena, const struct graph_port *port) {
    struct text text = {0};
    for (int i = 0; i < port->shape.rank; i++) {
        const char *comma = i > 0 ? ", " : "";
        if (port->symbols[i])
            text_print(arena, &text, "%s%.60s", comma, port->symbols[i]);
        else
            text_print(arena, &text, "%s%" PRId64, comma, port->shape.dims[i]);
    }
    return text_string(&text);
}

static void check_declaration(struct arena *arena, const struct graph_port *port,
                              const struct binding *binding) {
    if (binding->dtype != port->dtype)
        arena_refuse(arena, "input '%.200s' is %s, but %s was expected", port->name,
                     dtype_name(binding->dtype), dtype_name(port->dtype));
    if (port->takes_any_shape)
        return;
    bool matches = binding->shape.rank == port->shape.rank;
    for (int i = 0; matches && i < port->shape.rank; i++)
        matches = port->symbols[i] ? binding->shape.dims[i] >= 0
                                   : binding->shape.dims[i] == port->shape.dims[i];
    if (!matches)
        arena_refuse(arena, "input '%.200s' has shape %s, but [%s] was expected", port->name,
                     shape_text(arena, shape_from_public(&binding->shape)),
                     declared_shape(arena, port));
}

void dimensions_check(struct arena *arena, const struct graph *graph,
                      const struct binding *inputs) {
    struct setting {
        int64_t size;
        const char *input;
    };
    struct map settings = {0};
    for (size_t i = 0; i < graph->input_count; i++) {
        const struct graph_port *port = &graph->inputs[i];
        check_declaration(arena, port, &inputs[i]);
        for (int axis = 0; axis < port->shape.rank; axis++) {
            const char *symbol = port->symbols[axis];
            if (!symbol || port->may_disagree)
                continue;
            struct setting setting = {.size = inputs[i].shape.dims[axis], .input = port->name};
            void **slot = map_slot(arena, &settings, symbol, strlen(symbol));
            const struct setting *first =
                *slot ? *slot : (*slot = arena_copy(arena, &setting, sizeof setting));
            if (first->size != setting.size)
                arena_refuse(arena,
                             "input '%.200s' has %.60s = %" PRId64
                             ", but input '%.200s' set it to %" PRId64,
                             port->name, symbol, setting.size, first->input, first->size);
        }
    }
}

struct input_check {
    struct arena *arena;
    const struct graph *graph;
    const struct binding *inputs;
};

static void check_inputs(void *context) {
    const struct input_check *check = context;
    dimensions_check(check->arena, check->graph, check->inputs);
}

bool graph_check_inputs(const struct graph *graph, const struct binding *inputs,
                        struct gpufuse_error *error) {
    struct input_check check = {.arena = arena_new(error), .graph = graph, .inputs = inputs};
    if (!check.arena)
        return false;
    bool sound = arena_run(check.arena, check_inputs, &check, error);
    arena_free(check.arena);
    return sound;
}

static bool has_symbol(const struct graph *graph, const char *symbol) {
    for (size_t i = 0; i < graph->input_count; i++)
        for (int axis = 0; axis < graph->inputs[i].shape.rank; axis++)
            if (graph->inputs[i].symbols[axis] &&
                strcmp(graph->inputs[i].symbols[axis], symbol) == 0)
                return true;
    return false;
}

static bool fill_shape(const struct graph_port *port, const struct graph_dimension *dimensions,
                       size_t count, struct gpufuse_shape *shape, struct gpufuse_error *error) {
    *shape = port->shape;
    for (int axis = 0; axis < shape->rank; axis++) {
        for (size_t i = 0; port->symbols[axis] && i < count; i++)
            if (strcmp(dimensions[i].symbol, port->symbols[axis]) == 0)
                shape->dims[axis] = dimensions[i].size;
        if (shape->dims[axis] < 0)
            return error_set(error, GPUFUSE_ERROR_INVALID,
                             "the dimension '%.200s' of input '%.200s' needs a size of 0 or more",
                             port->symbols[axis], port->name);
    }
    return true;
}

bool graph_input_shapes(const struct graph *graph, const struct graph_dimension *dimensions,
                        size_t dimension_count, struct gpufuse_shape *shapes,
                        struct gpufuse_error *error) {
    for (size_t i = 0; i < dimension_count; i++)
        if (!has_symbol(graph, dimensions[i].symbol))
            return error_set(error, GPUFUSE_ERROR_INVALID,
                             "no input has a dimension named '%.200s'", dimensions[i].symbol);
    for (size_t i = 0; i < graph->input_count; i++)
        if (!fill_shape(&graph->inputs[i], dimensions, dimension_count, &shapes[i], error))
            return false;
    return true;
}
