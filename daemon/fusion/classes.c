/* The class of jobs that a plan is for, before lowering narrows it any further.
 *
 * Dimensions of 0 and 1 change what a graph means, so they are constants. Of any other, the plan
 * knows whether it is a multiple of 4 or of 8, since vectors gain much by that. Choices of speed
 * are made for the next power of two, so a class is one doubling wide, and serves a few more.
 *
 * A state's length takes every value in turn, and a size that was read back takes any at all. So
 * their classes are wider, and know of no multiples. Nor does a stage know of more than the one
 * that made its input: that would be chance, which the next job would not repeat.
 */
#include "daemon/fusion/planner.h"
#include "daemon/graph/workload/dimensions.h"

#include <stdlib.h>
#include <string.h>

/* A binding's variables are its dimensions, its strides, and then its elements. */
#define FIRST_ELEMENT (2 * GPUFUSE_MAX_RANK)
#define MOST_ELEMENTS (2 * GPUFUSE_MAX_RANK) /* the pads of Pad */
#define VARIABLES_EACH (FIRST_ELEMENT + MOST_ELEMENTS)
#define FARTHEST 16 /* times the estimate: past that, a work-group might have too much to do */
#define LEAST_LENGTH_ESTIMATE 1024
#define LEAST_READ_ESTIMATE 16
#define WIDE_STEP 4 /* from one wide class to the next */

size_t plan_variable_count(const struct graph *graph) {
    return (graph->input_count + graph->output_count) * VARIABLES_EACH;
}

size_t binding_variable_elements(const struct binding *binding) {
    if (binding->dtype != GPUFUSE_I64 && binding->dtype != GPUFUSE_I32)
        return 0;
    size_t count = binding_element_bytes(binding) / dtype_size(binding->dtype);
    return count <= (size_t)MOST_ELEMENTS ? count : 0;
}

static void read_variables(const struct binding *binding, int64_t *variables) {
    size_t count = binding->elements ? binding_variable_elements(binding) : 0;
    for (size_t i = 0; i < count; i++)
        variables[FIRST_ELEMENT + i] = element_load(binding->dtype, binding->elements, i).integer;
    for (int axis = 0; axis < binding->shape.rank; axis++) {
        variables[axis] = binding->shape.dims[axis];
        variables[GPUFUSE_MAX_RANK + axis] = binding->strided ? llabs(binding->strides[axis]) : 0;
    }
}

void plan_read_variables(const struct graph *graph, const struct plan_request *request,
                         int64_t *variables) {
    for (size_t i = 0; i < graph->input_count; i++, variables += VARIABLES_EACH)
        read_variables(&request->inputs[i], variables);
    for (size_t i = 0; request->outputs && i < graph->output_count;
         i++, variables += VARIABLES_EACH)
        read_variables(&request->outputs[i], variables);
}

static struct size variable_at(const struct planner *planner, size_t binding, int place,
                               int64_t value) {
    int64_t estimate = value;
    if (value != 0 && value >= -MAX_ELEMENTS && value <= MAX_ELEMENTS)
        estimate = value < 0 ? -power_of_two_from(-value) : power_of_two_from(value);
    return algebra_variable(planner->plan->algebra, binding * VARIABLES_EACH + place, value,
                            estimate);
}

static struct size classify_by_magnitude(struct size variable) {
    if (variable.at_hand <= 1 || variable.at_hand > MAX_ELEMENTS)
        return SIZE(size_pin(variable));
    int64_t estimate = size_estimate(variable);
    IS_LESS(1, variable);
    IS_LESS(FARTHEST * estimate, variable);
    AT_MOST_AT_HAND(variable, estimate);
    AT_MOST_AT_HAND(variable, estimate / 2);
    return variable;
}

/* Jobs that share launches are of all sizes. But each must keep its own bits if it is reproducible.
 */
static struct size classify(const struct planner *planner, struct size variable) {
    variable = classify_by_magnitude(variable);
    if (!variable.formula ||
        (planner->request->scope == SCOPE_BATCH && !planner->plan->graph->reproducible))
        return variable;
    for (int grain = WIDEST_GRAIN; grain >= NARROWEST_GRAIN; grain /= 2) {
        struct size grains = OVER(variable, grain);
        if (CAN_ASSUME_AT_MOST(variable, TIMES(grains, grain)) && IS_LESS(0, grains))
            return TIMES(grains, grain);
    }
    return variable;
}

