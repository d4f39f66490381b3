/* A workload is a model that clients hold, with its plans. It is named by its user and its
 * contents, so a user's processes that load the same one share its graph, weights and plans. */
#pragma once

#include "daemon/server/objects/improvements.h"

enum { ELEMENT_SIZE_COUNT = 4 };

struct workloads {
    const struct engine *engine;
    struct account *own_account; /* of the copiers */
    struct table table;
    uint64_t last_serial;
    struct plans plans;
    struct improvements improvements;
    struct workload *copiers[ELEMENT_SIZE_COUNT][GPUFUSE_MAX_RANK + 1];
};

struct workload {
    struct table_entry entry;
    size_t references;
    struct workloads *workloads;
    struct model *model;
    uint64_t serial;
    struct list plans;
    int64_t plans_ahead_after; /* a time */
    struct {
        size_t running;    /* jobs with the device thread */
        uint64_t meetings; /* of one with another, with no long lull between */
        int64_t until;     /* the time when the lull will be long */
    } company;
    bool has_shape_inputs;
    struct workload **stages; /* references: one for each of its graph's */
};

/* For any thread. `text` is the document that the model was loaded from. */
struct key workload_key(const struct model *model, const struct buffer *text);

/* A reference to the workload of that key, which is made of `model` if there is none. */
struct workload *workload_intern(struct workloads *workloads, const struct key *key,
                                 struct model *model, struct gpufuse_error *error);

/* Unless it has its stages already. `models` has one for each. */
bool workload_take_stages(struct workload *workload, struct model *const *models,
                          struct gpufuse_error *error);

/* Accepts NULL. */
void workload_release(struct workload *workload);

/* The daemon's own workload that copies a view, whatever its strides. It is not a reference. */
struct workload *copier_find(struct workloads *workloads, enum gpufuse_dtype dtype, int rank,
                             struct gpufuse_error *error);

/* Only the copiers may be left. */
void workloads_close(struct workloads *workloads);
