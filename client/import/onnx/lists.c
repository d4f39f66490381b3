#include "client/import/onnx/lists.h"

#include "client/import/onnx/tensor.h"
#include "proto/dtype.h"

void onnx_lists_note(struct translation *translation, const Onnx__NodeProto *node) {
    if (strcmp(text_or_empty(node->op_type), "ConcatFromSequence") != 0)
        return;
    struct list_joining joining = {.is_known = true};
    for (size_t i = 0; i < node->n_attribute; i++) {
        const char *name = text_or_empty(node->attribute[i]->name);
        if (strcmp(name, "axis") == 0)
            joining.axis = node->attribute[i]->i;
        else if (strcmp(name, "new_axis") == 0)
            joining.stacks = node->attribute[i]->i != 0;
    }
    struct list_joining *all = &translation->joining;
    if (all->is_known && (all->axis != joining.axis || all->stacks != joining.stacks))
        translation_lack(translation, "sequences that are concatenated in different ways");
    *all = joining;
}

static json_t *along(json_int_t axis) {
    return json_pack("{s:I}", "axis", axis);
}

static void finish(struct onnx_node *node, json_t *result) {
    translation_append(
        node->translation, node->translation->ops,
        json_pack("{s:s, s:[O], s:O}", "op", "Identity", "in", result, "out", node->out));
}

static json_t *split_of(const struct onnx_node *node) {
    const char *name = json_string_value(onnx_operand(node, 0));
    return name ? json_object_get(node->translation->splits, name) : NULL;
}

static bool suits(const struct onnx_node *node, bool holds) {
    if (!holds)
        translation_lack(node->translation, "operator %s", node->type);
    return holds;
}

/* Lists that are built up */

static bool can_build(const struct onnx_node *node) {
    return suits(node, node->translation->joining.is_known && !split_of(node));
}

static json_t *piece_of(const struct onnx_node *node, size_t operand) {
    const struct list_joining *joining = &node->translation->joining;
    json_t *x = onnx_operand(node, operand);
    return joining->stacks
               ? onnx_emit(node, "Unsqueeze", NULL, "[O[I]]", x, (json_int_t)joining->axis)
               : x;
}

static void rewrite_empty(struct onnx_node *node) {
    json_int_t type = onnx_attribute_take(node, "dtype", ONNX__TENSOR_PROTO__DATA_TYPE__FLOAT);
    enum gpufuse_dtype dtype;
    if (can_build(node) && onnx_dtype(node->translation, (int32_t)type, &dtype))
        finish(node, onnx_emit(node, "Identity", NULL, "[{s:s, s:[i], s:[]}]", "dtype",
                               dtype_name(dtype), "shape", 0, "data"));
}

static void rewrite_construct(struct onnx_node *node) {
    if (!can_build(node))
        return;
    json_t *pieces = json_array();
    for (size_t i = 0; i < json_array_size(node->in); i++)
        translation_append(node->translation, pieces, json_incref(piece_of(node, i)));
    finish(node, onnx_emit(node, "Concat", along(node->translation->joining.axis), "o", pieces));
}

/* Takes `ops`. Returns a new reference to its name. */
static json_t *branch_add(struct translation *translation, json_t *ops, json_t *result) {
    json_t *name = json_sprintf("insertion %zu", json_array_size(translation->subgraphs));
    translation_append(translation, translation->subgraphs,
                       json_pack("{s:O, s:o, s:[O]}", "name", name, "ops", ops, "outputs", result));
    return name;
}

static void rewrite_insert(struct onnx_node *node) {
    struct translation *translation = node->translation;
    if (!can_build(node) || !suits(node, !onnx_operand(node, 2)))
        return;
    json_t *list = onnx_operand(node, 0), *piece = piece_of(node, 1);
    json_t *rank =
        onnx_emit(node, "Size", NULL, "[O]", onnx_emit(node, "Shape", NULL, "[O]", list));
    json_t *is_flat = onnx_emit(node, "Equal", NULL, "[Oi]", rank, 1);
    json_t *has_none =
        onnx_emit(node, "Equal", NULL, "[Oi]", onnx_emit(node, "Size", NULL, "[O]", list), 0);
    json_t *is_empty = onnx_emit(node, "And", NULL, "[OO]", is_flat, has_none);

    json_t *around = translation->ops, *joining = translation->ops = json_array();
    json_t *longer =
        onnx_emit(node, "Concat", along(translation->joining.axis), "[OO]", list, piece);
    translation->ops = around;
    json_t *first = branch_add(translation, json_array(), piece);
    json_t *later = branch_add(translation, joining, longer);
    finish(node, onnx_emit(node, "If",
                           json_pack("{s:o, s:o}", "then_branch", first, "else_branch", later),
                           "[O]", is_empty));
}

