#include "daemon/server/objects/workload.h"

#include "daemon/base/allocate.h"
#include "proto/dtype.h"

struct key workload_key(const struct model *model, const struct buffer *text) {
    struct hasher hasher;
    hasher_start(&hasher, "workload");
    hasher_add_number(&hasher, model->owner->user);
    hasher_add_number(&hasher, text->size);
    hasher_add(&hasher, text->data, text->size);
    for (size_t i = 0; i < model->graph->constant_count; i++)
        hasher_add(&hasher, &model->weights[i]->entry.key, sizeof(struct key));
    return hasher_finish(&hasher);
}

struct workload *workload_intern(struct workloads *workloads, const struct key *key,
                                 struct model *model, struct gpufuse_error *error) {
    struct table_entry *entry = table_find(&workloads->table, key);
    struct workload *workload =
        entry ? CONTAINER_OF(entry, struct workload, entry) : allocate(1, sizeof *workload, error);
    if (!workload || workload->references++ > 0)
        return workload;
    model->references++;
    workload->entry.key = *key;
    workload->workloads = workloads;
    workload->model = model;
    workload->serial = ++workloads->last_serial;
    for (size_t i = 0; i < model->graph->input_count; i++)
        workload->has_shape_inputs |= model->graph->inputs[i].sets_shape;
    list_init(&workload->plans);
    table_insert(&workloads->table, &workload->entry);
    return workload;
}

bool workload_take_stages(struct workload *workload, struct model *const *models,
                          struct gpufuse_error *error) {
    size_t count = workload->model->graph->stage_count;
    if (count == 0 || workload->stages)
        return true;
    if (!(workload->stages = allocate(count, sizeof *workload->stages, error)))
        return false;
    for (size_t i = 0; i < count; i++) {
        struct hasher hasher;
        hasher_start(&hasher, "stage");
        hasher_add(&hasher, &workload->entry.key, sizeof(struct key));
        hasher_add_number(&hasher, i);
        struct key key = hasher_finish(&hasher);
        if (!(workload->stages[i] = workload_intern(workload->workloads, &key, models[i], error)))
            return false;
    }
    return true;
}

void workload_release(struct workload *workload) {
    if (!workload || --workload->references > 0)
        return;
    for (size_t i = 0; workload->stages && i < workload->model->graph->stage_count; i++)
        workload_release(workload->stages[i]);
    free(workload->stages);
    plans_forget(workload);
    table_remove(&workload->workloads->table, &workload->entry);
    model_release(workload->model);
    free(workload);
}

struct workload *copier_find(struct workloads *workloads, enum gpufuse_dtype dtype, int rank,
                             struct gpufuse_error *error) {
    struct workload **copier = &workloads->copiers[__builtin_ctzl(dtype_size(dtype))][rank];
    if (*copier)
        return *copier;
    struct graph *graph = graph_of_operator("Identity", 1, dtype, rank, error);
    struct model *model =
        graph ? model_create(workloads->engine, workloads->own_account, graph, NULL, error) : NULL;
    struct key key = {.bytes = {dtype, (unsigned char)rank}}; /* no hash comes out like this */
    if (model)
        *copier = workload_intern(workloads, &key, model, error);
    model_release(model);
    return *copier;
}

void workloads_close(struct workloads *workloads) {
    for (int size = 0; size < ELEMENT_SIZE_COUNT; size++)
        for (int rank = 0; rank <= GPUFUSE_MAX_RANK; rank++)
            workload_release(workloads->copiers[size][rank]);
    table_free(&workloads->table);
    plans_close(&workloads->plans);
}
