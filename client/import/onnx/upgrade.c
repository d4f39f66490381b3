#include "client/import/onnx/upgrade.h"

#include "client/import/onnx/tensor.h"
#include "proto/dtype.h"

#include <float.h>
#include <limits.h>

static json_t *with(const char *name, json_int_t value) {
    return json_pack("{s:I}", name, value);
}

static json_t *as_type(enum gpufuse_dtype dtype) {
    return json_pack("{s:s}", "to", dtype_name(dtype));
}

static json_t *shape_of(const struct onnx_node *node, json_t *x) {
    return onnx_emit(node, "Shape", NULL, "[O]", x);
}

static json_t *cast(const struct onnx_node *node, json_t *x, enum gpufuse_dtype dtype) {
    return onnx_emit(node, "Cast", as_type(dtype), "[O]", x);
}

/* The shape of `x` from `axis` on. */
static json_t *shape_from(const struct onnx_node *node, json_t *x, json_int_t axis) {
    return onnx_emit(node, "Shape", with("start", axis), "[O]", x);
}

static json_t *flattened(const struct onnx_node *node, json_t *x) {
    return onnx_emit(node, "Reshape", NULL, "[O[i]]", x, -1);
}

/* A number as an operand of the first operand's type, which need not be able to hold it. */
static json_t *number_like(const struct onnx_node *node, json_t *number) {
    return onnx_emit(node, "CastLike", NULL, "[{s:s, s:[], s:[O]} O]", "dtype", "f32", "shape",
                     "data", number, onnx_operand(node, 0));
}

/* ---- Rules for many operators, which take words ---- */

/* Attributes that became operands, in order from the second. */
static void move_to_operands(struct onnx_node *node) {
    const char *const *names = node->words;
    for (size_t i = 0; names[i]; i++) {
        json_t *value = onnx_attribute(node, names[i]);
        if (json_is_string(value)) /* "inf", which as an operand would be a name */
            value = number_like(node, value);
        if (value && !(json_is_array(value) && json_array_size(value) == 0))
            onnx_operand_set(node, i + 1, value);
        json_object_del(node->attributes, names[i]);
    }
}

/* Attributes with no effect at inference, or on the types that we have. */
static void drop(struct onnx_node *node) {
    for (const char *const *name = node->words; *name; name++)
        json_object_del(node->attributes, *name);
}

/* Pairs of an attribute and the JSON of its old default. */
static void give_defaults(struct onnx_node *node) {
    for (const char *const *pair = node->words; *pair; pair += 2) {
        if (!onnx_attribute(node, pair[0]))
            onnx_attribute_set(node, pair[0], json_loads(pair[1], JSON_DECODE_ANY, NULL));
    }
}

/* A product is quicker if it has no zero point to take out. */
static void drop_zero_point(struct onnx_node *node) {
    if (json_is_true(onnx_weights_fact(node, onnx_operand(node, 3), "is_zero")))
        json_array_remove(node->in, 3);
}

/* Pairs of an old word for `mode` and the new one. */
static void rename_modes(struct onnx_node *node) {
    for (const char *const *pair = node->words; *pair; pair += 2) {
        if (onnx_attribute_is(node, "mode", pair[0]))
            onnx_attribute_set(node, "mode", json_string(pair[1]));
    }
}

/* Attributes that hold a type's number, where 0 means none. The first Cast has its name. */
static void name_types(struct onnx_node *node) {
    for (const char *const *name = node->words; *name; name++) {
        const char *text = json_string_value(onnx_attribute(node, *name));
        const ProtobufCEnumValue *named =
            text ? protobuf_c_enum_descriptor_get_value_by_name(
                       &onnx__tensor_proto__data_type__descriptor, text)
                 : NULL;
        if (text && !named)
            translation_lack(node->translation, "type %s", text);
        json_int_t type = onnx_attribute_take(node, *name, 0);
        enum gpufuse_dtype dtype;
        if ((type || named) && onnx_dtype(node->translation, named ? named->value : type, &dtype))
            onnx_attribute_set(node, *name, json_string(dtype_name(dtype)));
    }
}

/* Our arithmetic is at least f32, so only a working type of f64 asks for anything. The words are
 * its attribute, and as digits the operands to widen and the results to narrow again. */
