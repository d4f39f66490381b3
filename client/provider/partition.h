/* Nodes that the runtime has fused into one for us, and the workloads that they have become.
 *
 * Mostly there is one workload, with the shapes that the model declares. But the runtime holds no
 * run to a dimension's name, and may not know the rank of what another provider makes. So tensors
 * that fit no workload so far get a looser one. All of them share the weights. */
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
    size_t *places;       /* of each input, and then each output, among the fused node's */
    pthread_mutex_t lock; /* of the outline and all below */
    struct variant *variants;
    uint64_t generation; /* the link's, when they were loaded */
};

struct partition *partition_create(const struct host *host, struct link *link,
                                   const OrtGraph *graph, const OrtNode *fused,
                                   struct gpufuse_error *error);
void partition_free(struct partition *partition);

/* One that takes these inputs. It lasts while the link is in use. */
struct variant *partition_variant(struct partition *partition, const struct host_tensor *inputs,
                                  struct gpufuse_error *error);
