#include "daemon/kernels/explain.h"

#include "daemon/fusion/group.h"
#include "daemon/kernels/convoy.h"
#include "proto/error.h"
#include "proto/writer.h"

#include <stdlib.h>
#include <string.h>

/* The operations of a unit, each marked with the last unit that claimed it. */
struct credits {
    size_t stage_number; /* 0 if the workload has no stages */
    size_t *claimed_by;  /* one more than the unit's number */
    bool *has_nodes;
    size_t *found, count, unit;
};

/* An operation with no node of its own, such as a view, goes with those that read it. */
static void credit(struct credits *credits, const struct operation *operation) {
    if (operation && credits->claimed_by[operation->index] != credits->unit + 1) {
        credits->claimed_by[operation->index] = credits->unit + 1;
        credits->found[credits->count++] = operation->index;
    }
}

static void credit_view(struct credits *credits, const struct graph_value *value) {
    const struct operation *producer = value ? value->producer : NULL;
    if (producer && producer->input_count > 0 && !credits->has_nodes[producer->index] &&
        strcmp(producer->rule->name, "Shape") != 0)
        credit(credits, producer);
}

static int compare_indices(const void *left, const void *right) {
    size_t a = *(const size_t *)left, b = *(const size_t *)right;
    return (a > b) - (a < b);
}

/* A change of storage type may be made early, for an operation that a later kernel does; and the
 * work on attention's scores is the same nodes in every layer. */
static bool is_own_work(const struct group *group, const struct node *node) {
    bool keeps = node->primitive == NODE_SCALAR && node->scalar == SCALAR_KEEP;
    return node->origin && !(keeps && group->anchor) && !group->placements[node->id].pinned;
}

static void note_nodes(struct credits *credits, const struct group *group) {
    for (size_t i = 0; i < group->node_count; i++)
        if (is_own_work(group, group->nodes[i]))
            credits->has_nodes[group->nodes[i]->origin->index] = true;
    if (group->prologue)
        note_nodes(credits, group->prologue);
    if (group->sibling)
        note_nodes(credits, group->sibling);
}

static void credit_group(const struct plan *plan, struct credits *credits,
                         const struct group *group) {
    for (size_t i = 0; i < group->node_count; i++) {
        const struct node *node = group->nodes[i];
        if (is_own_work(group, node))
            credit(credits, node->origin);
    }
    for (size_t i = 0; i < group->sink_count; i++) {
        const struct plan_buffer *buffer = &plan->buffers[group->sinks[i].buffer];
        if (buffer->role == BUFFER_OUTPUT)
            credit_view(credits, plan->graph->results[buffer->port]);
    }
    if (group->prologue)
        credit_group(plan, credits, group->prologue);
    if (group->sibling)
        credit_group(plan, credits, group->sibling);
}

static void find_operations(const struct plan *plan, struct credits *credits) {
    credits->count = 0;
    credit_group(plan, credits, plan->units[credits->unit].group);
    for (size_t i = 0; i < credits->count; i++) {
        const struct operation *operation = &plan->graph->operations[credits->found[i]];
        /* A view's other inputs only say how it is laid out. */
        size_t count = credits->has_nodes[operation->index] ? operation->input_count
                                                            : MIN(operation->input_count, 1);
        for (size_t j = 0; j < count; j++)
            credit_view(credits, operation->inputs[j]);
    }
    qsort(credits->found, credits->count, sizeof *credits->found, compare_indices);
}

static void write_kernel(struct writer *writer, const struct plan *plan,
                         const struct credits *credits, const struct kernel *kernel) {
    const struct unit *unit = &plan->units[credits->unit];
    writer_text(writer, "name", kernel->name);
    writer_text(writer, "kind", unit_kind_name(unit->kind));
    writer_text(writer, "stage", unit->stage == STAGE_RUN ? "run" : "prepare");
    if (credits->stage_number)
        writer_unsigned(writer, "stage_number", credits->stage_number);
    writer_array(writer, "ops");
    for (size_t i = 0; i < credits->count; i++)
        writer_text(writer, NULL, plan->graph->operations[credits->found[i]].rule->name);
    writer_end(writer);
    writer_array(writer, "op_indices");
    for (size_t i = 0; i < credits->count; i++)
        writer_unsigned(writer, NULL, credits->found[i]);
    writer_end(writer);
    writer_unsigned(writer, "bytes_moved", unit->bytes_moved.at_hand);
    writer_real(writer, "operations", unit_work(unit, NULL));
    writer_unsigned(writer, "global_size", kernel->work_groups.at_hand * kernel->local_size);
    writer_unsigned(writer, "local_size", kernel->local_size);
    writer_array(writer, "arguments");
    for (size_t i = 0; i < kernel->argument_count; i++)
        writer_text(writer, NULL, kernel->arguments[i].name);
    writer_end(writer);
}

