/* libgpufuse-client: run operator graphs on the device that a gpufused daemon owns.
 *
 * Errors.    A call that fails returns NULL, false or -1 and fills in `error`, which may be NULL.
 *            A call that is handed the NULL of an earlier failure fails too and leaves `error` as
 *            it is, so a run of calls needs one check, at its end.
 * Ownership. Whoever receives a handle frees it; freeing NULL does nothing. Handles may be freed in
 *            any order, also while their jobs run.
 * Threads.   Any thread may make any call. The library starts no thread, never prints or exits, and
 *            raises no SIGPIPE. A connection does not survive fork: in the child, its calls fail.
 * Options.   Set `size` to the struct's size and zero what you do not need. NULL means defaults. */
#ifndef GPUFUSE_GPUFUSE_H
#define GPUFUSE_GPUFUSE_H

#include <gpufuse/types.h>
#include <stdbool.h>
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

struct gpufuse_connection;
struct gpufuse_workload;
struct gpufuse_tensor;
struct gpufuse_job;
struct gpufuse_state;

GPUFUSE_API const char *gpufuse_version(void);
GPUFUSE_API const char *gpufuse_code_name(enum gpufuse_code code);
/* NULL and 0 for a number that names no type. */
GPUFUSE_API const char *gpufuse_dtype_name(enum gpufuse_dtype dtype);
GPUFUSE_API size_t gpufuse_dtype_size(enum gpufuse_dtype dtype);

/* ---- Connections ---- */

/* Orders the clients of one user; it takes nothing from other users. */
enum gpufuse_priority { GPUFUSE_PRIORITY_NORMAL, GPUFUSE_PRIORITY_LOW, GPUFUSE_PRIORITY_HIGH };

struct gpufuse_connect_options {
    size_t size;
    const char *socket;   /* else $GPUFUSE_SOCKET, else the instance's socket */
    const char *instance; /* else $GPUFUSE_INSTANCE, else "default" */
    const char *label;    /* shown by `gpufusectl top`; else the program's name */
    enum gpufuse_priority priority;
    uint64_t timeout_ms; /* for the daemon's greeting; 0 means 20 s, and UINT64_MAX no limit */
    /* No signal ends a wait. But a thread that waits calls this every 0.1 s, one thread at a time,
     * and if it returns true the call fails with GPUFUSE_ERROR_TIMEOUT. The daemon goes on with the
     * request. If that was only half sent, or the call was gpufuse_reconnect, the socket is closed.
     */
    bool (*interrupted)(void *context);
    void *context;
};

GPUFUSE_API struct gpufuse_connection *
gpufuse_connect(const struct gpufuse_connect_options *options, struct gpufuse_error *error);
/* Connects anew, as after a restart of the daemon. Shared tensors and their views stay usable, with
 * their contents. Earlier workloads and resident tensors fail with GPUFUSE_ERROR_STALE. */
GPUFUSE_API bool gpufuse_reconnect(struct gpufuse_connection *connection,
                                   struct gpufuse_error *error);
/* Abandons unfinished jobs. The connection's handles must still be freed. */
GPUFUSE_API void gpufuse_disconnect(struct gpufuse_connection *connection);
/* Whether the daemon serves a request type of the protocol, such as "tensor_offer". */
GPUFUSE_API bool gpufuse_has_capability(struct gpufuse_connection *connection, const char *name);

/* ---- Workloads ---- */

/* The dense elements of a constant that the workload declares without data. */
struct gpufuse_constant {
    const char *name;
    enum gpufuse_dtype dtype;
    struct gpufuse_shape shape;
    const void *data;
};

/* `encoded` is a workload in msgpack: see builder.h and import.h. Everything is copied. */
GPUFUSE_API struct gpufuse_workload *gpufuse_workload_load(struct gpufuse_connection *connection,
                                                           const void *encoded, size_t size,
                                                           const struct gpufuse_constant *constants,
                                                           size_t constant_count,
                                                           struct gpufuse_error *error);
GPUFUSE_API struct gpufuse_workload *gpufuse_workload_open(struct gpufuse_connection *connection,
                                                           const char *name,
                                                           struct gpufuse_error *error);
