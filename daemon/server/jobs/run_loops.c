/* The turns of a Loop or a Scan. A scanned input is seen through a view that moves, and the body
 * writes a stacked output straight into its place.
 *
 * While the loop runs, the slot of such an output holds its *stack*: the view is that of one row,
 * and the extent covers the rows so far. */
#include "daemon/server/jobs/run.h"

#include "daemon/server/objects/geometry.h"

#include <inttypes.h>

#define ROW_ALIGNMENT 16 /* so that every turn has the same plan */
#define FIRST_ROWS 16
#define MOST_BYTES_EACH_TURN 256

static const struct operation *loop_at_hand(const struct run *run) {
    return run->frame->owner->operation;
}

static bool axis_find(struct run *run, const struct operation *loop, const char *list, size_t place,
                      int rank, int *axis) {
    int64_t given = operation_attribute_entry(loop, list, place);
    *axis = (int)((given % MAX(rank, 1) + rank) % MAX(rank, 1));
    return (given >= -rank && given < rank) ||
           run_refuse(run, loop, GPUFUSE_ERROR_INVALID,
                      "axis %" PRId64 " is out of range for rank %d", given, rank);
}

static struct view view_with_strides(struct view view) {
    int64_t stride = view_element_count(&view) > 0;
    for (int axis = view.shape.rank; !view.strided && axis-- > 0; stride *= view.shape.dims[axis])
        view.strides[axis] = stride;
    view.strided = true;
    return view;
}

static bool slot_look(struct run *run, struct operand *slot, struct view view) {
    if (view_element_count(&view) == 0)
        view = (struct view){.dtype = view.dtype, .shape = view.shape};
    view_simplify(&view);
    slot->view = view;
    return view_check(&view, slot->tensor->bytes, &slot->extent, run->error);
}

/* Stacks */

static struct operand *stack_at(struct run *run, size_t place) {
    return run_slot(run, loop_at_hand(run)->outputs[place]);
}

static uint64_t row_bytes(const struct operand *stack) {
    return view_element_count(&stack->view) * dtype_size(stack->view.dtype);
}

static int64_t row_stride(const struct operand *stack) {
    return divide_up((int64_t)row_bytes(stack), ROW_ALIGNMENT) * ROW_ALIGNMENT;
}

void stack_begin(struct run *run, size_t place, const struct operand *output) {
    operand_copy(stack_at(run, place), output);
}

bool stack_grow(struct run *run, size_t place) {
    const struct run_frame *frame = run->frame;
    struct operand *stack = stack_at(run, place);
    if (frame->turn == 0 ||
        frame->turn * row_stride(stack) + row_bytes(stack) <= stack->tensor->bytes)
        return true;
    int64_t rows = frame->owner->is_counted ? frame->turns
                                            : MIN(frame->turns, MAX(2 * frame->turn, FIRST_ROWS));
    struct view room = {.dtype = GPUFUSE_U8, .shape = {2, {rows, row_stride(stack)}}};
    run_relocate(run, stack, run_make(run, &room, false));
    return false;
}

void stack_bind(struct run *run, size_t place, struct operand *output) {
    struct operand *stack = stack_at(run, place);
    if (run->frame->turn == 0)
        return;
    operand_copy(output, stack);
    output->view.offset = output->extent.begin = run->frame->turn * row_stride(stack);
    stack->extent.end = output->extent.end = output->extent.begin + row_bytes(stack);
}

static bool stack_finish(struct run *run, size_t place) {
    const struct operation *loop = loop_at_hand(run);
    struct operand *stack = stack_at(run, place);
    int64_t rows = run->frame->turn;
    if (rows == 0) {
        struct view none = {.dtype = loop->outputs[place]->dtype, .shape.rank = 1};
        return run_keep(stack, run_make(run, &none, false));
    }
    struct view view = view_with_strides(stack->view);
    int axis;
    if (++view.shape.rank > GPUFUSE_MAX_RANK)
        return run_refuse(run, loop, GPUFUSE_ERROR_LIMIT, "the result has rank %d; the most is %d",
                          view.shape.rank, GPUFUSE_MAX_RANK);
    place -= loop->carried_count;
    if (!axis_find(run, loop, "scan_output_axes", place, view.shape.rank, &axis))
        return false;
    for (int i = view.shape.rank - 1; i > axis; i--) {
        view.shape.dims[i] = view.shape.dims[i - 1];
        view.strides[i] = view.strides[i - 1];
    }
    view.shape.dims[axis] = rows;
    view.strides[axis] = row_stride(stack) / (int64_t)dtype_size(view.dtype);
    if (operation_attribute_entry(loop, "scan_output_directions", place)) {
        view.offset = (rows - 1) * row_stride(stack);
        view.strides[axis] = -view.strides[axis];
    }
    return slot_look(run, stack, view);
}

/* Turns */

static bool scan_row(struct run *run, size_t place) {
    const struct operation *scan = loop_at_hand(run);
    const struct run_frame *frame = run->frame;
    struct operand *row = run_slot(run, frame->block->parameters[scan->carried_count + place]);
    operand_copy(row, run_slot(run, scan->inputs[scan->carried_count + place]));
    struct view view = view_with_strides(row->view);
    int axis;
    axis_find(run, scan, "scan_input_axes", place, view.shape.rank, &axis);
    bool backwards = operation_attribute_entry(scan, "scan_input_directions", place);
    int64_t at = backwards ? frame->turns - 1 - frame->turn : frame->turn;
    view.offset += (uint64_t)at * (uint64_t)view.strides[axis] * dtype_size(view.dtype);
    for (view.shape.rank--; axis < view.shape.rank; axis++) {
        view.shape.dims[axis] = view.shape.dims[axis + 1];
        view.strides[axis] = view.strides[axis + 1];
    }
    return slot_look(run, row, view);
}