/* The share of a product's tiles that lies within it. */
static double tile_use(const struct unit *unit, const struct schedule *schedule) {
    if (unit->kind != UNIT_CONTRACTION)
        return 1;
    const struct contraction *sizes = unit->group->anchor->contraction;
    const int64_t lengths[] = {sizes->m.at_hand, sizes->n.at_hand, sizes->k.at_hand};
    const int sides[] = {schedule->tile_m, schedule->tile_n, MAX(schedule->tile_k, 1)};
    double share = 1;
    for (int i = 0; i < 3; i++)
        share *= (double)lengths[i] / (double)(divide_up(lengths[i], sides[i]) * sides[i]);
    return share;
}

static void write_timing(struct writer *writer, const struct plan *plan, const struct unit *unit,
                         const struct unit_timing *timing) {
    double peak = unit_peak(plan, unit) * timing->cycles_per_us;
    writer_real(writer, "us", timing->us);
    if (timing->bytes_per_us > 0)
        writer_real(writer, "bandwidth_share",
                    (double)unit->bytes_moved.at_hand / timing->us / timing->bytes_per_us);
    if (peak > 0)
        writer_real(writer, "arithmetic_share", unit_work(unit, NULL) / timing->us / peak);
}

static bool write_unit(struct writer *writer, const struct plan *plan, struct credits *credits,
                       const struct unit_timing *timing, bool with_source,
                       struct gpufuse_error *error) {
    const struct unit *unit = &plan->units[credits->unit];
    struct schedule schedule = timing ? timing->schedule : schedule_default(plan, unit);
    struct kernel_set *set =
        kernel_set_write(plan, unit, &schedule, timing ? timing->tier : TIER_GENERAL, error);
    if (!set)
        return false;
    char text[SCHEDULE_TEXT_SIZE];
    schedule_format(&schedule, text);
    find_operations(plan, credits);
    for (size_t i = 0; i < set->count; i++) {
        writer_map(writer, NULL);
        write_kernel(writer, plan, credits, &set->kernels[i]);
        writer_text(writer, "schedule", text);
        writer_real(writer, "tile_use", tile_use(unit, &schedule));
        writer_bool(writer, "joins_parts", i > 0);
        if (timing && i == 0)
            write_timing(writer, plan, unit, timing);
        writer_text(writer, "ended",
                    i + 1 < set->count ? "a long axis is split, and the next kernel joins its parts"
                                       : unit->group->ended);
        if (with_source)
            writer_text(writer, "source", set->kernels[i].source);
        writer_end(writer);
    }
    kernel_set_free(set);
    return true;
}

static bool write_kernels(struct writer *writer, const struct plan *plan,
                          const struct unit_timing *timings, size_t stage_number, bool with_source,
                          struct gpufuse_error *error) {
    size_t count = plan->graph->operation_count + 1;
    struct credits credits = {.stage_number = stage_number,
                              .claimed_by = calloc(count, sizeof(size_t)),
                              .has_nodes = calloc(count, sizeof(bool)),
                              .found = calloc(count, sizeof(size_t))};
    bool done = credits.claimed_by && credits.has_nodes && credits.found;
    if (!done)
        error_out_of_memory(error);
    for (size_t i = 0; done && i < plan->unit_count; i++)
        if (plan->units[i].stage == STAGE_RUN)
            note_nodes(&credits, plan->units[i].group);
    for (; done && credits.unit < plan->unit_count; credits.unit++) {
        bool is_timed = timings && plan->units[credits.unit].stage == STAGE_RUN;
        done = write_unit(writer, plan, &credits, is_timed ? &timings[credits.unit] : NULL,
                          with_source, error);
    }
    free(credits.claimed_by);
    free(credits.has_nodes);
    free(credits.found);
    return done;
}

