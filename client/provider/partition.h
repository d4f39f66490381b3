/* Nodes that the runtime has fused into one for us, and the workloads that they have become.
 *
 * Mostly there is one workload, with the shapes that the model declares. But the runtime holds no
 * run to a dimension's name, and may not know the rank of what another provider makes. So tensors
 * that fit no workload so far get a looser one. All of them share the weights.
 *
 * The runtime keeps those, and shows them to each run. They need not be the model's, which is all
 * that it shows beforehand: AddInitializer replaces them. So the first run has the last word. */
#pragma once

#include "client/provider/link.h"

#include <jansson.h>

struct variant {
    struct variant *next;
    struct gpufuse_workload *workload;
    json_t *shapes; /* the outputs', by what decides them: see run.c */
};

struct partition {
    OrtNodeComputeInfo base;
    const struct host *host;
    struct link *link;
    struct outline *outline;
    size_t input_count, output_count;
    size_t *places; /* of each input, and then each output, among the fused node's */
    struct outline_value **operands; /* the fused node's inputs, constants too */
    size_t operand_count;
    pthread_mutex_t lock; /* of the outline and all below */
    bool has_weights;     /* those of a run */
    struct variant *variants;
    uint64_t generation; /* the link's, when they were loaded */
};

struct partition *partition_create(const struct host *host, struct link *link,
                                   const OrtGraph *graph, const OrtNode *fused,
                                   struct gpufuse_error *error);
void partition_free(struct partition *partition);

/* One that takes the inputs of this run. It lasts while the link is in use. */
struct variant *partition_variant(struct partition *partition, const OrtKernelContext *context,
                                  const struct host_tensor *inputs, struct gpufuse_error *error);