static bool parameter_set(struct run *run, const struct graph_value *parameter, int64_t number) {
    if (!parameter->slot)
        return true;
    struct client_tensor *tensor = run_make(run, &(struct view){.dtype = parameter->dtype}, true);
    if (tensor)
        element_store(parameter->dtype, tensor->host, 0, (union element){.integer = number});
    return run_keep(run_slot(run, parameter), tensor);
}

static bool turns_are_allowed(struct run *run, const struct operation *loop, uint64_t more) {
    uint64_t limit = run->submission->queue->client->clients->settings->loop_turns;
    return (run->turns <= limit && more <= limit - run->turns) ||
           run_refuse(run, loop, GPUFUSE_ERROR_LIMIT,
                      "the job's loops take more than %" PRIu64
                      " turns, which is [daemon] loop_turns",
                      limit);
}

static void loop_leave(struct run *run) {
    const struct operation *loop = loop_at_hand(run);
    struct graph_value *const *carried = run->frame->block->parameters + loop_first_parameter(loop);
    run_move(run, loop->outputs, carried, loop->carried_count);
    for (size_t i = 0; i < loop->carried_count; i++)
        operand_clear(run_slot(run, carried[i]));
    for (size_t i = loop->carried_count; i < loop->output_count; i++)
        if (loop->outputs[i]->slot && !stack_finish(run, i))
            return;
    run->frame--;
    run_end_act(run);
}

static void loop_go_on(struct run *run, bool holds) {
    struct run_frame *frame = run->frame;
    const struct operation *loop = loop_at_hand(run);
    if (!holds || frame->turn >= frame->turns) {
        loop_leave(run);
        return;
    }
    if (!turns_are_allowed(run, loop, frame->owner->is_counted ? frame->turns - frame->turn : 1))
        return;
    run->turns++;
    frame->act = frame->script->acts;
    struct graph_value *const *parameters = frame->block->parameters;
    if (loop->rule->control == CONTROL_LOOP) {
        if (parameter_set(run, parameters[0], frame->turn))
            parameter_set(run, parameters[1], true);
        return;
    }
    for (size_t i = loop->carried_count; i < loop->input_count; i++)
        if (parameters[i]->slot && !scan_row(run, i - loop->carried_count))
            return;
}

static bool scan_measure(struct run *run, const struct operation *scan, int64_t *turns) {
    for (size_t place = 0; place < scan->input_count - scan->carried_count; place++) {
        const struct gpufuse_shape *shape =
            &run_slot(run, scan->inputs[scan->carried_count + place])->view.shape;
        int axis;
        if (!axis_find(run, scan, "scan_input_axes", place, shape->rank, &axis))
            return false;
        if (place > 0 && shape->dims[axis] != *turns)
            return run_refuse(run, scan, GPUFUSE_ERROR_INVALID,
                              "the scanned inputs must be of one length");
        *turns = shape->dims[axis];
    }
    return true;
}

static bool read_if_given(struct run *run, const struct operation *loop, size_t input,
                          const char *what, int64_t *number) {
    return input >= loop->input_count || !loop->inputs[input] ||
           run_read(run, loop, loop->inputs[input], what, number);
}

/* A client's shared tensor would go up to the device in every turn, so it goes once beforehand. */
static bool operands_bring_near(struct run *run, const struct operation *loop) {
    size_t first = loop_first_parameter(loop) + loop->carried_count;
    for (size_t i = first; i < operation_read_count(loop); i++) {
        const struct graph_value *value = operation_read(loop, i);
        struct operand *slot = value && !value->sets_shape ? run_slot(run, value) : NULL;
        if (!slot || !slot->tensor || !slot->tensor->mapping || slot->tensor->memory ||
            slot->extent.end - slot->extent.begin <= MOST_BYTES_EACH_TURN)
            continue;
        int64_t bytes = (int64_t)(slot->extent.end - slot->extent.begin);
        struct view room = {.dtype = GPUFUSE_U8, .shape = {.rank = 1, .dims = {bytes}}};
        run_relocate(run, slot, run_make(run, &room, false));
        return false;
    }
    return true;
}

void loop_enter(struct run *run, const struct operation *loop) {
    int64_t turns = INT64_MAX, holds = true;
    if (loop->rule->control == CONTROL_SCAN
            ? !scan_measure(run, loop, &turns)
            : !read_if_given(run, loop, 0, "the count", &turns) ||
                  !read_if_given(run, loop, 1, "the condition", &holds))
        return;
    if (holds && turns > 1 && !operands_bring_near(run, loop))
        return;
    run_enter(run, 0);
    run->frame->turns = turns;
    size_t first = loop_first_parameter(loop);
    if (loop->carried_count > 0)
        run_move(run, run->frame->block->parameters + first, loop->inputs + first,
                 loop->carried_count);
    loop_go_on(run, holds);
}

void loop_end_turn(struct run *run) {
    struct run_frame *frame = run->frame;
    const struct operation *loop = loop_at_hand(run);
    struct graph_value *const *results = frame->block->results;
    int64_t holds = true;
    if (!frame->owner->is_counted &&
        !run_read(run, loop, results[0], "the body's condition", &holds))
        return;
    run_move(run, frame->block->parameters + loop_first_parameter(loop),
             results + loop_first_result(loop), loop->carried_count);
    frame->turn++;
    loop_go_on(run, holds);
}
