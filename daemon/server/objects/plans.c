#include "daemon/server/objects/plans.h"

#include "daemon/base/allocate.h"
#include "daemon/server/objects/workload.h"

#include <string.h>

#define HOST_BYTES_EACH MIB /* on average: large plans count as several */

struct kin {
    struct table_entry entry;
    struct list plans;
};

struct kept_plan {
    struct table_entry entry;
    struct list by_use, by_workload, by_kin;
    struct kin *kin; /* NULL if it is for one shape */
    struct executable *executable;
    uint64_t jobs;
};

/* A class is also known by the job that it was made for, so that a tuned one can replace it. */
enum key_use { KEY_OF_SHAPE, KEY_OF_KIN, KEY_OF_FOUNDER };

static void binding_hash(struct hasher *hasher, const struct binding *binding, size_t times,
                         bool with_variables) {
    size_t axes = with_variables ? (size_t)binding->shape.rank * sizeof(int64_t) : 0;
    unsigned backwards = 0;
    for (int axis = 0; binding->strided && axis < binding->shape.rank; axis++)
        backwards |= (unsigned)(binding->strides[axis] < 0) << axis;
    unsigned char traits[] = {binding->dtype,     binding->shape.rank, binding->strided,
                              binding->unaligned, backwards,           binding->is_carried,
                              binding->grows,     binding->row_axis,   times,
                              times >> 8};
    hasher_add(hasher, traits, sizeof traits);
    hasher_add(hasher, binding->shape.dims, axes);
    hasher_add(hasher, binding->strides, binding->strided ? axes : 0);
    if (binding->elements) {
        hasher_add_number(hasher, binding_element_bytes(binding));
        if (with_variables || !binding_variable_elements(binding))
            hasher_add(hasher, binding->elements, binding_element_bytes(binding));
    }
}

static bool bindings_are_alike(const struct binding *a, const struct binding *b,
                               bool with_variables) {
    size_t axes = with_variables ? (size_t)a->shape.rank * sizeof(int64_t) : 0;
    return a->dtype == b->dtype && a->shape.rank == b->shape.rank && !a->strided && !b->strided &&
           !a->elements && !b->elements && a->unaligned == b->unaligned &&
           a->is_carried == b->is_carried && a->grows == b->grows && a->row_axis == b->row_axis &&
           memcmp(a->shape.dims, b->shape.dims, axes) == 0;
}

/* A state has dozens of like tensors in a row, and each job's keys take time. Returns their end. */
static size_t skip_alike(const struct binding *bindings, size_t first, size_t count, size_t step,
                         bool with_variables) {
    size_t end = first + 1;
    while (end < count && bindings[first].is_carried &&
           bindings_are_alike(&bindings[first], &bindings[end], with_variables) &&
           bindings[end].carries_on == bindings[end - 1].carries_on + step)
        end++;
    return end;
}

/* Dense, aligned outputs are left out, as in a request that has none: their shapes follow from the
 * inputs, and each job's are checked against the plan. */
static struct key request_key(const struct workload *workload, const struct plan_request *request,
                              enum plan_scope scope, enum key_use use) {
    bool with_variables = use != KEY_OF_KIN;
    const struct graph *graph = workload->model->graph;
    struct hasher hasher;
    hasher_start(&hasher, "plan");
    hasher_add(&hasher, &workload->entry.key, sizeof(struct key));
    hasher_add_number(&hasher, request->overlap_count << 16 | scope << 8 | use);
    for (size_t i = 0, end; i < graph->input_count; i = end) {
        end = skip_alike(request->inputs, i, graph->input_count, 0, with_variables);
        binding_hash(&hasher, &request->inputs[i], end - i, with_variables);
    }
    for (size_t i = 0; i < request->overlap_count; i++) {
        hasher_add_number(&hasher, request->overlaps[i].input);
        hasher_add_number(&hasher, 4 * request->overlaps[i].output +
                                       2 * (size_t)request->overlaps[i].resident +
                                       request->overlaps[i].exact);
    }
    for (size_t i = 0, end; request->outputs && i < graph->output_count; i = end) {
        const struct binding *output = &request->outputs[i];
        end = skip_alike(request->outputs, i, graph->output_count, 1, with_variables);
        if (output->strided || output->unaligned || output->is_carried || output->row_axis) {
            hasher_add_number(&hasher, output->carries_on << 32 | i);
            binding_hash(&hasher, output, end - i, with_variables);
        }
    }
    return hasher_finish(&hasher);
}

struct key plans_shape_key(const struct workload *workload, const struct plan_request *request) {
    return request_key(workload, request, request->scope == SCOPE_BATCH ? SCOPE_BATCH : SCOPE_SHAPE,
                       KEY_OF_SHAPE);
}

struct key plans_kin_key(const struct workload *workload, const struct plan_request *request) {
    return request_key(workload, request, request->scope, KEY_OF_KIN);
}

static void plans_drop(struct plans *plans, struct kept_plan *kept) {
    table_remove(&plans->table, &kept->entry);
    list_remove(&kept->by_use);
    list_remove(&kept->by_workload);
    if (kept->kin)
        list_remove(&kept->by_kin);
    if (kept->kin && list_is_empty(&kept->kin->plans)) {
        table_remove(&plans->kin, &kept->kin->entry);
        free(kept->kin);
    }
    plans->host_bytes -= plan_host_bytes(kept->executable->plan);
    executable_release(kept->executable);
    free(kept);
}

