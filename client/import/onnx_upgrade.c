/* How each operator has changed between opsets, as a table of rules that rewrite it to opset 23.
 *
 * Most changes added an attribute, an input or a type, and need no rule: old nodes mean what they
 * did, and the daemon refuses by name what came after opset 23. Where a rule needs a rank or a
 * dimension, it asks with Shape operators, which the compiler folds away. */
#include "client/import/onnx.h"

#include "proto/dtype.h"

#include <limits.h>

/* ---- Tools of the rules. The json_t that they return is borrowed. ---- */

static json_t *operand(const struct node *node, size_t index) {
    return json_array_get(node->in, index);
}

static void operand_set(struct node *node, size_t index, json_t *value) {
    while (json_array_size(node->in) <= index && json_array_append(node->in, json_null()) == 0)
        continue;
    node->translation->broken |= json_array_set(node->in, index, value) != 0;
}

/* A member of what is known of an input or a constant: "shape", or "data" if it is inline. */
static json_t *operand_known(const struct node *node, size_t index, const char *member) {
    const char *name = json_string_value(operand(node, index));
    return json_object_get(json_object_get(node->translation->known, name), member);
}

static json_t *attribute(const struct node *node, const char *name) {
    return json_object_get(node->attributes, name);
}

static json_int_t attribute_take(struct node *node, const char *name, json_int_t fallback) {
    json_int_t value = attribute(node, name) ? json_integer_value(attribute(node, name)) : fallback;
    json_object_del(node->attributes, name);
    return value;
}

static void attribute_set(struct node *node, const char *name, json_t *value) {
    translation_set(node->translation, node->attributes, name, value);
}

static json_t *temporary_name(struct translation *translation) {
    return json_sprintf("gpufuse:%zu", translation->temporary_count++);
}

/* Appends an operator, and returns the name of its result. It takes `attributes`, which may be
 * NULL; the operands are a list in the format of json_pack. */
static json_t *emit(const struct node *node, const char *type, json_t *attributes,
                    const char *format, ...) {
    struct translation *translation = node->translation;
    va_list arguments;
    va_start(arguments, format);
    json_t *operands = json_vpack_ex(NULL, 0, format, arguments);
    va_end(arguments);
    json_t *result = temporary_name(translation);
    translation_append(translation, translation->ops,
                       json_pack("{s:s, s:o, s:[o], s:o*}", "op", type, "in", operands, "out",
                                 result, "attrs", attributes));
    return translation->broken ? NULL : result;
}

static json_t *with(const char *name, json_int_t value) {
    return json_pack("{s:I}", name, value);
}

/* Appends the node as it stands, but with its last result going to a temporary, and turns `node`
 * into an operator of `type` that computes that result from the temporary and `other`. */
static void node_follow_with(struct node *node, const char *type, json_t *other) {
    struct translation *translation = node->translation;
    json_t *first = json_deep_copy(node->operation);
    json_t *temporary = temporary_name(translation);
    translation->broken |= json_array_set(json_object_get(first, "out"),
                                          json_array_size(node->out) - 1, temporary) != 0;
    translation_append(translation, translation->ops, first);

    json_t *operands = json_pack("[oO]", temporary, other);
    json_array_clear(node->in);
    translation->broken |= json_array_extend(node->in, operands) != 0;
    json_decref(operands);
    while (json_array_size(node->out) > 1)
        json_array_remove(node->out, 0);
    json_object_clear(node->attributes);
    translation_set(translation, node->operation, "op", json_string(type));
}

/* ---- The rules. ---- */

/* Attributes that became operands, in order from the second. */
static void move_to_operands(struct node *node) {
    const char *const *names = node->words;
    for (size_t i = 0; names[i]; i++) {
        json_t *value = attribute(node, names[i]);
        if (json_is_string(value)) /* "inf", which as an operand would be a name */
            value = emit(node, "CastLike", NULL, "[{s:s, s:[], s:[O]} O]", "dtype", "f32", "shape",
                         "data", value, operand(node, 0));
        if (value && !(json_is_array(value) && json_array_size(value) == 0))
            operand_set(node, i + 1, value);
        json_object_del(node->attributes, names[i]);
    }
}

/* Attributes with no effect at inference, or on the types that we have. */
static void drop(struct node *node) {
    const char *const *names = node->words;
    for (size_t i = 0; names[i]; i++)
        json_object_del(node->attributes, names[i]);
}

/* Attributes that hold a type's number, where 0 means none. */
static void name_types(struct node *node) {
    const char *const *names = node->words;
    for (size_t i = 0; names[i]; i++) {
        enum gpufuse_dtype dtype;
        json_int_t type = attribute_take(node, names[i], 0);
        if (type != 0 && onnx_dtype(node->translation, type, &dtype))
            attribute_set(node, names[i], json_string(dtype_name(dtype)));
    }
}

