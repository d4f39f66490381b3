/* The class of jobs that a plan is for, before lowering narrows it any further.
 *
 * Dimensions of 0 and 1 change what a graph means, so they are constants. Of any other, the plan
 * knows whether it is a multiple of 4 or of 8, since vectors gain much by that. Choices of speed
 * are made for the next power of two, so a class is one doubling wide, and serves a few more. */
#include "daemon/fusion/planner.h"
#include "daemon/graph/workload/dimensions.h"

#include <stdlib.h>
#include <string.h>

/* A binding's variables are its dimensions, its strides, and then its elements. */
#define FIRST_ELEMENT (2 * GPUFUSE_MAX_RANK)
#define MOST_ELEMENTS (2 * GPUFUSE_MAX_RANK) /* the pads of Pad */
#define VARIABLES_EACH (FIRST_ELEMENT + MOST_ELEMENTS)
#define WIDEST_GRAIN 8
#define NARROWEST_GRAIN 4
#define FARTHEST 16 /* times the estimate: past that, a work-group might have too much to do */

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

/* Jobs that share launches are of all sizes. But each must keep its own bits if it is reproducible.
 */
static struct size classify(const struct planner *planner, struct size variable) {
    if (variable.at_hand <= 1 || variable.at_hand > MAX_ELEMENTS)
        return SIZE(size_pin(variable));
    int64_t estimate = size_estimate(variable);
    IS_LESS(1, variable);
    IS_LESS(FARTHEST * estimate, variable);
    AT_MOST_AT_HAND(variable, estimate);
    AT_MOST_AT_HAND(variable, estimate / 2);
    if (planner->request->scope == SCOPE_BATCH && !planner->plan->graph->reproducible)
        return variable;
    for (int grain = WIDEST_GRAIN; grain >= NARROWEST_GRAIN; grain /= 2) {
        struct size grains = OVER(variable, grain);
        if (CAN_ASSUME_AT_MOST(variable, TIMES(grains, grain)) && IS_LESS(0, grains))
            return TIMES(grains, grain);
    }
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
        struct size variable = variable_at(planner, input, FIRST_ELEMENT + i, value);
        bool counts_back = value < 0 && value >= -MAX_ELEMENTS;
        elements.dims[i] = counts_back ? MINUS(0, classify(planner, MINUS(0, variable)))
                                       : classify(planner, variable);
    }
    return elements;
}

struct shape *class_enter(struct planner *planner) {
    const struct graph *graph = planner->plan->graph;
    const struct binding *inputs = planner->request->inputs;
    struct shape *shapes = NEW_ARRAY(planner->arena, struct shape, 2 * graph->input_count);
    struct map symbols = {0};
    dimensions_check(planner->arena, graph, inputs);
    for (size_t i = 0; i < graph->input_count; i++) {
        shapes[i] = shape_from_public(&inputs[i].shape);
        if (planner->plan->algebra)
            shapes[graph->input_count + i] = classify_elements(planner, i);
        for (int axis = 0; planner->plan->algebra && axis < shapes[i].rank; axis++) {
            const char *symbol = graph->inputs[i].symbols[axis];
            struct size variable = variable_at(planner, i, axis, inputs[i].shape.dims[axis]);
            if (graph->inputs[i].takes_any_shape) {
                shapes[i].dims[axis] = classify(planner, variable);
                continue;
            }
            void **first =
                symbol ? map_slot(planner->arena, &symbols, symbol, strlen(symbol)) : NULL;
            if (first && !*first) {
                shapes[i].dims[axis] = classify(planner, variable);
                *first = &shapes[i].dims[axis];
                continue;
            }
            if (first)
                shapes[i].dims[axis] = *(const struct size *)*first;
            IS_EQUAL(variable, shapes[i].dims[axis]);
        }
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