static void apply_working_type(struct onnx_node *node) {
    if (onnx_attribute_take(node, node->words[0], 0) != ONNX__TENSOR_PROTO__DATA_TYPE__DOUBLE)
        return;
    for (const char *digit = node->words[2]; *digit; digit++)
        onnx_follow(node, (size_t)(*digit - '0'), "CastLike", NULL, onnx_operand(node, 0));
    for (const char *digit = node->words[1]; *digit; digit++) {
        size_t index = (size_t)(*digit - '0');
        if (onnx_operand(node, index))
            onnx_operand_set(node, index, cast(node, onnx_operand(node, index), GPUFUSE_F64));
    }
}

/* ---- Broadcasting before opset 7 ---- */

/* Gives the second operand trailing axes of size 1, up to `rank`: a list of one number. */
static void operand_extend(struct onnx_node *node, json_t *rank) {
    json_t *x = onnx_operand(node, 1);
    json_t *padded = onnx_emit(node, "Concat", with("axis", 0), "[O[iiiiiiii]]", shape_of(node, x),
                               1, 1, 1, 1, 1, 1, 1, 1);
    json_t *shape = onnx_emit(node, "Slice", NULL, "[O[i]O]", padded, 0, rank);
    onnx_operand_set(node, 1, onnx_emit(node, "Reshape", with("allowzero", 1), "[OO]", x, shape));
}

static void broadcast_at_axis(struct onnx_node *node) {
    bool has_axis = onnx_attribute(node, "axis") != NULL;
    json_int_t axis = onnx_attribute_take(node, "axis", 0);
    if (onnx_attribute_take(node, "broadcast", 0) && has_axis)
        operand_extend(node, shape_of(node, shape_from(node, onnx_operand(node, 0), axis)));
}

/* A vector of slopes lay along the channels. */
static void slope_by_channel(struct onnx_node *node) {
    json_t *rank = shape_of(node, shape_of(node, onnx_operand(node, 1)));
    json_t *from_channels = shape_of(node, shape_from(node, onnx_operand(node, 0), 1));
    json_t *is_vector = onnx_emit(node, "Equal", NULL, "[Oi]", rank, 1);
    json_t *longer = onnx_emit(node, "Max", NULL, "[OO]", rank, from_channels);
    operand_extend(node, onnx_emit(node, "Where", NULL, "[OOO]", is_vector, longer, rank));
}

/* ---- Normalisation and dropout ---- */

static void lack_training(struct onnx_node *node) {
    translation_lack(node->translation, "training with %s of opset %d", node->type,
                     (int)node->translation->opset);
}

static void require_test_mode(struct onnx_node *node) {
    if (!onnx_attribute_take(node, "is_test", 0))
        lack_training(node);
}

/* The mask had the type of the data. */
static void cast_mask(struct onnx_node *node) {
    onnx_follow(node, 1, "CastLike", NULL, onnx_operand(node, 0));
}

/* More results than one meant training. The last two were for a runtime's own backward pass. */
static void train_for_statistics(struct onnx_node *node) {
    bool trains = json_array_size(node->out) > 1;
    if (node->translation->opset < 7 && (onnx_attribute_take(node, "is_test", 0) != 0) == trains)
        lack_training(node);
    for (size_t count; (count = json_array_size(node->out)) > 3;) {
        const char *name = json_string_value(json_array_get(node->out, count - 1));
        if (json_object_get(node->translation->used, name))
            translation_lack(node->translation, "the saved statistics of BatchNormalization");
        json_array_remove(node->out, count - 1);
    }
    if (trains)
        onnx_attribute_set(node, "training_mode", json_integer(1));
}

/* Without `spatial`, each element of a sample was a channel of its own. Before opset 7 the
 * statistics still had one element for each channel. */
static void normalise_each_element(struct onnx_node *node) {
    if (onnx_attribute_take(node, "spatial", 1) || node->translation->opset < 7)
        return;
    for (size_t i = 0; i < 3 && i < json_array_size(node->out); i++)
        onnx_follow(node, i, "Reshape", with("allowzero", 1),
                    shape_of(node, onnx_operand(node, i == 0 ? 0 : i + 2)));
    onnx_operand_set(node, 0, onnx_emit(node, "Flatten", NULL, "[O]", onnx_operand(node, 0)));
    for (size_t i = 1; i <= 4; i++)
        onnx_operand_set(node, i, flattened(node, onnx_operand(node, i)));
}

/* The scale and the bias had an element for each group, not for each channel. */
static void repeat_within_groups(struct onnx_node *node) {
    json_t *channels = onnx_emit(node, "Shape", json_pack("{s:i, s:i}", "start", 1, "end", 2),
                                 "[O]", onnx_operand(node, 0));
    for (size_t i = 1; i <= 2; i++) {
        json_t *x = onnx_operand(node, i);
        json_t *times = onnx_emit(node, "Div", NULL, "[OO]", channels, shape_of(node, x));
        json_t *column = onnx_emit(node, "Unsqueeze", NULL, "[O[i]]", x, 1);
        onnx_operand_set(node, i,
                         flattened(node, onnx_emit(node, "Expand", NULL, "[OO]", column, times)));
    }
}

