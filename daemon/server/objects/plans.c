#include "daemon/server/objects/plans.h"

#include "daemon/base/allocate.h"
#include "daemon/server/objects/workload.h"
#include "proto/view.h"

#include <string.h>

#define HOST_BYTES_EACH MIB /* on average: large plans count as several */

struct kept_plan {
    struct table_entry entry;
    struct list by_use, by_workload;
    struct executable *executable;
};

static void bindings_hash(struct hasher *hasher, const struct binding *bindings, size_t count) {
    for (const struct binding *binding = bindings; binding < bindings + count; binding++) {
        size_t axes = (size_t)binding->shape.rank * sizeof(int64_t);
        unsigned char traits[] = {binding->dtype, binding->shape.rank, binding->strided,
                                  binding->unaligned};
        uint64_t bytes;
        hasher_add(hasher, traits, sizeof traits);
        hasher_add(hasher, binding->shape.dims, axes);
        hasher_add(hasher, binding->strides, binding->strided ? axes : 0);
        if (binding->elements && view_dense_bytes(binding->dtype, &binding->shape, &bytes, NULL))
            hasher_add(hasher, binding->elements, bytes);
    }
}

/* Dense, aligned outputs are left out, as in a request that has none: their shapes follow from the
 * inputs, and each job's are checked against the plan. */
struct key plans_key(const struct workload *workload, const struct plan_request *request) {
    const struct graph *graph = workload->model->graph;
    struct hasher hasher;
    hasher_start(&hasher, "plan");
    hasher_add(&hasher, &workload->entry.key, sizeof(struct key));
    bindings_hash(&hasher, request->inputs, graph->input_count);
    hasher_add_number(&hasher, request->overlap_count);
    for (size_t i = 0; i < request->overlap_count; i++) {
        hasher_add_number(&hasher, request->overlaps[i].input);
        hasher_add_number(&hasher, 2 * request->overlaps[i].output + request->overlaps[i].exact);
    }
    for (size_t i = 0; request->outputs && i < graph->output_count; i++) {
        if (request->outputs[i].strided || request->outputs[i].unaligned) {
            hasher_add_number(&hasher, i);
            bindings_hash(&hasher, &request->outputs[i], 1);
        }
    }
    return hasher_finish(&hasher);
}

static void plans_drop(struct plans *plans, struct kept_plan *kept) {
    table_remove(&plans->table, &kept->entry);
    list_remove(&kept->by_use);
    list_remove(&kept->by_workload);
    plans->host_bytes -= plan_host_bytes(kept->executable->plan);
    executable_release(kept->executable);
    free(kept);
}

struct executable *plans_find(struct workload *workload, const struct key *key) {
    struct plans *plans = &workload->workloads->plans;
    struct table_entry *entry = table_find(&plans->table, key);
    if (!entry)
        return NULL;
    struct kept_plan *kept = CONTAINER_OF(entry, struct kept_plan, entry);
    list_remove(&kept->by_use);
    list_append(&plans->by_use, &kept->by_use);
    kept->executable->references++;
    return kept->executable;
}

void plans_add(struct workload *workload, const struct key *key, struct executable *executable) {
    struct plans *plans = &workload->workloads->plans;
    struct kept_plan *kept = allocate(1, sizeof *kept, NULL);
    if (!kept)
        return;
    executable->references++;
    struct table_entry *old = table_find(&plans->table, key);
    if (old)
        plans_drop(plans, CONTAINER_OF(old, struct kept_plan, entry));
    *kept = (struct kept_plan){.entry.key = *key, .executable = executable};
    table_insert(&plans->table, &kept->entry);
    list_append(&plans->by_use, &kept->by_use);
    list_append(&workload->plans, &kept->by_workload);
    plans->host_bytes += plan_host_bytes(executable->plan);
    uint64_t limit = plans->settings->plans;
    LIST_EACH(link, &plans->by_use) {
        bool fits = plans->table.count <= limit && plans->host_bytes / HOST_BYTES_EACH <= limit;
        if (fits || link == &kept->by_use)
            break;
        plans_drop(plans, CONTAINER_OF(link, struct kept_plan, by_use));
    }
}

void plans_count_job(struct workload *workload, const struct key *key,
                     struct executable *executable) {
    struct plans *plans = &workload->workloads->plans;
    const struct settings *settings = plans->settings;
    enum tune_mode mode = (enum tune_mode)settings->tune;
    if (mode == TUNE_OFF || executable->is_promoted)
        return;
    uint32_t words[2];
    memcpy(words, key->bytes, sizeof words);
    struct heat *heat = &plans->heat[words[0] % HEAT_SLOTS];
    *heat = (struct heat){.tag = words[1], .jobs = heat->tag == words[1] ? heat->jobs + 1 : 1};
    if (heat->jobs >= settings->hot_jobs)
        tuner_promote(plans->tuner, executable, (enum effort)(mode - TUNE_RAPID));
}

void plans_forget(struct workload *workload) {
    LIST_EACH(link, &workload->plans)
    plans_drop(&workload->workloads->plans, CONTAINER_OF(link, struct kept_plan, by_workload));
}
