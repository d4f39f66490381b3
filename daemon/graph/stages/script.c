/* Each block is cut from its end to its start, so that a stage computes only what is asked of it,
 * and the first use of a value that is met is its last. */
#include "daemon/graph/stages/script.h"

#include "daemon/graph/stages/knowledge.h"
#include "proto/error.h"

#include <stdlib.h>

#define MAX_STAGES 4096
#define MAX_STAGED_OPERATIONS (1 << 22) /* in all: stages repeat work on constants and shapes */

struct marks {
    size_t stage;                        /* the serial of the last that met it */
    const struct graph_block *needed_by; /* the last block that asked for it from outside */
    bool is_delivered, is_dropped, is_wanted_on_host;
};

struct cutter {
    struct arena *arena;
    struct graph *graph;
    struct knowledge knowledge;
    struct marks *marks;     /* by value */
    size_t *operation_marks; /* the serial of the last stage that took each */
    size_t serial, staged_operations;
};

struct level {
    struct consignment *consignments;
    size_t consignment_count;
    const struct operation **scripted;
    size_t scripted_count;
};

/* The cutting of one block. */
struct cutting {
    struct cutter *cutter;
    const struct graph_block *block;
    struct level *levels;
    struct script *script;      /* backwards, until it is whole */
    struct graph_value **needs; /* from the blocks around */
    size_t need_count;
};

static void give_slot(struct cutter *cutter, struct graph_value *value) {
    if (!value->slot)
        value->slot = cutter->graph->slot_count++;
}

static bool is_staged_result(const struct cutter *cutter, const struct graph_value *value) {
    return value->producer && !cutter->knowledge.operations[value->producer->id].is_scripted;
}

/* Each stage works out for itself what comes of constants, which it can then prepare, and what sets
 * a shape, which it can then fold. But it keeps no result alive only to measure it. */
static bool is_repeated(const struct cutter *cutter, const struct graph_value *value) {
    const struct operation *producer = value->producer;
    if (value->origin == VALUE_INLINE || cutter->knowledge.values[value->id].is_fixed)
        return true;
    if (!producer || !producer->sets_shape)
        return false;
    const struct graph_value *first = producer->input_count ? producer->inputs[0] : NULL;
    return !first || operation_input_letter(producer, 0) != 'A' || first->origin != VALUE_RESULT;
}

static void deliver(struct cutting *cutting, size_t level, struct consignment consignment) {
    struct level *at = &cutting->levels[level];
    APPEND(cutting->cutter->arena, at->consignments, at->consignment_count, consignment);
}

/* Has the stage of that level write the value to its slot, whether it computes it or copies it. */
static void deliver_to_slot(struct cutting *cutting, size_t level, struct graph_value *value) {
    give_slot(cutting->cutter, value);
    deliver(cutting, level, (struct consignment){.value = value});
}

/* Has the value in its slot once the stage of that level has run. `act` is NULL for a result. */
static void provide(struct cutting *cutting, size_t level, struct graph_value *value,
                    struct act *act) {
    struct cutter *cutter = cutting->cutter;
    struct marks *marks = &cutter->marks[value->id];
    give_slot(cutter, value);
    if (is_repeated(cutter, value)) {
        deliver_to_slot(cutting, level, value);
        return;
    }
    if (value->block != cutting->block) {
        if (marks->needed_by != cutting->block)
            APPEND(cutter->arena, cutting->needs, cutting->need_count, value);
        marks->needed_by = cutting->block;
        return;
    }
    if (is_staged_result(cutter, value) && !marks->is_delivered)
        deliver_to_slot(cutting, cutter->knowledge.values[value->id].level, value);
    if (act && !marks->is_dropped)
        APPEND(cutter->arena, act->drops, act->drop_count, value->slot);
    marks->is_delivered = marks->is_dropped = true;
}

/* A stage */

struct stage_draft {
    struct cutting *cutting;
    size_t level;
    struct graph *stage;
    struct act *act;
};