/* The mean and the inverse deviation have the working type. */
static void cast_statistics(struct onnx_node *node) {
    json_int_t type = json_integer_value(onnx_attribute(node, "stash_type"));
    enum gpufuse_dtype dtype;
    if (type > ONNX__TENSOR_PROTO__DATA_TYPE__FLOAT &&
        onnx_dtype(node->translation, type, &dtype)) {
        onnx_follow(node, 1, "Cast", as_type(dtype), NULL);
        onnx_follow(node, 2, "Cast", as_type(dtype), NULL);
    }
}

/* Softmax was taken over all the axes from `axis` on. Where that is only the last, both reshapes
 * are identities, so the result fuses as the newer operator does. */
static void soften_trailing_axes(struct onnx_node *node) {
    json_int_t axis = onnx_attribute_take(node, "axis", 1);
    if (axis == -1)
        return;
    json_t *x = onnx_operand(node, 0);
    json_t *head = onnx_emit(node, "Shape", with("end", axis), "[O]", x);
    json_t *row = shape_from(node, onnx_emit(node, "Flatten", with("axis", axis), "[O]", x), 1);
    json_t *shape = onnx_emit(node, "Concat", with("axis", 0), "[OO]", head, row);
    onnx_follow(node, 0, "Reshape", with("allowzero", 1), shape_of(node, x));
    onnx_operand_set(node, 0, onnx_emit(node, "Reshape", with("allowzero", 1), "[OO]", x, shape));
}

/* ---- Shapes, windows and bounds ---- */

/* A bound that was left out was the greatest f32. */
static void bound_by_default(struct onnx_node *node) {
    for (size_t i = 1; i <= 2; i++) {
        json_t *bound = json_real(i == 1 ? -FLT_MAX : FLT_MAX);
        if (!onnx_operand(node, i))
            onnx_operand_set(node, i, number_like(node, bound));
        json_decref(bound);
    }
}

/* The sizes had the type of the data. */
static void cast_sizes(struct onnx_node *node) {
    if (onnx_operand(node, 1))
        onnx_operand_set(node, 1, cast(node, onnx_operand(node, 1), GPUFUSE_I64));
}

static void count_outputs(struct onnx_node *node) {
    if (!onnx_operand(node, 1))
        onnx_attribute_set(node, "num_outputs",
                           json_integer((json_int_t)json_array_size(node->out)));
}

/* The operands were a count and an axis, of the data's type. */
static void tile_one_axis(struct onnx_node *node) {
    json_t *rank = onnx_emit(node, "Size", NULL, "[O]", shape_of(node, onnx_operand(node, 0)));
    json_t *axes = onnx_emit(node, "Range", NULL, "[iOi]", 0, rank, 1);
    json_t *axis = cast(node, onnx_operand(node, 2), GPUFUSE_I64);
    axis = onnx_emit(node, "Gather", NULL, "[OO]", axes, axis);
    json_t *chosen = onnx_emit(node, "Equal", NULL, "[OO]", axes, axis);
    json_t *count = cast(node, onnx_operand(node, 1), GPUFUSE_I64);
    onnx_operand_set(node, 1, onnx_emit(node, "Where", NULL, "[OOi]", chosen, count, 1));
    json_array_remove(node->in, 2);
}

/* Exporters write empty values for what they mean to leave out, and pads that auto_pad overrules.
 * ONNX Runtime takes both. */
static void tidy_window(struct onnx_node *node) {
    for (const char *const *name = node->words; *name; name++) {
        json_t *value = onnx_attribute(node, *name);
        if (json_is_array(value) && json_array_size(value) == 0)
            json_object_del(node->attributes, *name);
    }
    if (onnx_attribute_is(node, "auto_pad", ""))
        json_object_del(node->attributes, "auto_pad");
    if (onnx_attribute(node, "auto_pad") && !onnx_attribute_is(node, "auto_pad", "NOTSET"))
        json_object_del(node->attributes, "pads");
}

static void list_scales(struct onnx_node *node) {
    onnx_attribute_set(node, "scales",
                       json_pack("[iiOO]", 1, 1, onnx_attribute(node, "height_scale"),
                                 onnx_attribute(node, "width_scale")));
    drop(node);
}

