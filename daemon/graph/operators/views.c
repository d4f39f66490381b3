/* Operators that move elements and compute nothing. */
#include "daemon/graph/operators/lowerings.h"

#include <stdlib.h>

#define LEAST_EMBEDDING 64 /* elements in a row */
#define LEAST_EMBEDDING_TABLE (1 << 20)

void lower_transpose(struct builder *builder) {
    struct tensor x = builder->in[0];
    struct shape reversed = {.rank = RANK(x)};
    for (int i = 0; i < RANK(x); i++)
        reversed.dims[i] = SIZE(RANK(x) - 1 - i);
    struct shape order = attribute_tuple(builder, "perm", reversed);
    builder->out[0] = tensor_permute(x, axes_resolve(builder, order, RANK(x)));
}

void lower_expand(struct builder *builder) {
    struct tensor x = builder->in[0];
    struct shape shape = operand_shape(builder->in[1], "the shape");
    builder->out[0] = tensor_expand(x, builder_broadcast(builder, tensor_shape(x), shape));
}

void lower_tile(struct builder *builder) {
    struct tensor x = builder->in[0];
    struct shape repeats = operand_shape(builder->in[1], "the list of repeats");
    REQUIRE(builder, repeats.rank == RANK(x), "the repeats %s must have one entry per axis of %s",
            shape_text(builder->arena, repeats), SHAPE_TEXT(x));
    struct shape single = {0}, tiled = {0}, shape = tensor_shape(x);
    for (int i = 0; i < RANK(x); i++) {
        single = shape_join(single, SHAPE(1, DIM(x, i)));
        tiled = shape_join(tiled, SHAPE(repeats.dims[i], DIM(x, i)));
    }
    x = tensor_expand(tensor_reshape(x, single), tiled);
    for (int i = 0; i < shape.rank; i++)
        shape.dims[i] = TIMES(shape.dims[i], repeats.dims[i]);
    builder->out[0] = tensor_reshape(x, shape);
}

static int64_t read_block_size(struct builder *builder) {
    int64_t block = attribute_integer(builder, "blocksize");
    operand_require_rank(builder->in[0], "the input", 4, 4);
    REQUIRE(builder, block >= 1 && block <= INT32_MAX, "'blocksize' must be from 1 to 2^31 - 1");
    return block;
}

void lower_depth_to_space(struct builder *builder) {
    struct tensor x = builder->in[0];
    int64_t block = read_block_size(builder);
    struct size n = DIM(x, 0), c = OVER(DIM(x, 1), block * block), h = DIM(x, 2), w = DIM(x, 3);
    REQUIRE(builder, IS_MULTIPLE(DIM(x, 1), block * block),
            "the channels of %s are no multiple of the square of 'blocksize'", SHAPE_TEXT(x));
    if (attribute_integer(builder, "mode"))
        x = tensor_reshape(x, SHAPE(n, c, block, block, h, w));
    else
        x = tensor_move_axis(tensor_reshape(x, SHAPE(n, block, block, c, h, w)), 3, 1);
    x = tensor_permute(x, AXES(0, 1, 4, 2, 5, 3));
    builder->out[0] = tensor_reshape(x, SHAPE(n, c, TIMES(h, block), TIMES(w, block)));
}

void lower_space_to_depth(struct builder *builder) {
    struct tensor x = builder->in[0];
    int64_t block = read_block_size(builder);
    struct size n = DIM(x, 0), c = DIM(x, 1), h = OVER(DIM(x, 2), block),
                w = OVER(DIM(x, 3), block);
    REQUIRE(builder, IS_MULTIPLE(DIM(x, 2), block) && IS_MULTIPLE(DIM(x, 3), block),
            "the height and width of %s must be multiples of 'blocksize'", SHAPE_TEXT(x));
    x = tensor_permute(tensor_reshape(x, SHAPE(n, c, h, block, w, block)), AXES(0, 3, 5, 1, 2, 4));
    if (attribute_integer(builder, "mode"))
        x = tensor_move_axis(x, 3, 1);
    builder->out[0] = tensor_reshape(x, SHAPE(n, TIMES(c, block * block), h, w));
}