static struct graph_port stage_port(const struct graph *whole, const struct graph_value *value) {
    if (value->origin == VALUE_INPUT || value->origin == VALUE_CONSTANT)
        return (value->origin == VALUE_INPUT ? whole->inputs : whole->constants)[value->port];
    const char *name = value->name       ? value->name
                       : value->producer ? value->producer->name
                                         : "inline";
    return (struct graph_port){.name = name,
                               .dtype = dtype_unpacked(value->dtype),
                               .sets_shape = value->sets_shape,
                               .takes_any_shape = true,
                               .value = value};
}

static void stage_take(struct stage_draft *draft, struct graph_value *value) {
    struct cutting *cutting = draft->cutting;
    struct cutter *cutter = cutting->cutter;
    struct graph *stage = draft->stage;
    if (!value || value->origin == VALUE_INLINE || cutter->marks[value->id].stage == cutter->serial)
        return;
    cutter->marks[value->id].stage = cutter->serial;
    bool is_own = is_staged_result(cutter, value) && value->block == cutting->block &&
                  cutter->knowledge.values[value->id].level == draft->level;
    if (value->origin == VALUE_CONSTANT) {
        APPEND(cutter->arena, stage->constants, stage->constant_count,
               stage_port(cutter->graph, value));
    } else if (!is_own && !is_repeated(cutter, value)) {
        struct graph_port port = stage_port(cutter->graph, value);
        port.is_read_back = cutter->knowledge.values[value->id].is_read_back;
        APPEND(cutter->arena, stage->inputs, stage->input_count, port);
        provide(cutting, draft->level, value, draft->act);
    } else if (cutter->operation_marks[value->producer->id] != cutter->serial) {
        cutter->operation_marks[value->producer->id] = cutter->serial;
        APPEND(cutter->arena, stage->body->operations, stage->body->operation_count,
               (struct operation *)value->producer);
    }
}

static int compare_operations(const void *left, const void *right) {
    size_t a = (*(struct operation *const *)left)->id, b = (*(struct operation *const *)right)->id;
    return (a > b) - (a < b);
}

static struct graph *stage_begin(struct cutter *cutter) {
    struct graph *whole = cutter->graph, *stage = NEW(cutter->arena, struct graph);
    if (whole->stage_count == MAX_STAGES || cutter->staged_operations > MAX_STAGED_OPERATIONS)
        arena_fail(cutter->arena, GPUFUSE_ERROR_LIMIT,
                   "the workload needs more than %d stages, or %d operators in all of them",
                   MAX_STAGES, MAX_STAGED_OPERATIONS);
    *stage = (struct graph){.operation_count = whole->operation_count,
                            .precision = whole->precision,
                            .fuse = whole->fuse,
                            .reproducible = whole->reproducible,
                            .uses_f64 = whole->uses_f64,
                            .arena = whole->arena,
                            .whole = whole,
                            .body = NEW(cutter->arena, struct graph_block),
                            .operations = whole->operations,
                            .values = whole->values,
                            .value_count = whole->value_count};
    APPEND(cutter->arena, whole->stages, whole->stage_count, stage);
    return stage;
}

/* A slot is written once, however many have asked for it. */
static void stage_list_outputs(struct cutter *cutter, struct graph *stage, struct level *level) {
    size_t count = 0;
    cutter->serial++;
    for (size_t i = 0; i < level->consignment_count; i++) {
        struct consignment consignment = level->consignments[i];
        struct marks *marks = &cutter->marks[consignment.value->id];
        if (consignment.destination == TO_DEVICE) {
            if (marks->stage == cutter->serial)
                continue;
            marks->stage = cutter->serial;
            if (consignment.value->sets_shape || marks->is_wanted_on_host)
                consignment.destination = TO_HOST;
        }
        level->consignments[count++] = consignment;
    }
    stage->output_count = count;
    stage->outputs = NEW_ARRAY(cutter->arena, struct graph_port, count);
    stage->results = NEW_ARRAY(cutter->arena, struct graph_value *, count);
    for (size_t i = 0; i < count; i++) {
        struct graph_value *value = stage->results[i] = level->consignments[i].value;
        stage->outputs[i] = (struct graph_port){.name = stage_port(cutter->graph, value).name,
                                                .dtype = dtype_unpacked(value->dtype)};
        if (level->consignments[i].destination == TO_CLIENT)
            stage->outputs[i] = cutter->graph->outputs[level->consignments[i].place];
    }
}

