#include "client/provider/claim.h"

#include "client/import/files.h"
#include "client/provider/excerpt.h"
#include "proto/buffer.h"

enum { MOST_REASONS = 6 };

struct stretch {
    size_t first, count;
};

struct claim {
    struct link *link;
    struct outline *outline;
    struct outline_node **nodes; /* those that may be ours */
    size_t node_count;
    struct buffer accepted; /* stretches of `nodes` that have passed a trial */
    bool has_learnt;        /* something about a node, since the rounds were numbered */
};

static bool node_is_ours(const struct outline_node *node) {
    return !node->obstacle && !node->is_assigned;
}

static bool stretch_try(struct claim *claim, struct stretch stretch, struct gpufuse_error *error) {
    struct excerpt excerpt = {.outline = claim->outline,
                              .nodes = claim->nodes + stretch.first,
                              .node_count = stretch.count,
                              .is_trial = true};
    struct gpufuse_workload *workload = excerpt_load(&excerpt, claim->link, error);
    bool loaded = workload != NULL;
    gpufuse_workload_free(workload);
    return loaded;
}

static bool error_is_refusal(const struct gpufuse_error *error) {
    return error->code == GPUFUSE_ERROR_UNSUPPORTED || error->code == GPUFUSE_ERROR_INVALID ||
           error->code == GPUFUSE_ERROR_LIMIT;
}

/* Accepts the stretch, or as much of it as halving finds. */
static bool stretch_sift(struct claim *claim, struct stretch stretch, struct gpufuse_error *error) {
    if (stretch.count == 0)
        return true;
    if (stretch_try(claim, stretch, error))
        return buffer_append(&claim->accepted, &stretch, sizeof stretch) ||
               error_out_of_memory(error);
    if (!error_is_refusal(error))
        return false;
    size_t half = stretch.count / 2;
    if (half > 0)
        return stretch_sift(claim, (struct stretch){stretch.first, half}, error) &&
               stretch_sift(claim, (struct stretch){stretch.first + half, stretch.count - half},
                            error);
    struct outline_node *node = claim->nodes[stretch.first];
    claim->has_learnt = true;
    if (!node->needs_weights) {
        node->needs_weights = true;
        return stretch_sift(claim, stretch, error);
    }
    node->obstacle =
        zone_copy_text(&claim->outline->zone, error->message, strlen(error->message), error);
    return node->obstacle != NULL;
}

/* A node's round is the most times that a path to it passes from our nodes to others'. No path
 * leaves one round of ours and returns to it, so each can be a partition; and there can be no
 * fewer. Returns how many there are. */
static size_t rounds_number(const struct outline *outline) {
    size_t count = 0;
    for (size_t i = 0; i < outline->node_count; i++) {
        struct outline_node *node = outline->nodes[i];
        node->round = 0;
        for (size_t j = 0; j < node->read_count; j++) {
            const struct outline_node *from = node->reads[j]->producer;
            size_t round = from ? from->round + (node_is_ours(from) && !node_is_ours(node)) : 0;
            node->round = round > node->round ? round : node->round;
        }
        count = node->round >= count ? node->round + 1 : count;
    }
    return count;
}

static bool claim_by_rounds(struct claim *claim, struct gpufuse_error *error) {
    const struct outline *outline = claim->outline;
    claim->node_count = claim->accepted.size = 0;
    for (size_t round = 0, count = rounds_number(outline); round < count; round++) {
        size_t first = claim->node_count;
        for (size_t i = 0; i < outline->node_count; i++)
            if (node_is_ours(outline->nodes[i]) && outline->nodes[i]->round == round)
                claim->nodes[claim->node_count++] = outline->nodes[i];
        if (!stretch_sift(claim, (struct stretch){first, claim->node_count - first}, error))
            return false;
    }
    return true;
}

/* An obstacle changes the rounds, and what was halved on the way to it may join again. */
static bool claim_settle(void *context, struct gpufuse_error *error) {
    struct claim *claim = context;
    do {
        claim->has_learnt = false;
        if (!claim_by_rounds(claim, error))
            return false;
    } while (claim->has_learnt);
    return true;
}

