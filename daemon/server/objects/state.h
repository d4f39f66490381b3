/* A state carries some outputs of a workload's job to inputs of its next.
 *
 * It holds a view of a resident tensor for each such pair of ports. No job writes what those show:
 * it appends rows in the room past them, or else its output is a new tensor. So a failure changes
 * nothing, a copy shares the tensors but not the room, and cutting back only narrows the views. */
#pragma once

#include "daemon/server/objects/failure.h"
#include "daemon/server/objects/tensor.h"
#include "daemon/server/objects/workload.h"

#define MAX_STATE_PORTS 1024 /* of a workload's inputs, and of its outputs */

struct state_member {
    size_t input, output;
    /* Of each axis that grows from 0, and INT64_MAX if nothing limits it. -1 for the others. */
    int64_t capacities[GPUFUSE_MAX_RANK];
    struct client_tensor *tensor; /* a reference; NULL while it is zeros */
    struct view view;
    int row_axis;  /* the one that grows, if just one does: see struct binding */
    uint64_t room; /* bytes from the view's first, that no other state will write or grow into */
    bool is_lent;  /* a copy may show what the view does */
};

struct client_state {
    size_t references;
    struct workload *workload; /* a reference */
    struct failure *failure;   /* the last reported of a job that was to change it, or NULL */
    size_t count;
    struct state_member members[];
};

/* `pairs` maps inputs' names to outputs', and if it is empty the usual names are paired.
 * `capacities` maps dimensions to sizes. */
struct client_state *state_create(struct workload *workload, msgpack_object_map pairs,
                                  msgpack_object_map capacities, struct gpufuse_error *error);
/* One with the same pairs and capacities, and zeros. */
struct client_state *state_create_like(const struct client_state *other,
                                       struct gpufuse_error *error);
/* Accepts NULL. */
void state_release(struct client_state *state);

static inline const struct graph_port *state_port(const struct client_state *state,
                                                  const struct state_member *member) {
    return &state->workload->model->graph->inputs[member->input];
}

struct state_member *state_find_member(struct client_state *state, const msgpack_object *input,
                                       struct gpufuse_error *error);
/* The growing dimension of that name; or, for NULL, the only one. It is the graph's text. */
const char *state_find_dimension(const struct client_state *state, const msgpack_object *name,
                                 struct gpufuse_error *error);

/* Tells the bindings of a job's ports which are the state's, and how those lie in memory. */
void state_describe(const struct client_state *state, struct binding *inputs,
                    struct binding *outputs);
/* Whether the view suits the member's input, and its capacities. */
bool state_admits(const struct client_state *state, const struct state_member *member,
                  const struct view *view, struct gpufuse_error *error);
void state_member_hold(struct state_member *member, struct client_tensor *tensor,
                       const struct view *view);
bool state_cut(struct client_state *state, const char *dimension, uint64_t length,
               struct gpufuse_error *error);
/* `state` must have been created like `source`. */
void state_assign(struct client_state *state, struct client_state *source);

void state_note_failure(struct client_state *state, struct failure *failure);
/* A failure that was not yet known at `moment`, or NULL. */
const struct failure *state_find_failure(const struct client_state *state, uint64_t moment);