static bool write_convoys(struct writer *writer, const struct plan *plan, bool with_source,
                          struct gpufuse_error *error) {
    if (!plan_suits_convoys(plan))
        return true;
    struct convoys *convoys = convoys_write(plan, error);
    for (size_t i = 0; convoys && i < convoys->count; i++) {
        writer_map(writer, NULL);
        writer_unsigned(writer, "groups", convoys->list[i].count);
        if (with_source && i == 0)
            writer_text(writer, "source", convoys->list[i].set.kernels->source);
        writer_end(writer);
    }
    bool written = convoys != NULL;
    convoys_free(convoys);
    return written;
}

static void write_names(struct writer *writer, const char *key, struct graph_value *const *values,
                        size_t count) {
    writer_array(writer, key);
    for (size_t i = 0; i < count; i++)
        if (values[i] && values[i]->name)
            writer_text(writer, NULL, values[i]->name);
    writer_end(writer);
}

static void write_graph(struct writer *writer, const struct plan *plan) {
    const struct graph *graph = plan->graph;
    writer_array(writer, "operators");
    for (size_t i = 0; i < graph->operation_count; i++) {
        const struct operation *operation = &graph->operations[i];
        writer_map(writer, NULL);
        writer_text(writer, "op", operation->rule->name);
        write_names(writer, "in", operation->inputs, operation->input_count);
        write_names(writer, "out", operation->outputs, operation->output_count);
        writer_end(writer);
    }
    writer_end(writer);
    writer_array(writer, "outputs");
    for (size_t i = 0; i < graph->output_count; i++) {
        writer_map(writer, NULL);
        writer_text(writer, "name", graph->outputs[i].name);
        writer_dtype(writer, "dtype", graph->outputs[i].dtype);
        struct gpufuse_shape shape = shape_in(plan->output_shapes[i], NULL);
        writer_shape(writer, "shape", &shape, NULL);
        writer_end(writer);
    }
    writer_end(writer);
}

static void write_passes(struct writer *writer, struct plan *const *plans, size_t count) {
    writer_array(writer, "passes");
    for (size_t i = 0; i < count; i++) {
        for (size_t j = 0; j < plans[i]->dump_count; j++) {
            writer_map(writer, NULL);
            writer_text(writer, "name", plans[i]->dumps[j].pass);
            writer_text(writer, "text", plans[i]->dumps[j].text);
            writer_end(writer);
        }
    }
    writer_end(writer);
}

bool plans_explain(struct plan *const *plans, struct unit_timing *const *timings, size_t count,
                   bool with_source, msgpack_packer *packer, struct gpufuse_error *error) {
    struct writer writer = {0};
    size_t stage_count = plans[0]->graph->whole->stage_count;
    int64_t arena_bytes = 0;
    bool done = true;
    writer_map(&writer, NULL);
    writer_array(&writer, "kernels");
    for (size_t i = 0; done && i < count; i++) {
        done = write_kernels(&writer, plans[i], timings ? timings[i] : NULL,
                             stage_count ? i + 1 : 0, with_source, error);
        arena_bytes = MAX(arena_bytes, plans[i]->arena_bytes.at_hand);
    }
    writer_end(&writer);
    writer_array(&writer, "convoys");
    for (size_t i = 0; done && i < count; i++)
        done = write_convoys(&writer, plans[i], with_source, error);
    writer_end(&writer);
    write_graph(&writer, plans[count - 1]);
    writer_unsigned(&writer, "arena_bytes", arena_bytes);
    if (stage_count > 0) {
        writer_map(&writer, "stages");
        writer_unsigned(&writer, "shown", count);
        writer_unsigned(&writer, "total", stage_count);
        writer_end(&writer);
    }
    if (plans[0]->dump_count > 0)
        write_passes(&writer, plans, count);
    done = done && writer_finish(&writer, error);
    if (done && msgpack_pack_str_body(packer, writer.bytes.data, writer.bytes.size) != 0)
        done = error_out_of_memory(error);
    writer_free(&writer);
    return done;
}