struct routine *fitting_routine(const struct fitting *fitting) {
    const struct executable *executable = fitting->executable;
    return executable->in_convoys && fitting->fit == FIT_SUITS ? executable->in_convoys
                                                               : executable->routine;
}

bool fitting_try_pin(struct fitting *fitting) {
    return fitting->is_pinned = weight_set_try_pin(&fitting->executable->weight_set);
}

void fitting_unpin(struct fitting *fitting) {
    if (fitting->is_pinned)
        weight_set_unpin(&fitting->executable->weight_set);
    fitting->is_pinned = false;
}

void fitting_clear(struct fitting *fitting) {
    fitting_unpin(fitting);
    executable_release(fitting->executable);
    *fitting = (struct fitting){.room = fitting->room};
}

static struct kept_plan *kin_find(const struct kin *kin, const int64_t *variables, enum fit least,
                                  struct fitting *found) {
    LIST_EACH(link, &kin->plans) {
        struct kept_plan *kept = CONTAINER_OF(link, struct kept_plan, by_kin);
        const struct algebra *algebra = kept->executable->plan->algebra;
        if (buffer_reserve(&found->room, algebra_figure_count(algebra) * sizeof(int64_t)) &&
            (found->fit =
                 algebra_work_out(algebra, variables, least, (int64_t *)found->room.data))) {
            found->figures = (int64_t *)found->room.data;
            return kept;
        }
    }
    return NULL;
}

static struct kept_plan *plans_find_class(struct workload *workload,
                                          const struct plan_request *request,
                                          struct fitting *found) {
    struct plans *plans = &workload->workloads->plans;
    const struct graph *graph = workload->model->graph;
    struct key key = plans_kin_key(workload, request);
    struct table_entry *entry = table_find(&plans->kin, &key);
    if (!entry || !buffer_reserve(&plans->variables, plan_variable_count(graph) * sizeof(int64_t)))
        return NULL;
    const struct kin *kin = CONTAINER_OF(entry, struct kin, entry);
    int64_t *variables = (int64_t *)plans->variables.data;
    plan_read_variables(graph, request, variables);
    bool gathers_all = request->scope == SCOPE_BATCH && !graph->reproducible;
    struct kept_plan *kept = gathers_all ? NULL : kin_find(kin, variables, FIT_SUITS, found);
    return kept || graph->reproducible ? kept : kin_find(kin, variables, FIT_SERVES, found);
}

bool plans_find(struct workload *workload, const struct plan_request *request,
                struct fitting *found) {
    struct plans *plans = &workload->workloads->plans;
    struct key key = plans_shape_key(workload, request);
    struct table_entry *entry = table_find(&plans->table, &key);
    fitting_clear(found);
    struct kept_plan *kept = entry ? CONTAINER_OF(entry, struct kept_plan, entry)
                                   : plans_find_class(workload, request, found);
    if (!kept)
        return false;
    list_remove(&kept->by_use);
    list_append(&plans->by_use, &kept->by_use);
    kept->executable->references++;
    found->executable = kept->executable;
    found->fit = entry ? FIT_SUITS : found->fit;
    found->jobs = &kept->jobs;
    return true;
}

static bool plans_join_kin(struct plans *plans, struct kept_plan *kept, struct key key) {
    struct table_entry *entry = table_find(&plans->kin, &key);
    kept->kin =
        entry ? CONTAINER_OF(entry, struct kin, entry) : allocate(1, sizeof *kept->kin, NULL);
    if (!kept->kin)
        return false;
    if (!entry) {
        kept->kin->entry.key = key;
        list_init(&kept->kin->plans);
        table_insert(&plans->kin, &kept->kin->entry);
    }
    list_append(kept->kin->plans.next, &kept->by_kin); /* at the front */
    return true;
}

static void plans_make_room(struct plans *plans, const struct kept_plan *newest) {
    uint64_t limit = plans->settings->plans;
    LIST_EACH(link, &plans->by_use) {
        bool fits = plans->table.count <= limit && plans->host_bytes / HOST_BYTES_EACH <= limit;
        if (fits || link == &newest->by_use)
            break;
        plans_drop(plans, CONTAINER_OF(link, struct kept_plan, by_use));
    }
}

void plans_add(struct workload *workload, const struct plan_request *request,
               struct executable *executable) {
    struct plans *plans = &workload->workloads->plans;
    const struct plan *plan = executable->plan;
    bool is_class = plan->algebra && plan->scope != SCOPE_SHAPE;
    struct kept_plan *kept = allocate(1, sizeof *kept, NULL);
    if (!kept || (is_class && !plans_join_kin(plans, kept, plans_kin_key(workload, request)))) {
        free(kept);
        return;
    }
    executable->references++;
    kept->executable = executable;

    kept->entry.key = is_class ? request_key(workload, request, plan->scope, KEY_OF_FOUNDER)
                               : plans_shape_key(workload, request);
    struct table_entry *old = table_find(&plans->table, &kept->entry.key);
    if (old)
        plans_drop(plans, CONTAINER_OF(old, struct kept_plan, entry));
    table_insert(&plans->table, &kept->entry);
    list_append(&plans->by_use, &kept->by_use);
    list_append(&workload->plans, &kept->by_workload);
    plans->host_bytes += plan_host_bytes(plan);
    plans_make_room(plans, kept);
}

void plans_forget(struct workload *workload) {
    LIST_EACH(link, &workload->plans)
    plans_drop(&workload->workloads->plans, CONTAINER_OF(link, struct kept_plan, by_workload));
}

void plans_close(struct plans *plans) {
    table_free(&plans->table);
    table_free(&plans->kin);
    buffer_free(&plans->variables);
}