static void rewrite_concat(struct onnx_node *node) {
    if (can_build(node))
        finish(node, onnx_operand(node, 0));
}

/* Lists that are split off */

/* A single length stands for as many as cover the axis; a list of them is what it is. */
static json_t *piece_lengths(struct onnx_node *node, json_t *extent, json_t *given) {
    json_t *lengths = onnx_emit(node, "Reshape", NULL, "[O[i]]",
                                onnx_emit(node, "CastLike", NULL, "[OO]", given, extent), -1);
    json_t *rank =
        onnx_emit(node, "Size", NULL, "[O]", onnx_emit(node, "Shape", NULL, "[O]", given));
    json_t *is_single = onnx_emit(node, "Equal", NULL, "[Oi]", rank, 0);
    json_t *listed = onnx_emit(node, "Shape", NULL, "[O]", lengths);

    struct translation *translation = node->translation;
    json_t *around = translation->ops, *covering = translation->ops = json_array();
    json_t *sum = onnx_emit(node, "Add", NULL, "[OO]", extent, lengths);
    json_t *count =
        onnx_emit(node, "Div", NULL, "[OO]", onnx_emit(node, "Sub", NULL, "[Oi]", sum, 1), lengths);
    translation->ops = around;
    json_t *single = branch_add(translation, covering, count);
    json_t *several = branch_add(translation, json_array(), listed);
    count = onnx_emit(node, "If",
                      json_pack("{s:o, s:o}", "then_branch", single, "else_branch", several), "[O]",
                      is_single);
    return onnx_emit(node, "Expand", NULL, "[OO]", lengths, count);
}

static void rewrite_split(struct onnx_node *node) {
    json_int_t axis = onnx_attribute_take(node, "axis", 0);
    json_t *x = onnx_emit(node, "Identity", NULL, "[O]", onnx_operand(node, 0));
    json_t *count =
        onnx_emit(node, "Gather", NULL, "[OI]", onnx_emit(node, "Shape", NULL, "[O]", x), axis);
    json_t *starts = NULL, *ends = NULL;
    if (onnx_operand(node, 1)) {
        json_t *lengths = piece_lengths(node, count, onnx_operand(node, 1));
        count = onnx_emit(node, "Size", NULL, "[O]", lengths);
        ends = onnx_emit(node, "CumSum", NULL, "[Oi]", lengths, 0);
        starts = onnx_emit(node, "Sub", NULL, "[OO]", ends, lengths);
    }
    translation_set(node->translation, node->translation->splits,
                    json_string_value(json_array_get(node->out, 0)),
                    json_pack("{s:O, s:I, s:b, s:O, s:O*, s:O*}", "whole", x, "axis", axis,
                              "keeps_axis", onnx_attribute_take(node, "keepdims", 1) != 0, "count",
                              count, "starts", starts, "ends", ends));
}

static void rewrite_at(struct onnx_node *node) {
    json_t *split = split_of(node), *place = onnx_operand(node, 1);
    if (!suits(node, split != NULL))
        return;
    json_t *x = json_object_get(split, "whole"), *ends = json_object_get(split, "ends");
    json_int_t axis = json_integer_value(json_object_get(split, "axis"));
    bool keeps_axis = ends || json_is_true(json_object_get(split, "keeps_axis"));
    place = onnx_emit(node, "Reshape", NULL, keeps_axis ? "[O[i]]" : "[O[]]", place, 1);
    if (!ends) {
        finish(node, onnx_emit(node, "Gather", along(axis), "[OO]", x, place));
        return;
    }
    json_t *start =
        onnx_emit(node, "Gather", NULL, "[OO]", json_object_get(split, "starts"), place);
    json_t *end = onnx_emit(node, "Gather", NULL, "[OO]", ends, place);
    finish(node, onnx_emit(node, "Slice", NULL, "[OOO[I]]", x, start, end, axis));
}

static void rewrite_length(struct onnx_node *node) {
    if (suits(node, split_of(node) != NULL))
        finish(node, json_object_get(split_of(node), "count"));
}

list_rewrite *onnx_list_rewrite(const char *type) {
    static const struct {
        const char *type;
        list_rewrite *rewrite;
    } rewrites[] = {
        {"SequenceEmpty", rewrite_empty},   {"SequenceConstruct", rewrite_construct},
        {"SequenceInsert", rewrite_insert}, {"ConcatFromSequence", rewrite_concat},
        {"SplitToSequence", rewrite_split}, {"SequenceAt", rewrite_at},
        {"SequenceLength", rewrite_length},
    };
    for (size_t i = 0; i < sizeof rewrites / sizeof *rewrites; i++)
        if (strcmp(type, rewrites[i].type) == 0)
            return rewrites[i].rewrite;
    return NULL;
}