/* Of scatters that follow one another, the first has the tensor. */
static void find_donor(const struct act *act, struct consignment *consignment) {
    const struct graph_value *data = consignment->value;
    while (consignment->destination == TO_DEVICE && !consignment->donor &&
           (data = value_scattered_into(data)))
        for (size_t i = 0; i < act->drop_count; i++)
            if (act->drops[i] == data->slot)
                consignment->donor = data->slot;
}

static void cut_stage(struct cutting *cutting, size_t number) {
    struct cutter *cutter = cutting->cutter;
    struct level *level = &cutting->levels[number];
    struct act act = {.stage = cutter->graph->stage_count, .consignments = level->consignments};
    struct graph *stage = stage_begin(cutter);
    struct stage_draft draft = {.cutting = cutting, .level = number, .stage = stage, .act = &act};
    stage_list_outputs(cutter, stage, level);

    cutter->serial++;
    struct graph_block *body = stage->body;
    for (size_t i = 0; i < stage->output_count; i++)
        stage_take(&draft, stage->results[i]);
    for (size_t i = 0; i < body->operation_count; i++)
        for (size_t j = 0; j < operation_read_count(body->operations[i]); j++)
            stage_take(&draft, operation_read(body->operations[i], j));
    for (size_t i = 0; i < stage->output_count; i++)
        find_donor(&act, &level->consignments[i]);
    if (body->operation_count > 0)
        qsort(body->operations, body->operation_count, sizeof *body->operations,
              compare_operations);
    cutter->staged_operations += body->operation_count + stage->input_count;
    APPEND(cutter->arena, cutting->script->acts, cutting->script->act_count, act);
}

/* An operation of the script */

static struct cutting cut_block(struct cutter *cutter, const struct graph_block *block,
                                const struct operation *user);

/* Only a stage's output is sure to be dense, and on the host. */
static void provide_for_host(struct cutting *cutting, size_t level, struct graph_value *value,
                             struct act *act) {
    struct cutter *cutter = cutting->cutter;
    cutter->marks[value->id].is_wanted_on_host = true;
    provide(cutting, level, value, act);
    if (value->block != cutting->block || !is_staged_result(cutter, value))
        deliver_to_slot(cutting, level, value);
}

static void cut_operation(struct cutting *cutting, size_t level,
                          const struct operation *operation) {
    struct cutter *cutter = cutting->cutter;
    bool is_needed = false;
    for (size_t i = 0; i < operation->output_count; i++)
        is_needed |= operation->outputs[i] && operation->outputs[i]->slot;
    if (!is_needed)
        return;
    enum control_flow control = operation->rule->control;
    struct act act = {.operation = operation,
                      .is_counted =
                          control > CONTROL_IF && loop_is_counted(cutter->graph, operation)};
    size_t steering = control == CONTROL_IF ? 1 : loop_first_parameter(operation);
    for (size_t i = 0; i < operation->input_count; i++) {
        struct graph_value *value = operation->inputs[i];
        if (!value)
            continue;
        cutter->marks[value->id].is_wanted_on_host |= i < steering;
        (control ? provide : provide_for_host)(cutting, level, value, &act);
    }
    for (size_t i = 0; i < 2 && operation->blocks[i]; i++) {
        struct cutting inner = cut_block(cutter, operation->blocks[i], operation);
        act.scripts[i] = inner.script;
        for (size_t j = 0; j < inner.need_count; j++)
            provide(cutting, level, inner.needs[j], &act);
    }
    APPEND(cutter->arena, cutting->script->acts, cutting->script->act_count, act);
}

/* A block */