/* Our arithmetic is at least f32, so asking for that, or for less, changes nothing. */
static void drop_working_type(struct node *node) {
    const char *const *names = node->words;
    if (attribute_take(node, names[0], 0) == ONNX__TENSOR_PROTO__DATA_TYPE__DOUBLE)
        translation_lack(node->translation, "%s f64 of %s", names[0], node->type);
}

/* Later attributes, in pairs with the JSON of the value that means what opset 23 did. */
static void drop_defaults(struct node *node) {
    const char *const *pairs = node->words;
    for (size_t i = 0; pairs[i]; i += 2) {
        json_t *fallback = json_loads(pairs[i + 1], JSON_DECODE_ANY, NULL);
        if (attribute(node, pairs[i]) && !json_equal(attribute(node, pairs[i]), fallback))
            translation_lack(node->translation, "attribute %s of %s", pairs[i], node->type);
        json_object_del(node->attributes, pairs[i]);
        json_decref(fallback);
    }
}

/* Gives the second operand trailing axes of size 1, so that it lines up with the first at `axis`.
 */
static void operand_align(struct node *node, json_int_t axis) {
    json_t *tail = emit(node, "Shape", with("start", axis), "[O]", operand(node, 0));
    json_t *rank = emit(node, "Shape", NULL, "[O]", tail);
    json_t *own = emit(node, "Shape", NULL, "[O]", operand(node, 1));
    json_t *padded =
        emit(node, "Concat", with("axis", 0), "[O[iiiiiiii]]", own, 1, 1, 1, 1, 1, 1, 1, 1);
    json_t *shape = emit(node, "Slice", NULL, "[O[i]O]", padded, 0, rank);
    operand_set(node, 1,
                emit(node, "Reshape", with("allowzero", 1), "[OO]", operand(node, 1), shape));
}

static void broadcast_at_axis(struct node *node) {
    if (attribute_take(node, "broadcast", 0) && attribute(node, "axis"))
        operand_align(node, json_integer_value(attribute(node, "axis")));
    json_object_del(node->attributes, "axis");
}

static void slope_by_channel(struct node *node) {
    json_t *shape = operand_known(node, 1, "shape");
    if (!shape || json_array_size(shape) == 1)
        operand_align(node, 1);
}

static void require_inference(struct node *node) {
    bool training = node->translation->opset < 7 && !attribute_take(node, "is_test", 0);
    if (training || (strcmp(node->type, "Dropout") != 0 && json_array_size(node->out) > 1))
        translation_lack(node->translation, "training with %s of opset %d", node->type,
                         (int)node->translation->opset);
}

/* The mask had the type of the data. */
static void cast_mask(struct node *node) {
    if (json_array_size(node->out) == 2)
        node_follow_with(node, "CastLike", operand(node, 0));
}

static void count_outputs(struct node *node) {
    if (!operand(node, 1) || json_is_null(operand(node, 1)))
        attribute_set(node, "num_outputs", json_integer((json_int_t)json_array_size(node->out)));
}

/* Softmax was taken over all the axes from `axis` on. Where that is only the last, both reshapes
 * are identities, so the result fuses as the newer operator does. */
static void soften_trailing_axes(struct node *node) {
    json_int_t axis = attribute_take(node, "axis", 1);
    if (axis == -1)
        return;
    json_t *whole = emit(node, "Shape", NULL, "[O]", operand(node, 0));
    json_t *head = emit(node, "Shape", with("end", axis), "[O]", operand(node, 0));
    json_t *matrix = emit(node, "Flatten", with("axis", axis), "[O]", operand(node, 0));
    json_t *row = emit(node, "Shape", with("start", 1), "[O]", matrix);
    json_t *shape = emit(node, "Concat", with("axis", 0), "[OO]", head, row);
    operand_set(node, 0,
                emit(node, "Reshape", with("allowzero", 1), "[OO]", operand(node, 0), shape));
    node_follow_with(node, "Reshape", whole);
    attribute_set(node, "allowzero", json_integer(1));
}

/* The first Resize took the nearest pixel from below when enlarging, and from above when shrinking.
 * The newer one has a single mode for all axes, so the scales must be known, and agree. */
static const char *nearest_mode_of_scales(struct node *node) {
    json_t *scales = operand_known(node, 1, "data");
    bool enlarges = !scales;
    bool shrinks = !scales;
    for (size_t i = 0; i < json_array_size(scales); i++) {
        enlarges |= json_number_value(json_array_get(scales, i)) > 1;
        shrinks |= json_number_value(json_array_get(scales, i)) < 1;
    }
    if (enlarges && shrinks)
        translation_lack(node->translation,
                         "nearest Resize of opset 10 with unknown or mixed scales");
    return shrinks ? "ceil" : "floor";
}

static void resize_asymmetrically(struct node *node) {
    const char *mode = json_string_value(attribute(node, "mode"));
    if (!mode || strcmp(mode, "nearest") == 0)
        attribute_set(node, "nearest_mode",
                      json_string(strcmp(node->type, "Upsample") == 0
                                      ? "floor"
                                      : nearest_mode_of_scales(node)));
    attribute_set(node, "coordinate_transformation_mode", json_string("asymmetric"));
    translation_set(node->translation, node->operation, "op", json_string("Resize"));
    node->translation->broken |= json_array_insert(node->in, 1, json_null()) != 0;
}