/* Lets this user's processes open the workload, until it is unpublished or the daemon stops. */
GPUFUSE_API bool gpufuse_workload_publish(struct gpufuse_workload *workload, const char *name,
                                          struct gpufuse_error *error);
/* The sizes that jobs will give a symbolic dimension, both ends included. */
struct gpufuse_range {
    const char *dimension;
    int64_t least, greatest;
};
/* The same, once plans and kernels are ready for these sizes. Every dimension needs a range. */
GPUFUSE_API bool gpufuse_workload_publish_ranges(struct gpufuse_workload *workload,
                                                 const char *name,
                                                 const struct gpufuse_range *ranges, size_t count,
                                                 struct gpufuse_error *error);
GPUFUSE_API bool gpufuse_workload_unpublish(struct gpufuse_connection *connection, const char *name,
                                            struct gpufuse_error *error);
GPUFUSE_API void gpufuse_workload_free(struct gpufuse_workload *workload);

/* Belongs to its workload. Later releases may append members. */
struct gpufuse_port {
    const char *name;
    enum gpufuse_dtype dtype;
    /* Inputs only. An axis that `symbols` names is set by each job, and is -1 here. */
    struct gpufuse_shape shape;
    const char *symbols[GPUFUSE_MAX_RANK];
    bool sets_shape;   /* the input's elements decide a shape or an axis */
    bool sized_by_job; /* an output whose shape only running the job tells: leave it unbound */
};

GPUFUSE_API size_t gpufuse_workload_input_count(const struct gpufuse_workload *workload);
GPUFUSE_API size_t gpufuse_workload_output_count(const struct gpufuse_workload *workload);
/* NULL past the last. */
GPUFUSE_API const struct gpufuse_port *
gpufuse_workload_input(const struct gpufuse_workload *workload, size_t index);
GPUFUSE_API const struct gpufuse_port *
gpufuse_workload_output(const struct gpufuse_workload *workload, size_t index);

/* Given a tensor for each input, fills in a shape for each output. */
GPUFUSE_API bool gpufuse_workload_output_shapes(struct gpufuse_workload *workload,
                                                struct gpufuse_tensor *const *inputs,
                                                struct gpufuse_shape *shapes,
                                                struct gpufuse_error *error);

/* ---- Tensors ---- */

/* Zeros, in memory that both this process and the daemon map. */
GPUFUSE_API struct gpufuse_tensor *gpufuse_tensor_shared(struct gpufuse_connection *connection,
                                                         enum gpufuse_dtype dtype,
                                                         const struct gpufuse_shape *shape,
                                                         struct gpufuse_error *error);
/* A shared tensor at byte `offset` of a memfd that has F_SEAL_SHRINK. The caller keeps `memfd`. */
GPUFUSE_API struct gpufuse_tensor *gpufuse_tensor_from_memfd(struct gpufuse_connection *connection,
                                                             int memfd, uint64_t offset,
                                                             enum gpufuse_dtype dtype,
                                                             const struct gpufuse_shape *shape,
                                                             struct gpufuse_error *error);
/* Zeros, on the device. */
GPUFUSE_API struct gpufuse_tensor *gpufuse_tensor_resident(struct gpufuse_connection *connection,
                                                           enum gpufuse_dtype dtype,
                                                           const struct gpufuse_shape *shape,
                                                           struct gpufuse_error *error);
/* The same memory seen another way; it costs no request, and keeps that memory alive. `offset` is
 * in bytes from the first element of `tensor`. `strides` are in elements and may be negative, or
 * zero in an input; NULL means dense. */
GPUFUSE_API struct gpufuse_tensor *gpufuse_tensor_view(struct gpufuse_tensor *tensor,
                                                       enum gpufuse_dtype dtype, int64_t offset,
                                                       const struct gpufuse_shape *shape,
                                                       const int64_t *strides,
                                                       struct gpufuse_error *error);
GPUFUSE_API void gpufuse_tensor_free(struct gpufuse_tensor *tensor);

GPUFUSE_API enum gpufuse_dtype gpufuse_tensor_dtype(const struct gpufuse_tensor *tensor);
GPUFUSE_API const struct gpufuse_shape *gpufuse_tensor_shape(const struct gpufuse_tensor *tensor);
/* The first element of a shared tensor; NULL if it is resident. Keep off it while a job has it. */
GPUFUSE_API void *gpufuse_tensor_data(const struct gpufuse_tensor *tensor);