/* The text leaves the coordinates open. These are ONNX Runtime's. */
static void resize_asymmetrically(struct onnx_node *node) {
    if (onnx_attribute_is(node, "mode", "bilinear"))
        onnx_attribute_set(node, "mode", json_string("linear"));
    onnx_attribute_set(node, "nearest_mode", json_string(node->words[0]));
    onnx_attribute_set(node, "coordinate_transformation_mode", json_string("asymmetric"));
    translation_set(node->translation, node->operation, "op", json_string("Resize"));
    node->translation->broken |= json_array_insert(node->in, 1, json_null()) != 0;
}

/* The word is the operator's later name. */
static void rename_operator(struct onnx_node *node) {
    translation_set(node->translation, node->operation, "op", json_string(node->words[0]));
}

/* ---- Phases ---- */

/* The operator that made `name`, if it is a recent one and among `types`, which lie between spaces.
 */
static json_t *recent_maker(const struct onnx_node *node, json_t *name, const char *types) {
    enum { MOST_BACK = 256 };
    json_t *ops = node->translation->ops;
    size_t count = json_array_size(ops);
    for (size_t back = 1; back <= count && back <= MOST_BACK; back++) {
        json_t *op = json_array_get(ops, count - back);
        if (json_equal(json_array_get(json_object_get(op, "out"), 0), name)) {
            char word[64];
            (void)snprintf(word, sizeof word, " %s ",
                           text_or_empty(json_string_value(json_object_get(op, "op"))));
            return strstr(types, word) ? op : NULL;
        }
    }
    return NULL;
}

/* Exporters write a spectrum's phase as Atan(imaginary / real). A silent bin is rounding noise in
 * ONNX Runtime, but may be 0 / 0 here. It gets the phase 0, as it had before the export. */
static void settle_silent_phases(struct onnx_node *node) {
    json_t *parts = json_object_get(recent_maker(node, onnx_operand(node, 0), " Div "), "in");
    json_t *imaginary = json_array_get(parts, 0), *real = json_array_get(parts, 1), *source = real;
    for (int views = 0; views < 4 && !recent_maker(node, source, " STFT DFT "); views++)
        source = json_array_get(
            json_object_get(recent_maker(node, source, " Gather Slice Squeeze Transpose "), "in"),
            0);
    if (!recent_maker(node, source, " STFT DFT "))
        return;
    json_t *is_real = onnx_emit(node, "Equal", NULL, "[Oi]", imaginary, 0);
    json_t *is_silent = onnx_emit(node, "And", NULL, "[OO]", is_real,
                                  onnx_emit(node, "Equal", NULL, "[Oi]", real, 0));
    onnx_operand_set(node, 0,
                     onnx_emit(node, "Where", NULL, "[OiO]", is_silent, 0, onnx_operand(node, 0)));
}

/* ---- The table ---- */

enum { ALWAYS = INT_MAX, MOST_WORDS = 6 };

struct upgrade_rule {
    const char *types; /* between spaces; NULL for all */
    int before;        /* it applies to the opsets below this one */
    void (*apply)(struct onnx_node *node);
    const char *words[MOST_WORDS + 1];
};

#define RULE(operators, opset, function)                                                           \
    { .types = (operators), .before = (opset), .apply = (function) }
#define WORDS(operators, opset, function, ...)                                                     \
    {                                                                                              \
        .types = (operators), .before = (opset), .apply = (function), .words = { __VA_ARGS__ }     \
    }