/* ONNX's vectors for the older opsets contradict its text on whether a fractional size is rounded
 * before corners are aligned. Only the daemon will know the size. */
static void require_whole_sizes(struct node *node) {
    const char *mode = json_string_value(attribute(node, "coordinate_transformation_mode"));
    if (mode && strcmp(mode, "align_corners") == 0)
        attribute_set(node, "whole_sizes", json_integer(1));
}

/* Exporters write an empty tensor for a `roi` or `scales` that they mean to leave out. */
static void skip_empty_operands(struct node *node) {
    for (size_t i = 1; i < json_array_size(node->in); i++) {
        json_t *data = operand_known(node, i, "data");
        if (data && json_array_size(data) == 0)
            operand_set(node, i, json_null());
    }
}

static void refuse(struct node *node) {
    translation_lack(node->translation, "operator %s of opset %d", node->type,
                     (int)node->translation->opset);
}

/* ---- The table ---- */

enum { ALWAYS = INT_MAX, MOST_WORDS = 4 };

static const struct rule {
    const char *types; /* between spaces */
    int before;        /* it applies to the opsets below this one */
    void (*apply)(struct node *node);
    const char *words[MOST_WORDS + 1];
} rules[] = {
    {" Cast Reshape Tile ", 5, refuse, {0}},
    {" Add Sub Mul Div Pow And Or Xor Equal Greater Less ", 7, broadcast_at_axis, {0}},
    {" Gemm ", 7, drop, {"broadcast"}},
    {" PRelu ", 7, slope_by_channel, {0}},
    {" Dropout ", 7, require_inference, {0}},
    {" Dropout ", 12, drop, {"ratio"}},
    {" Dropout ", 10, cast_mask, {0}},
    {" BatchNormalization ", 9, drop_defaults, {"spatial", "1"}},
    {" BatchNormalization ", 14, require_inference, {0}},
    {" GroupNormalization ", 21, refuse, {0}}, /* withdrawn by ONNX */
    {" Upsample ", 7, refuse, {0}},
    {" Upsample ", 9, move_to_operands, {"scales"}},
    {" Upsample ", ALWAYS, resize_asymmetrically, {0}},
    {" Resize ", 11, resize_asymmetrically, {0}},
    {" Resize ", 19, require_whole_sizes, {0}},
    {" Resize ", ALWAYS, skip_empty_operands, {0}},
    {" Slice ", 10, move_to_operands, {"starts", "ends", "axes"}},
    {" Clip ", 11, move_to_operands, {"min", "max"}},
    {" Pad ", 11, move_to_operands, {"pads", "value"}},
    {" Split ", 13, move_to_operands, {"split"}},
    {" Split ", 18, count_outputs, {0}},
    {" Softmax LogSoftmax ", 13, soften_trailing_axes, {0}},
    {" Squeeze Unsqueeze ReduceSum ", 13, move_to_operands, {"axes"}},
    {" ReduceMean ReduceMax ReduceMin ReduceProd ReduceL1 ReduceL2 ReduceSumSquare ReduceLogSum "
     "ReduceLogSumExp ",
     18,
     move_to_operands,
     {"axes"}},
    {" Cast CastLike QuantizeLinear ", ALWAYS, drop, {"saturate", "round_mode"}},
    {" Cast ", ALWAYS, name_types, {"to"}},
    {" QuantizeLinear DequantizeLinear ", ALWAYS, name_types, {"output_dtype"}},
    {" QuantizeLinear ", ALWAYS, drop_working_type, {"precision"}},
    {" LayerNormalization RMSNormalization GroupNormalization Range ",
     ALWAYS,
     drop_working_type,
     {"stash_type"}},
    {" Attention ", ALWAYS, drop_working_type, {"softmax_precision"}},
    {" Attention ", ALWAYS, drop_defaults, {"left_window_size", "-1", "right_window_size", "-1"}},
    {" SpaceToDepth ", ALWAYS, drop_defaults, {"mode", "\"DCR\""}},
};

static bool rule_applies(const struct rule *rule, const struct node *node) {
    char word[64];
    (void)snprintf(word, sizeof word, " %s ", node->type);
    return node->translation->opset < rule->before && strstr(rule->types, word);
}

void onnx_node_upgrade(struct node *node) {
    struct translation *translation = node->translation;
    for (const struct rule *rule = rules; rule < rules + sizeof rules / sizeof *rules; rule++) {
        node->words = rule->words;
        if (rule_applies(rule, node))
            rule->apply(node);
    }
    if (json_object_size(node->attributes) == 0)
        json_object_del(node->operation, "attrs");
    translation_append(translation, translation->ops, json_incref(node->operation));
}
