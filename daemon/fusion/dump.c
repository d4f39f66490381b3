/* The state of planning as text, for `explain --passes`: the nodes that the outputs need, and then
 * whatever groups, buffers and units there are so far. %3 is a node, g1 a group and b2 a buffer.
 * n1 is a number that differs between jobs. Ports go by number, and tables keep their elements to
 * themselves. */
#include "daemon/fusion/planner.h"

#include <inttypes.h>

struct dump {
    struct planner *planner;
    struct text text;
    struct map names; /* of unknowns */
};

#define SAY(dump, ...) text_print((dump)->planner->arena, &(dump)->text, __VA_ARGS__)

static const char *const primitive_names[] = {
    [NODE_INPUT] = "input",
    [NODE_CONSTANT] = "constant",
    [NODE_TABLE] = "table",
    [NODE_LITERAL] = "literal",
    [NODE_IOTA] = "iota",
    [NODE_STORE] = "store",
    [NODE_VIEW] = "view",
    [NODE_PAD] = "pad",
    [NODE_CONCAT] = "concat",
    [NODE_GATHER] = "gather",
    [NODE_WINDOW] = "window",
    [NODE_REDUCE] = "reduce",
    [NODE_SCAN] = "scan",
    [NODE_CONTRACTION] = "contraction",
    [NODE_ATTENTION] = "attention",
    [NODE_PRODUCTS] = "products",
    [NODE_SEARCH] = "search",
    [NODE_STRETCH] = "stretch",
    [NODE_SORT] = "sort",
    [NODE_TALLY] = "tally",
    [NODE_RECURRENCE] = "recurrence",
    [NODE_FOURIER] = "fourier",
    [NODE_SEED] = "seed",
    [NODE_UNPACK] = "unpack",
};

static const char *const role_names[] = {
    [BUFFER_INPUT] = "input", [BUFFER_OUTPUT] = "output",     [BUFFER_CONSTANT] = "constant",
    [BUFFER_TABLE] = "table", [BUFFER_PREPARED] = "prepared", [BUFFER_AUXILIARY] = "auxiliary",
};

static const char *name_unknown(void *context, struct size unknown) {
    struct dump *dump = context;
    struct arena *arena = dump->planner->arena;
    void **name = map_slot(arena, &dump->names, &unknown, sizeof unknown);
    if (!*name)
        *name = (void *)arena_print(arena, "n%zu", dump->names.count);
    return *name;
}

static const char *text_of(struct dump *dump, struct size size) {
    return size_text(dump->planner->arena, size, name_unknown, dump);
}

/* Each axis is extent:stride. */
static void say_layout(struct dump *dump, const char *label, const struct layout *layout) {
    SAY(dump, " %s[", label);
    for (int i = 0; i < layout->shape.rank; i++)
        SAY(dump, "%s%s:%s", i ? ", " : "", text_of(dump, layout->shape.dims[i]),
            text_of(dump, layout->strides[i]));
    SAY(dump, "]");
    if (!SAME(layout->offset, 0))
        SAY(dump, "+%s", text_of(dump, layout->offset));
}

static void say_details(struct dump *dump, const struct node *node) {
    struct arena *arena = dump->planner->arena;
    switch (node->primitive) {
    case NODE_INPUT:
    case NODE_CONSTANT:
        SAY(dump, " %zu", node->port);
        break;
    case NODE_LITERAL:
        if (node->sizes)
            SAY(dump, " %s", text_of(dump, *node->sizes));
        else
            SAY(dump, " %.9g", element_real(node->dtype, node->value));
        break;
    case NODE_VIEW:
        say_layout(dump, "", node->layout);
        break;
    case NODE_PAD:
        SAY(dump, " %s at %s of %s", shape_text(arena, node->padding->source),
            shape_text(arena, node->padding->before), shape_text(arena, node->padding->padded));
        break;
    case NODE_CONCAT:
        SAY(dump, " by %s and %s", text_of(dump, node->concatenation->left),
            text_of(dump, node->concatenation->right));
        break;
    case NODE_GATHER:
    case NODE_SEARCH:
    case NODE_STRETCH:
        SAY(dump, " along [%s:%s]", text_of(dump, node->gathering->length),
            text_of(dump, node->gathering->stride));
        break;
    case NODE_WINDOW:
        SAY(dump, " by %s of %" PRId64 " taps", scalar_rules[node->scalar].name,
            node->window->taps);
        break;
    case NODE_REDUCE:
    case NODE_SCAN:
        SAY(dump, " by %s", scalar_rules[node->scalar].name);
        say_layout(dump, "along ", &node->reduction->columns);
        SAY(dump, "%s%s", node->reduction->exclusive ? " exclusive" : "",
            node->reduction->reverse ? " reverse" : "");
        break;
    case NODE_CONTRACTION:
    case NODE_ATTENTION:
        SAY(dump, " batch=%s m=%s n=%s k=%s", text_of(dump, node->contraction->batch),
            text_of(dump, node->contraction->m), text_of(dump, node->contraction->n),
            text_of(dump, node->contraction->k));
        break;
    default:
        break;
    }
}