static struct tensor slice_axis(struct tensor x, int axis, struct size start, struct size end,
                                int64_t step) {
    struct size length = DIM(x, axis), distance;
    start = position_resolve(start, length);
    step = CLAMP(step, -MAX_ELEMENTS, MAX_ELEMENTS);
    if (step > 0) {
        distance = MINUS(position_resolve(end, length), start);
    } else {
        bool goes_to_the_front = IS_LESS(end, MINUS(0, length));
        start = IS_LESS(start, length) ? start : MINUS(length, 1);
        distance = MINUS(start, goes_to_the_front ? SIZE(-1) : position_resolve(end, length));
    }
    struct size count = IS_LESS(0, distance) ? OVER_UP(distance, llabs(step)) : SIZE(0);
    return tensor_slice(x, axis, start, count, step);
}

void lower_slice(struct builder *builder) {
    struct tensor x = builder->in[0];
    struct shape starts = operand_list(builder->in[1], "the starts", (struct shape){0});
    int count = (int)starts.rank;
    struct shape ends = operand_list(builder->in[2], "the ends", (struct shape){0});
    struct shape listed = operand_list(builder->in[3], "the axes", shape_counting(count));
    struct shape steps = operand_list(builder->in[4], "the steps", shape_filled(count, 1));
    REQUIRE(builder, ends.rank == count && listed.rank == count && steps.rank == count,
            "the starts, ends, axes and steps must be lists of one length");
    struct axes axes = axes_resolve(builder, listed, RANK(x));
    for (int i = 0; i < count; i++) {
        int64_t step = size_pin(steps.dims[i]);
        REQUIRE(builder, step != 0, "a step must not be 0");
        x = slice_axis(x, axes.axis[i], starts.dims[i], ends.dims[i], step);
    }
    builder->out[0] = x;
}

void lower_split(struct builder *builder) {
    struct tensor x = builder->in[0], sizes = builder->in[1];
    int axis = attribute_axis(builder, RANK(x));
    int64_t parts = (int64_t)builder->operation->output_count;
    struct size length = DIM(x, axis), start = {0};
    REQUIRE(builder,
            !attribute_is_given(builder, "num_outputs") ||
                attribute_integer(builder, "num_outputs") == parts,
            "'num_outputs' must be the number of outputs, %" PRId64, parts);
    if (sizes.node)
        operand_vector(sizes, "the list of sizes", SIZE(parts));
    for (int64_t i = 0; i < parts; i++) {
        struct size left = MINUS(length, start), size = left;
        if (sizes.node)
            size = operand_size(sizes, "the sizes", i);
        else if (i + 1 < parts && !IS_LESS(left, OVER_UP(length, parts)))
            size = OVER_UP(length, parts);
        REQUIRE(builder,
                !IS_LESS(size, 0) && (i + 1 < parts ? !IS_LESS(left, size) : IS_EQUAL(size, left)),
                "the sizes must be 0 or more, and add up to axis %d of %s", axis, SHAPE_TEXT(x));
        builder->out[i] = tensor_slice(x, axis, start, size, 1);
        start = PLUS(start, size);
    }
}

void lower_concat(struct builder *builder) {
    const struct tensor *parts = builder->in;
    int axis = attribute_axis(builder, RANK(parts[0]));
    struct shape rest = shape_without(tensor_shape(parts[0]), 1U << axis);
    for (size_t i = 1; i < builder->operation->input_count; i++)
        REQUIRE(builder,
                RANK(parts[i]) == RANK(parts[0]) &&
                    shape_equal(shape_without(tensor_shape(parts[i]), 1U << axis), rest),
                "the shapes %s and %s may differ only along axis %d", SHAPE_TEXT(parts[0]),
                SHAPE_TEXT(parts[i]), axis);
    builder->out[0] = tensor_concat(parts, builder->operation->input_count, axis);
}