/* Plain bytes, to send to another process by any means. */
struct gpufuse_ticket {
    unsigned char bytes[16];
};

/* Gives a resident tensor up, for one process of the same user to accept while this connection
 * lasts. Jobs already submitted still run on it. The handle turns stale, and must be freed. */
GPUFUSE_API bool gpufuse_tensor_offer(struct gpufuse_tensor *tensor, struct gpufuse_ticket *ticket,
                                      struct gpufuse_error *error);
/* Jobs on the new handle take effect after those that were submitted before the offer. */
GPUFUSE_API struct gpufuse_tensor *gpufuse_tensor_accept(struct gpufuse_connection *connection,
                                                         const struct gpufuse_ticket *ticket,
                                                         struct gpufuse_error *error);

/* ---- Jobs ---- A connection's jobs take effect in order. Starting one waits for no reply, so
 * whatever the daemon has against it is reported by gpufuse_job_wait. */

struct gpufuse_job_options {
    size_t size;
    uint64_t deadline_ms; /* fail the job if it has not started this long after its submission */
    const uint64_t *seed; /* of its random operators; NULL: each job draws anew */
    /* Stands in for the ports that it carries, whose tensors or parts are then not read. */
    struct gpufuse_state *state;
};

/* One tensor for each of the workload's inputs and outputs, in its order. If `outputs` is NULL they
 * are all left unbound, for gpufuse_job_output. */
GPUFUSE_API struct gpufuse_job *gpufuse_submit(struct gpufuse_workload *workload,
                                               struct gpufuse_tensor *const *inputs,
                                               struct gpufuse_tensor *const *outputs,
                                               const struct gpufuse_job_options *options,
                                               struct gpufuse_error *error);

/* A dense view for one job, as gpufuse_tensor_view would make it. */
struct gpufuse_part {
    struct gpufuse_tensor *tensor;
    int64_t offset;
    enum gpufuse_dtype dtype;
    struct gpufuse_shape shape; /* a rank of GPUFUSE_WHOLE binds `tensor` as it is */
};

#define GPUFUSE_WHOLE (-1)
#define GPUFUSE_UNBOUND (-2) /* as the rank of an output's part, which then needs no `tensor` */

/* For shapes that change from job to job: a part for each input, and then for each output. */
GPUFUSE_API struct gpufuse_job *gpufuse_submit_parts(struct gpufuse_workload *workload,
                                                     const struct gpufuse_part *parts,
                                                     const struct gpufuse_job_options *options,
                                                     struct gpufuse_error *error);
/* Submits, and waits. */
GPUFUSE_API bool gpufuse_run(struct gpufuse_workload *workload,
                             struct gpufuse_tensor *const *inputs,
                             struct gpufuse_tensor *const *outputs, struct gpufuse_error *error);
/* Between tensors or views of one type and shape, shared or resident. */
GPUFUSE_API struct gpufuse_job *gpufuse_copy(struct gpufuse_tensor *destination,
                                             struct gpufuse_tensor *source,
                                             struct gpufuse_error *error);
/* `element` points to one element of the tensor's type. */
GPUFUSE_API struct gpufuse_job *gpufuse_fill(struct gpufuse_tensor *tensor, const void *element,
                                             struct gpufuse_error *error);

#define GPUFUSE_FOREVER (-1)

/* True once the job has succeeded. GPUFUSE_ERROR_TIMEOUT means that it has not ended yet. */
GPUFUSE_API bool gpufuse_job_wait(struct gpufuse_job *job, int timeout_ms,
                                  struct gpufuse_error *error);
/* The same, except that gpufuse_sync still reports the failure if the job is then freed. */
GPUFUSE_API bool gpufuse_job_peek(struct gpufuse_job *job, int timeout_ms,
                                  struct gpufuse_error *error);
/* Waits, and hands over an output that was left unbound: a resident tensor that the daemon made,
 * for the caller to free. Each can be taken once. Those that are not are freed with the job. */
GPUFUSE_API struct gpufuse_tensor *gpufuse_job_output(struct gpufuse_job *job, size_t index,
                                                      struct gpufuse_error *error);
