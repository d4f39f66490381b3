#include "daemon/server/jobs/foresight.h"

#include <stdlib.h>

#define PERIOD 16 /* rows */
#define LEAST_LEAP 128

struct growth {
    int64_t past, present, leap;
};

/* It has no leap unless it is time to look. */
static struct growth growth_of(const struct submission *submission) {
    const struct client_state *state = submission->carrying.state;
    const struct operands *operands = &submission->operands;
    for (const struct state_member *each = state->members; each < state->members + state->count;
         each++) {
        int64_t capacity = each->capacities[each->row_axis];
        int64_t past = operands->list[each->input].view.shape.dims[each->row_axis];
        int64_t present =
            operands->list[operands->input_count + each->output].view.shape.dims[each->row_axis];
        if (capacity < 0 || past <= 1 || present <= past)
            continue;
        bool is_due = present - past <= PERIOD && present / PERIOD > past / PERIOD;
        return (struct growth){past, present,
                               is_due ? MIN(MAX(past / 2, LEAST_LEAP), capacity - present) : 0};
    }
    return (struct growth){0};
}

/* Other inputs, such as a mask, grow too if they are as long as the present. */
static void input_grow(struct binding *input, const struct graph_port *port, struct growth growth) {
    for (int axis = 0; axis < input->shape.rank; axis++) {
        int64_t *size = &input->shape.dims[axis];
        bool grows = input->is_carried
                         ? input->grows && axis == input->row_axis && *size == growth.past
                         : port->symbols[axis] && *size == growth.present;
        *size += grows ? growth.leap : 0;
    }
}

void foresight_look(const struct submission *submission) {
    if (submission->kind != SUBMISSION_RUN || submission->carrying.use != STATE_RUN ||
        submission->workload->has_shape_inputs)
        return;
    struct growth growth = growth_of(submission);
    const struct graph *graph = submission->workload->model->graph;
    struct plan_request now = operands_plan_request(&submission->operands);
    struct plan_request *later = growth.leap > 0 ? plan_request_copy(graph, &now, NULL) : NULL;
    if (!later)
        return;
    for (size_t i = 0; i < graph->input_count; i++)
        input_grow((struct binding *)&later->inputs[i], &graph->inputs[i], growth);
    for (size_t i = 0; i < graph->output_count; i++)
        ((struct binding *)&later->outputs[i])->is_unbound = true;
    struct fitting found = {0};
    if (!plans_find(submission->workload, later, &found) || found.fit != FIT_SUITS)
        improvements_plan(submission->workload, submission->queue->client->user, later);
    fitting_clear(&found);
    buffer_free(&found.room);
    free(later);
}