void lower_pad(struct builder *builder) {
    struct tensor x = builder->in[0];
    struct shape pads = operand_list(builder->in[1], "the pads", (struct shape){0});
    struct shape listed = operand_list(builder->in[3], "the axes", shape_counting(RANK(x)));
    struct axes axes = axes_resolve(builder, listed, RANK(x));
    REQUIRE(builder, pads.rank == 2 * axes.count,
            "the pads %s must have two entries for each of %d axes",
            shape_text(builder->arena, pads), axes.count);
    struct shape before = shape_filled(RANK(x), 0), after = before;
    for (int i = 0; i < pads.rank; i++) {
        REQUIRE(builder,
                !IS_LESS(pads.dims[i], -MAX_ELEMENTS) && !IS_LESS(MAX_ELEMENTS, pads.dims[i]),
                "the pads %s are too large", shape_text(builder->arena, pads));
        (i < axes.count ? &before : &after)->dims[axes.axis[i % axes.count]] = pads.dims[i];
    }
    struct tensor value = builder->in[2].node ? operand_scalar(builder->in[2], "the value")
                                              : tensor_number(builder, tensor_dtype(x), 0);
    builder->out[0] = tensor_pad(x, before, after, attribute_integer(builder, "mode"),
                                 tensor_keep(value, tensor_dtype(x)));
}

void lower_crop_or_pad(struct builder *builder) {
    struct tensor x = builder->in[0];
    struct shape wanted = operand_shape(builder->in[1], "the shape");
    struct axes axes =
        axes_resolve(builder, attribute_list(builder, "axes", shape_counting(RANK(x))), RANK(x));
    REQUIRE(builder, wanted.rank == axes.count, "the shape must have an entry for each of %d axes",
            axes.count);
    builder_count(builder, wanted);
    struct shape before = shape_filled(RANK(x), 0), after = before;
    for (int i = 0; i < axes.count; i++) {
        int axis = axes.axis[i];
        struct size growth = MINUS(wanted.dims[i], DIM(x, axis));
        before.dims[axis] =
            IS_LESS(growth, 0) ? MINUS(0, OVER(MINUS(0, growth), 2)) : OVER(growth, 2);
        after.dims[axis] = MINUS(growth, before.dims[axis]);
    }
    builder->out[0] =
        tensor_pad(x, before, after, PAD_CONSTANT, tensor_number(builder, tensor_dtype(x), 0));
}

static struct size literal_size(const struct node *literal) {
    return known_size(node_element(literal, SIZE(0)));
}

static bool is_one_valid_index(const struct node *indices, struct size length) {
    return indices->primitive == NODE_LITERAL &&
           !IS_LESS(literal_size(indices), MINUS(0, length)) &&
           IS_LESS(literal_size(indices), length);
}

/* Looking up an embedding is a product with one-hot rows, so its table is kept as a factor is. */
static struct tensor as_embeddings(struct tensor x) {
    if (RANK(x) != 2 || x.node->primitive != NODE_CONSTANT || DIM(x, 1).at_hand < LEAST_EMBEDDING ||
        x.node->weights < LEAST_EMBEDDING_TABLE)
        return x;
    struct tensor factor = tensor_factor(x);
    return factor.node == x.node ? x : tensor_store(factor);
}

void lower_gather(struct builder *builder) {
    struct tensor x = builder->in[0], indices = builder->in[1];
    int axis = attribute_axis(builder, RANK(x));
    x = axis == 0 ? as_embeddings(x) : x;
    struct shape flat = tensor_shape(x);
    struct shape shape = shape_join(shape_join(shape_part(flat, 0, axis), tensor_shape(indices)),
                                    shape_part(flat, axis + 1, RANK(x)));
    flat.dims[axis] = tensor_count(indices);

    if (is_one_valid_index(indices.node, DIM(x, axis)))
        x = tensor_expand(tensor_slice(x, axis,
                                       position_resolve(literal_size(indices.node), DIM(x, axis)),
                                       SIZE(1), 1),
                          flat);
    else
        x = tensor_gather(x, axis, tensor_expand(tensor_along(indices, axis, RANK(x)), flat), true);
    builder->out[0] = tensor_reshape(x, shape);
}