static void say_node(struct dump *dump, const struct node *node) {
    const struct placement *placement = placement_of(dump->planner, node);
    SAY(dump, "%%%zu: %s[%s] = %s", node->id, dtype_name(node->dtype), text_of(dump, node->count),
        node->primitive == NODE_SCALAR ? scalar_rules[node->scalar].name
                                       : primitive_names[node->primitive]);
    for (int i = 0; i < node->operand_count; i++)
        SAY(dump, "%s %%%zu", i ? "," : "", node->operands[i]->id);
    say_details(dump, node);
    if (node->origin && !node_is_leaf(node))
        SAY(dump, "  ; %s", node->origin->rule->name);
    if (placement->cut)
        SAY(dump, "  ; cut");
    if (placement->home)
        SAY(dump, "  ; in g%zu", placement->home->id);
    if (placement->buffer != NO_BUFFER)
        SAY(dump, "  ; at b%zu", placement->buffer);
    for (size_t i = 0; i < placement->output_count; i++)
        SAY(dump, "  ; output %zu", placement->outputs[i]);
    SAY(dump, "\n");
}

static void say_group(struct dump *dump, const struct group *group) {
    if (group->prologue)
        say_group(dump, group->prologue);
    SAY(dump, "g%zu: %s, %s stage", group->id, traits_of(group->kind)->name,
        group->stage == STAGE_RUN ? "run" : "prepare");
    if (group->anchor)
        SAY(dump, ", anchor %%%zu", group->anchor->id);
    if (group->sibling)
        SAY(dump, ", shares its kernel with g%zu", group->sibling->id);
    if (group->prologue)
        SAY(dump, ", begins with g%zu", group->prologue->id);
    SAY(dump, "%s", group->in_place ? ", in place" : "");
    for (size_t i = group->load_count; i-- > 0;)
        SAY(dump, "%s %%%zu", i + 1 == group->load_count ? "\n    loads" : "",
            group->loads[i].node->id);
    for (size_t i = group->node_count; i-- > 0;)
        SAY(dump, "%s %%%zu", i + 1 == group->node_count ? "\n    computes" : "",
            group->nodes[i]->id);
    for (size_t i = 0; i < group->sink_count; i++)
        SAY(dump, "\n    stores %%%zu to b%zu", group->sinks[i].node->id, group->sinks[i].buffer);
    if (group->ended)
        SAY(dump, "\n    ended: %s", group->ended);
    SAY(dump, "\n");
}

static void say_buffer(struct dump *dump, size_t index) {
    const struct plan *plan = dump->planner->plan;
    const struct plan_buffer *buffer = &plan->buffers[index];
    SAY(dump, "b%zu: %s[%s] %s", index, dtype_name(buffer->dtype), text_of(dump, buffer->count),
        role_names[buffer->role]);
    if (buffer->role <= BUFFER_CONSTANT)
        SAY(dump, " %zu", buffer->port);
    if (buffer->layout)
        say_layout(dump, "", buffer->layout);
    if (buffer->role == BUFFER_AUXILIARY && !SAME(plan->arena_bytes, 0))
        SAY(dump, " at byte %s", text_of(dump, buffer->arena_offset));
    SAY(dump, "\n");
}

static void say_unit(struct dump *dump, size_t index) {
    const struct unit *unit = &dump->planner->plan->units[index];
    SAY(dump, "unit %zu: g%zu", index, unit->group->id);
    for (size_t i = 0; i < unit->access_count; i++)
        SAY(dump, ", %s b%zu", unit->accesses[i].writes ? "writes" : "reads",
            unit->accesses[i].buffer);
    SAY(dump, "\n");
}

const char *planner_dump(struct planner *planner) {
    struct dump dump = {.planner = planner};
    for (size_t id = 0; id < planner->builder.node_count; id++)
        if (planner->placements[id].needed)
            say_node(&dump, planner->builder.nodes[id]);
    for (size_t i = 0; i < planner->group_count; i++)
        for (const struct group *group = planner->groups[i]; group; group = group->sibling)
            say_group(&dump, group);
    for (size_t i = 0; i < planner->plan->buffer_count; i++)
        say_buffer(&dump, i);
    for (size_t i = 0; i < planner->plan->unit_count; i++)
        say_unit(&dump, i);
    return text_string(&dump.text);
}