/* All that apply to a node do so in this order. */
static const struct upgrade_rule rules[] = {
    WORDS(NULL, 6, drop, "consumed_inputs"),
    RULE(" Add Sub Mul Div Pow And Or Xor Equal Greater Less ", 7, broadcast_at_axis),
    WORDS(" RNN GRU LSTM ", 7, drop, "output_sequence"),
    WORDS(" Gemm ", 7, drop, "broadcast"),
    RULE(" PRelu ", 7, slope_by_channel),
    WORDS(" Selu ", 6, give_defaults, "alpha", "1.6732", "gamma", "1.0507"),
    WORDS(" Clip ", 11, move_to_operands, "min", "max"),
    RULE(" Clip ", 11, bound_by_default),

    RULE(" Dropout ", 7, require_test_mode),
    WORDS(" Dropout ", 12, drop, "ratio"),
    RULE(" Dropout ", 10, cast_mask),
    RULE(" BatchNormalization ", 14, train_for_statistics),
    RULE(" BatchNormalization ", 9, normalise_each_element),
    RULE(" GroupNormalization ", 21, repeat_within_groups),
    RULE(" Softmax LogSoftmax Hardmax ", 13, soften_trailing_axes),

    WORDS(" Upsample ", 7, list_scales, "height_scale", "width_scale"),
    WORDS(" Upsample ", 9, move_to_operands, "scales"),
    WORDS(" Upsample ", ALWAYS, resize_asymmetrically, "floor"),
    WORDS(" Resize ", 11, resize_asymmetrically, "ceil_if_shrinking"),
    WORDS(" Conv ConvTranspose ConvInteger MaxPool AveragePool LpPool ", ALWAYS, tidy_window,
          "pads", "strides", "dilations", "kernel_shape", "output_padding", "output_shape"),

    WORDS(" GridSample ", 20, rename_modes, "bilinear", "linear", "bicubic", "cubic"),
    WORDS(" RoiAlign ", 16, give_defaults, "coordinate_transformation_mode",
          "\"output_half_pixel\""),

    WORDS(" Concat ", 4, give_defaults, "axis", "1"),
    WORDS(" Reshape ", 5, move_to_operands, "shape"),
    RULE(" Tile ", 6, tile_one_axis),
    WORDS(" Slice ", 10, move_to_operands, "starts", "ends", "axes"),
    WORDS(" Pad ", 2, move_to_operands, "paddings"),
    WORDS(" Pad ", 11, move_to_operands, "pads", "value"),
    WORDS(" Scatter ", ALWAYS, rename_operator, "ScatterElements"),
    WORDS(" TopK ", 10, move_to_operands, "k"),
    RULE(" Split ", 2, cast_sizes),
    WORDS(" Split ", 13, move_to_operands, "split"),
    RULE(" Split ", 18, count_outputs),
    WORDS(" Squeeze Unsqueeze ReduceSum ", 13, move_to_operands, "axes"),
    WORDS(
        " ReduceMean ReduceMax ReduceMin ReduceProd ReduceL1 ReduceL2 ReduceSumSquare ReduceLogSum "
        "ReduceLogSumExp ",
        18, move_to_operands, "axes"),

    WORDS(" DFT ", 20, give_defaults, "axis", "1"),
    WORDS(" DFT ", 20, move_to_operands, "", "axis"),
    WORDS(" HammingWindow ", 29, give_defaults, "alpha", "0.5434782608695652", "beta",
          "0.45652173913043476"),
    WORDS(" HannWindow HammingWindow BlackmanWindow MelWeightMatrix ", ALWAYS, name_types,
          "output_datatype"),
    WORDS(" Multinomial ", ALWAYS, give_defaults, "dtype", "6"),
    WORDS(" RandomUniform RandomUniformLike RandomNormal RandomNormalLike Bernoulli Multinomial ",
          ALWAYS, name_types, "dtype"),

    WORDS(" Cast CastLike QuantizeLinear ", ALWAYS, drop, "saturate", "round_mode"),
    WORDS(" Cast ", ALWAYS, name_types, "to"),
    WORDS(" QuantizeLinear DequantizeLinear ", ALWAYS, name_types, "output_dtype"),
    RULE(" MatMulInteger ConvInteger ", ALWAYS, drop_zero_point),
    RULE(" Atan ", ALWAYS, settle_silent_phases),
    WORDS(" EyeLike ", ALWAYS, name_types, "dtype"),
    WORDS(" Pack ", ALWAYS, name_types, "output_type"),
    WORDS(" Range ", ALWAYS, drop, "stash_type"),
    RULE(" LayerNormalization ", ALWAYS, cast_statistics),
    WORDS(" LayerNormalization GroupNormalization ", ALWAYS, apply_working_type, "stash_type",
          "012", "0"),
    WORDS(" RMSNormalization ", ALWAYS, apply_working_type, "stash_type", "0", ""),
    WORDS(" QuantizeLinear ", ALWAYS, apply_working_type, "precision", "0", ""),
    WORDS(" Attention ", ALWAYS, apply_working_type, "softmax_precision", "01245", "0123"),
};

static bool rule_applies(const struct upgrade_rule *rule, const struct onnx_node *node) {
    char word[64];
    (void)snprintf(word, sizeof word, " %s ", node->type);
    return node->translation->opset < rule->before && (!rule->types || strstr(rule->types, word));
}

void onnx_node_upgrade(struct onnx_node *node) {
    for (size_t i = 0; i < sizeof rules / sizeof *rules; i++) {
        node->words = rules[i].words;
        if (rule_applies(&rules[i], node))
            rules[i].apply(node);
    }
    onnx_node_append(node);
}