void lower_gather_elements(struct builder *builder) {
    struct tensor x = builder->in[0], indices = builder->in[1];
    int axis = attribute_axis(builder, RANK(x));
    operand_require_rank(indices, "the tensor of indices", RANK(x), RANK(x));
    for (int i = 0; i < RANK(x); i++)
        REQUIRE(builder, i == axis || !IS_LESS(DIM(x, i), DIM(indices, i)),
                "the indices %s are longer than the data %s along axis %d", SHAPE_TEXT(indices),
                SHAPE_TEXT(x), i);
    builder->out[0] = tensor_gather(x, axis, indices, true);
}

/* Each coordinate is checked by looking it up among its axis's own; together they choose a row. */
void lower_gather_slices(struct builder *builder) {
    struct tensor x = builder->in[0], indices = builder->in[1];
    int last = RANK(indices) - 1;
    int64_t shared = attribute_integer(builder, "batch_dims");
    REQUIRE(builder,
            shared >= 0 && shared <= last && size_pin(DIM(indices, last)) >= 1 &&
                size_pin(DIM(indices, last)) <= RANK(x) - shared &&
                shape_equal(shape_part(tensor_shape(x), 0, (int)shared),
                            shape_part(tensor_shape(indices), 0, (int)shared)),
            "the indices %s do not fit the data %s with 'batch_dims' %" PRId64, SHAPE_TEXT(indices),
            SHAPE_TEXT(x), shared);
    int first = (int)shared, depth = (int)size_pin(DIM(indices, last));
    struct shape tuples = shape_part(tensor_shape(indices), 0, last);
    struct shape slice = shape_part(tensor_shape(x), first + depth, RANK(x));
    struct size batch = shape_count(shape_part(tuples, 0, first));
    struct size picks = shape_count(shape_part(tuples, first, last));
    indices = tensor_reshape(indices, SHAPE(batch, picks, depth));

    struct tensor rows = {0};
    for (int i = 0; i < depth; i++) {
        struct size length = DIM(x, first + i);
        struct tensor all = tensor_coordinate(builder, SHAPE(batch, length, 1), 1);
        struct tensor at =
            tensor_gather(all, 1, tensor_slice(indices, 2, SIZE(i), SIZE(1), 1), true);
        struct tensor size = tensor_size(builder, GPUFUSE_I64, length);
        rows = i == 0 ? at : POINTWISE("a * b + c", rows, size, at);
    }
    struct size row_count = shape_count(shape_part(tensor_shape(x), first, first + depth));
    x = tensor_reshape(x, SHAPE(batch, row_count, shape_count(slice)));
    x = tensor_gather(x, 1, tensor_expand(rows, SHAPE(batch, picks, DIM(x, 2))), false);
    builder->out[0] = tensor_reshape(x, shape_join(tuples, slice));
}

void lower_triangle(struct builder *builder) {
    struct tensor x = builder->in[0];
    operand_require_rank(x, "the input", 2, GPUFUSE_MAX_RANK);
    struct tensor diagonal = builder->in[1].node
                                 ? tensor_cast(operand_scalar(builder->in[1], "k"), GPUFUSE_I64)
                                 : tensor_number(builder, GPUFUSE_I64, 0);
    struct tensor row = tensor_coordinate(builder, tensor_shape(x), RANK(x) - 2);
    struct tensor column = tensor_coordinate(builder, tensor_shape(x), RANK(x) - 1);
    const char *kept =
        attribute_integer(builder, "upper") ? "at_most(c, b - a)" : "at_most(b - a, c)";
    builder->out[0] = POINTWISE("where(b, a, 0)", x, POINTWISE(kept, row, column, diagonal));
}
