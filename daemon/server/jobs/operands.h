/* A job's operands: the views that it binds, inputs first.
 *
 * Operands whose extents touch form a cluster. Only within a cluster can views overlap. A cluster
 * of shared memory that the device cannot reach is staged as one piece, in a slot of the
 * connection's workspace, so its members overlap there just as they do on the host. */
#pragma once

#include "daemon/server/connections/client.h"
#include "daemon/server/objects/tensor.h"

/* The slots of a workspace. Those for staging come after these. */
enum { SLOT_ARENA, SLOT_SCRATCH, SLOT_FAULT, SLOT_STAGING };

/* Where the daemon is to make an output that was left unbound. */
enum origin_of_tensor { TENSOR_BOUND, TENSOR_MADE_RESIDENT, TENSOR_MADE_ON_HOST };

struct operand {
    struct client_tensor *tensor; /* a reference; NULL for the value of a fill, or a bad binding */
    struct view view;
    struct extent extent;
    uint64_t offers; /* the tensor's, when it was bound */
    enum origin_of_tensor origin;
    bool is_carried; /* it is a state's, which orders its jobs and answers for their failures */

    size_t slot;           /* 0: it needs no staging */
    uint64_t position;     /* of the first element, in the tensor's memory or the slot */
    struct parcel *parcel; /* if it has a slot, once the job is written */
};

struct slot_use {
    uint64_t bytes;
    struct memory *memory;
};

/* All zeros is empty. Its memory is kept from one use to the next. */
struct operands {
    size_t input_count, count, slot_count;
    struct operand *list;
    struct binding *bindings; /* what the planner may know of each */
    struct slot_use *slots;
    struct operand **order;
    struct buffer block, overlaps;
};

bool operands_reserve(struct operands *operands, size_t input_count, size_t output_count,
                      struct gpufuse_error *error);

/* Lets go of the tensors and the slots' memory. */
void operands_clear(struct operands *operands);
void operands_free(struct operands *operands);

/* Its view of its tensor, if it has one. */
void operand_copy(struct operand *operand, const struct operand *source);
void operand_clear(struct operand *operand);
void operand_set(struct operand *operand, struct client_tensor *tensor);
bool operand_bind(struct operand *operand, struct client *client, const msgpack_object *binding,
                  struct gpufuse_error *error);

/* Finds the overlaps, refuses those between outputs, and fills in the slots and the bindings.
 * `graph` names the operands in errors, and may be NULL. */
bool operands_arrange(struct operands *operands, const struct graph *graph,
                      struct gpufuse_error *error);
struct plan_request operands_plan_request(const struct operands *operands);

/* Whether one of the jobs might write what the other reads or writes. */
bool operands_conflict(const struct operands *first, const struct operands *second);

/* The failure that spoils an input for a job sent at `moment`, or NULL. A shared tensor is the
 * client's again once the error can be known, and a resident one stays spoilt. */
const struct failure *operand_find_failure(const struct operand *input, uint64_t moment);
/* Spoils the outputs, or if `failure` is NULL makes them valid. */
void operands_record_outcome(const struct operands *operands, struct failure *failure);
bool operands_have_shared_output(const struct operands *operands);

/* Reads the elements of the inputs that set a shape. It blocks if one of them is resident. */
bool operands_have_resident_shapes(const struct operands *operands, const struct graph *graph);
bool operands_read_shapes(struct operands *operands, const struct graph *graph,
                          struct stream *chores, struct gpufuse_error *error);