static struct size classify_widely(const struct planner *planner, size_t input, int place,
                                   int64_t value, int64_t least_estimate) {
    int64_t estimate = least_estimate;
    if (value <= 1 || value > MAX_ELEMENTS / FARTHEST)
        return classify(planner, variable_at(planner, input, place, value));
    while (estimate < value)
        estimate *= WIDE_STEP;
    struct size variable =
        algebra_variable(planner->plan->algebra, input * VARIABLES_EACH + place, value, estimate);
    IS_LESS(1, variable);
    IS_LESS(FARTHEST * estimate, variable);
    AT_MOST_AT_HAND(variable, estimate);
    if (estimate > least_estimate)
        AT_MOST_AT_HAND(variable, estimate / WIDE_STEP);
    return variable;
}

static int grain_of(int64_t size) {
    return size % WIDEST_GRAIN == 0      ? WIDEST_GRAIN
           : size % NARROWEST_GRAIN == 0 ? NARROWEST_GRAIN
                                         : 1;
}

size_t size_classes(int64_t least, int64_t greatest, struct size_class *classes) {
    static const int grains[] = {WIDEST_GRAIN, NARROWEST_GRAIN, 1};
    size_t count = 0;
    for (int64_t low = least, high; low <= greatest; low = high + 1) {
        high = MIN(low <= 1 ? low : power_of_two_from(low), greatest);
        for (size_t i = 0; i < sizeof grains / sizeof *grains; i++) {
            struct size_class class = {low, high};
            while (class.least <= high && grain_of(class.least) != grains[i])
                class.least++;
            while (class.greatest > class.least && grain_of(class.greatest) != grains[i])
                class.greatest--;
            if (class.least <= high)
                classes[count++] = class;
        }
    }
    return count;
}

/* An element may well become a dimension. A negative one is classed by its magnitude. */
static struct shape classify_elements(const struct planner *planner, size_t input) {
    const struct binding *binding = &planner->request->inputs[input];
    struct shape elements = {.rank = (int64_t)binding_variable_elements(binding)};
    for (int i = 0; i < elements.rank; i++) {
        int64_t value = element_load(binding->dtype, binding->elements, i).integer;
        if (planner->plan->graph->inputs[input].is_read_back && value > 0) {
            elements.dims[i] =
                classify_widely(planner, input, FIRST_ELEMENT + i, value, LEAST_READ_ESTIMATE);
            continue;
        }
        struct size variable = variable_at(planner, input, FIRST_ELEMENT + i, value);
        bool counts_back = value < 0 && value >= -MAX_ELEMENTS;
        elements.dims[i] = counts_back ? MINUS(0, classify(planner, MINUS(0, variable)))
                                       : classify(planner, variable);
    }
    return elements;
}

/* The dimensions that have been met, by their symbols and in order. */
struct dimensions {
    struct map symbols;
    struct size *lengths, *others;
    size_t length_count, other_count;
};

static void **dimension_slot(struct planner *planner, struct dimensions *met, const char *symbol) {
    return map_slot(planner->arena, &met->symbols, symbol, strlen(symbol));
}

static void meet_lengths(struct planner *planner, struct dimensions *met) {
    const struct graph *graph = planner->plan->graph;
    for (size_t i = 0; i < graph->input_count; i++) {
        const struct binding *input = &planner->request->inputs[i];
        void **first = input->grows
                           ? dimension_slot(planner, met, graph->inputs[i].symbols[input->row_axis])
                           : NULL;
        if (!first || *first)
            continue;
        struct size length = classify_widely(
            planner, i, input->row_axis, input->shape.dims[input->row_axis], LEAST_LENGTH_ESTIMATE);
        *first = arena_copy(planner->arena, &length, sizeof length);
        if (length.formula && !graph->reproducible)
            APPEND(planner->arena, met->lengths, met->length_count, length);
    }
}