static void ask_for_results(struct cutting *cutting, const struct operation *user, size_t last) {
    struct cutter *cutter = cutting->cutter;
    const struct graph_block *block = cutting->block;
    size_t first = loop_first_result(user);
    if (first && !loop_is_counted(cutter->graph, user)) {
        cutter->marks[block->results[0]->id].is_wanted_on_host = true;
        provide(cutting, last, block->results[0], NULL);
    }
    for (size_t i = 0; i < user->output_count; i++) {
        struct graph_value *result = block->results[first + i];
        bool is_carried = i < user->carried_count;
        const struct graph_value *heir =
            is_carried ? block->parameters[2 * first + i] : user->outputs[i];
        if (!is_carried && !heir->slot)
            continue;
        if (!is_carried && user->rule->control != CONTROL_IF) {
            deliver(cutting, last,
                    (struct consignment){.value = result, .destination = TO_STACK, .place = i});
            continue;
        }
        cutter->marks[result->id].is_wanted_on_host |= heir->sets_shape;
        provide(cutting, last, result, NULL);
        if (is_carried)
            give_slot(cutter, block->parameters[2 * first + i]);
    }
}

/* `user` is NULL for the workload's own block. */
static struct cutting cut_block(struct cutter *cutter, const struct graph_block *block,
                                const struct operation *user) {
    const struct graph *graph = cutter->graph;
    struct graph_value **results = user ? block->results : graph->results;
    size_t result_count = user ? block->result_count : graph->output_count, last = 0;
    for (size_t i = 0; i < result_count; i++)
        last = MAX(last, knowledge_level(&cutter->knowledge, block, results[i]));
    struct cutting cutting = {.cutter = cutter,
                              .block = block,
                              .levels = NEW_ARRAY(cutter->arena, struct level, last + 1),
                              .script = NEW(cutter->arena, struct script)};
    for (size_t i = 0; i < block->operation_count; i++) {
        const struct operation *operation = block->operations[i];
        const struct operation_facts *facts = &cutter->knowledge.operations[operation->id];
        struct level *level = &cutting.levels[MIN(facts->level, last)];
        if (facts->is_scripted)
            APPEND(cutter->arena, level->scripted, level->scripted_count, operation);
    }
    if (user)
        ask_for_results(&cutting, user, last);
    for (size_t i = 0; !user && i < result_count; i++)
        deliver(&cutting, last,
                (struct consignment){.value = results[i], .destination = TO_CLIENT, .place = i});

    for (size_t number = last + 1; number-- > 0;) {
        const struct level *level = &cutting.levels[number];
        for (size_t i = level->scripted_count; i-- > 0;)
            cut_operation(&cutting, number, level->scripted[i]);
        if (level->consignment_count > 0)
            cut_stage(&cutting, number);
    }
    struct script *script = cutting.script;
    for (size_t i = 0; i < script->act_count / 2; i++) {
        struct act late = script->acts[i];
        script->acts[i] = script->acts[script->act_count - 1 - i];
        script->acts[script->act_count - 1 - i] = late;
    }
    return cutting;
}

static void cut(void *context) {
    struct graph *graph = context;
    struct cutter cutter = {
        .arena = graph->arena, .graph = graph, .knowledge = knowledge_gather(graph)};
    if (!cutter.knowledge.needs_script)
        return;
    cutter.marks = NEW_ARRAY(graph->arena, struct marks, graph->value_count);
    cutter.operation_marks = NEW_ARRAY(graph->arena, size_t, 2 * graph->operation_count);
    graph->slot_count = 1;
    graph->script = cut_block(&cutter, graph->body, NULL).script;
}

bool graph_cut(struct graph *graph, struct gpufuse_error *error) {
    return arena_run(graph->arena, cut, graph, error);
}

bool script_first_stage(const struct graph *graph, size_t *stage, struct gpufuse_error *error) {
    const struct act *first = graph->script->acts;
    *stage = first->stage;
    if (!first->operation)
        return true;
    error_set(error, GPUFUSE_ERROR_INVALID,
              "what follows depends on the job, so a daemon must be given inputs to run it on");
    operation_blame(first->operation, error);
    return false;
}