/* For an event loop: readable when the job may have ended, and always once it has. Then call
 * gpufuse_job_wait with a timeout of 0. The descriptor belongs to the job. Linux lets epoll watch
 * 500 of these for one connection. */
GPUFUSE_API int gpufuse_job_descriptor(struct gpufuse_job *job, struct gpufuse_error *error);
/* For any number of jobs: returns the connection's one descriptor, which is readable when a watched
 * job may have ended. Then call gpufuse_job_next_ended until it returns NULL. */
GPUFUSE_API int gpufuse_job_watch(struct gpufuse_job *job, struct gpufuse_error *error);
/* A watched job of the same connection as `any` that has ended, and is now no longer watched. */
GPUFUSE_API struct gpufuse_job *gpufuse_job_next_ended(struct gpufuse_job *any);
/* A job that has not started ends with GPUFUSE_ERROR_CANCELLED; another may still succeed. */
GPUFUSE_API bool gpufuse_job_cancel(struct gpufuse_job *job, struct gpufuse_error *error);
/* An unfinished job runs on. If it fails, the next gpufuse_sync says so. */
GPUFUSE_API void gpufuse_job_free(struct gpufuse_job *job);
/* Waits for all of the connection's jobs. */
GPUFUSE_API bool gpufuse_sync(struct gpufuse_connection *connection, struct gpufuse_error *error);

/* ---- States ---- A state keeps some outputs of a workload's job on the device, as inputs of its
 * next. All that reads or changes it takes effect in the order of the connection's jobs. */

struct gpufuse_pair {
    const char *input, *output;
};

struct gpufuse_capacity {
    const char *dimension;
    int64_t size;
};

/* With no pairs, ports are paired by the exporters' usual names, such as "past" and "present". */
GPUFUSE_API struct gpufuse_state *
gpufuse_state_new(struct gpufuse_workload *workload, const struct gpufuse_pair *pairs,
                  size_t pair_count, const struct gpufuse_capacity *capacities,
                  size_t capacity_count, struct gpufuse_error *error);
GPUFUSE_API struct gpufuse_state *gpufuse_state_copy(struct gpufuse_state *state,
                                                     struct gpufuse_error *error);
GPUFUSE_API void gpufuse_state_free(struct gpufuse_state *state);
/* Whether it carries the workload's port of that index. */
GPUFUSE_API bool gpufuse_state_has_input(const struct gpufuse_state *state, size_t index);
GPUFUSE_API bool gpufuse_state_has_output(const struct gpufuse_state *state, size_t index);
/* Waits, and returns a resident copy of what it holds for an input, for the caller to free. */
GPUFUSE_API struct gpufuse_tensor *
gpufuse_state_read(struct gpufuse_state *state, const char *input, struct gpufuse_error *error);
/* Copies `source`. */
GPUFUSE_API struct gpufuse_job *gpufuse_state_set(struct gpufuse_state *state, const char *input,
                                                  struct gpufuse_tensor *source,
                                                  struct gpufuse_error *error);
/* Keeps the first `length` of a dimension that grows. If only one does, it may be NULL. */
GPUFUSE_API struct gpufuse_job *gpufuse_state_cut(struct gpufuse_state *state,
                                                  const char *dimension, int64_t length,
                                                  struct gpufuse_error *error);

/* ---- Reports ---- status, explain, tune, trace and the cache, as docs/protocol.md has them. */

struct gpufuse_request_options {
    size_t size;
    const void *fields; /* a msgpack map of the request's own fields */
    size_t fields_size;
    struct gpufuse_workload *workload;    /* sent as "workload" */
    struct gpufuse_tensor *const *inputs; /* sent as "inputs": one for each of the workload's */
    const int *descriptor;                /* sent with the request */
    /* Called on this thread, with a recent progress report. */
    void (*progress)(void *context, uint64_t done, uint64_t total);
    void *context;
    uint64_t timeout_ms; /* for the reply; 0 means no limit */
};

/* Returns the reply, a msgpack map of `*size` bytes, for the caller to free(). */
GPUFUSE_API void *gpufuse_request(struct gpufuse_connection *connection, const char *type,
                                  const struct gpufuse_request_options *options, size_t *size,
                                  struct gpufuse_error *error);

#ifdef __cplusplus
}
#endif
#endif