/* One that is the sum of a state's length and another, as a mask's is, is taken to be always so. */
static void *find_sum(struct planner *planner, const struct dimensions *met, int64_t value) {
    for (size_t i = 0; i < met->length_count; i++) {
        for (size_t j = met->other_count; j-- > 0;) {
            if (value - met->lengths[i].at_hand != met->others[j].at_hand)
                continue;
            struct size sum = PLUS(met->lengths[i], met->others[j]);
            return arena_copy(planner->arena, &sum, sizeof sum);
        }
    }
    return NULL;
}

static struct size meet_axis(struct planner *planner, struct dimensions *met, size_t input,
                             int axis) {
    const struct graph_port *port = &planner->plan->graph->inputs[input];
    int64_t value = planner->request->inputs[input].shape.dims[axis];
    void **known = port->symbols[axis] ? dimension_slot(planner, met, port->symbols[axis]) : NULL;
    bool disagrees = known && *known && ((const struct size *)*known)->at_hand != value;
    bool is_loose = planner->request->inputs[input].loose_axes >> axis & 1;
    if (port->takes_any_shape && is_loose && !planner->plan->graph->reproducible)
        return classify_by_magnitude(variable_at(planner, input, axis, value));
    if (port->takes_any_shape || disagrees)
        return classify(planner, variable_at(planner, input, axis, value));
    if (known && !*known && !(*known = find_sum(planner, met, value))) {
        struct size size = classify(planner, variable_at(planner, input, axis, value));
        APPEND(planner->arena, met->others, met->other_count, size);
        *known = arena_copy(planner->arena, &size, sizeof size);
        return size;
    }
    struct size size = known ? *(const struct size *)*known : SIZE(value);
    IS_EQUAL(algebra_variable(planner->plan->algebra, input * VARIABLES_EACH + axis, value,
                              size_estimate(size)),
             size);
    return size;
}

struct shape *class_enter(struct planner *planner) {
    const struct graph *graph = planner->plan->graph;
    const struct binding *inputs = planner->request->inputs;
    struct shape *shapes = NEW_ARRAY(planner->arena, struct shape, 2 * graph->input_count);
    struct dimensions met = {0};
    dimensions_check(planner->arena, graph, inputs);
    for (size_t i = 0; i < graph->input_count; i++)
        shapes[i] = shape_from_public(&inputs[i].shape);
    if (!planner->plan->algebra)
        return shapes;
    meet_lengths(planner, &met);
    for (size_t i = 0; i < graph->input_count; i++) {
        shapes[graph->input_count + i] = classify_elements(planner, i);
        for (int axis = 0; axis < shapes[i].rank; axis++)
            shapes[i].dims[axis] = meet_axis(planner, &met, i, axis);
    }
    return shapes;
}

/* An axis that goes on where a faster one ends is taken to do so always. */
static struct size stride_of(const struct planner *planner, const struct layout *faster,
                             struct size variable) {
    for (int i = 0; i < faster->shape.rank; i++) {
        struct size end = TIMES(size_magnitude(faster->strides[i]), faster->shape.dims[i]);
        if (end.at_hand == variable.at_hand && IS_EQUAL(end, variable))
            return end;
    }
    return classify(planner, variable);
}

struct layout class_layout(const struct planner *planner, size_t number,
                           const struct binding *binding, struct shape shape) {
    struct layout layout = {.shape = shape}, at_hand = {.shape = shape};
    for (int i = 0; i < shape.rank; i++)
        at_hand.strides[i] = SIZE(SAME(shape.dims[i], 1) ? 0 : binding->strides[i]);
    if (!planner->plan->algebra)
        return at_hand;
    struct axes order = layout_order(&at_hand);
    for (int place = order.count; place-- > 0;) {
        int axis = order.axis[place];
        int64_t stride = binding->strides[axis];
        if (SAME(shape.dims[axis], 1))
            continue;
        struct size variable = variable_at(planner, number, GPUFUSE_MAX_RANK + axis, llabs(stride));
        layout.strides[axis] = TIMES(stride_of(planner, &layout, variable), stride < 0 ? -1 : 1);
    }
    return layout;
}