static bool claim_declare(const struct host *host, const struct claim *claim,
                          OrtEpGraphSupportInfo *support, struct gpufuse_error *error) {
    const OrtNodeFusionOptions options = {.ort_version_supported = HOST_VERSION};
    const OrtNode **sources =
        zone_allocate(&claim->outline->zone, claim->node_count * sizeof(void *), error);
    for (size_t i = 0; sources && i < claim->node_count; i++)
        sources[i] = claim->nodes[i]->source;
    const struct stretch *stretches = (const struct stretch *)claim->accepted.data;
    bool done = sources != NULL;
    for (size_t i = 0; done && i < claim->accepted.size / sizeof *stretches; i++)
        done = HOST_CALL(host, error, GetEpApi()->EpGraphSupportInfo_AddNodesToFuse, support,
                         sources + stretches[i].first, stretches[i].count, &options);
    return done;
}

/* One reason for each type of operator. */
static void claim_report(const struct host *host, const struct claim *claim) {
    const char *types[MOST_REASONS];
    char reasons[MOST_REASONS * 256] = "";
    size_t type_count = 0, left = 0, length = 0;
    for (size_t i = 0; i < claim->outline->node_count; i++) {
        const struct outline_node *node = claim->outline->nodes[i];
        if (node->is_assigned || !node->obstacle)
            continue;
        left++;
        size_t known = 0;
        while (known < type_count && strcmp(types[known], node->message.op_type) != 0)
            known++;
        if (known < type_count || type_count == MOST_REASONS)
            continue;
        types[type_count++] = node->message.op_type;
        length += (size_t)snprintf(reasons + length, sizeof reasons - length,
                                   "; not %.40s (%.200s)", node->message.op_type, node->obstacle);
    }
    size_t jobs = claim->accepted.size / sizeof(struct stretch);
    host_say(host, left ? ORT_LOGGING_LEVEL_WARNING : ORT_LOGGING_LEVEL_INFO,
             "gpufuse takes %zu of %zu nodes, as %zu job%s%s", claim->node_count,
             claim->node_count + left, jobs, jobs == 1 ? "" : "s", reasons);
}

/* Takes the outline, which may be the NULL of a failure. */
static bool claim_make(struct claim *claim, struct outline *outline, struct gpufuse_error *error) {
    claim->outline = outline;
    return outline &&
           (claim->nodes =
                zone_allocate(&outline->zone, outline->node_count * sizeof(void *), error)) &&
           link_use(claim->link, claim_settle, claim, error);
}

static void claim_free(struct claim *claim) {
    buffer_free(&claim->accepted);
    outline_free(claim->outline);
}

/* The runtime offers a subgraph before the node that has it, which we can take only if it is left
 * whole. And it cannot expand a SequenceMap whose body has a fused node. */
static bool body_is_left_whole(const struct host *host, struct link *link, const OrtGraph *body,
                               const OrtNode *parent) {
    struct gpufuse_error error;
    struct claim claim = {.link = link};
    bool whole = claim_make(&claim, outline_read_node(host, parent, body, &error), &error) &&
                 (claim.node_count == 1 ||
                  strcmp(claim.outline->nodes[0]->message.op_type, "SequenceMap") == 0);
    claim_free(&claim);
    return whole;
}

bool graph_claim(const struct host *host, struct link *link, const OrtGraph *graph,
                 OrtEpGraphSupportInfo *support, struct gpufuse_error *error) {
    const OrtNode *parent = NULL;
    if (!HOST_CALL(host, error, Graph_GetParentNode, graph, &parent))
        return false;
    if (parent && body_is_left_whole(host, link, graph, parent))
        return true;
    struct claim claim = {.link = link};
    bool done = true;
    if (!claim_make(&claim, outline_read(host, graph, error), error)) {
        host_say(host, ORT_LOGGING_LEVEL_WARNING, "gpufuse takes no nodes: %s", error->message);
    } else if (parent || !claim.outline->captures) { /* 1.23 does not show a subgraph's parent */
        claim_report(host, &claim);
        done = claim_declare(host, &claim, support, error);
    }
    claim_free(&claim);
    return done;
}
