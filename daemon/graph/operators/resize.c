/* Resize. All its modes come down to two tables for each axis, made on the host in f64: which
 * elements each result reads, and with what weights. The device only gathers and adds. So an
 * axis that may change is pinned, and only the others are free to differ between a plan's jobs.
 * But the usual modes with a simple scale need no tables: see resize_regular.h. */
#include "daemon/graph/operators/lowerings.h"
#include "daemon/graph/operators/resize_regular.h"

#include <float.h>
#include <math.h>

/* Axes share one window while it has at most so many taps; past that they take a pass each. */
#define MAX_JOINT_TAPS 16
#define MAX_REGULAR_TERM 512 /* as a vocoder's samples for each frame */

/* The choices, as operators.def lists them. */
enum transformation { HALF_PIXEL, SYMMETRIC, PYTORCH, ALIGN_CORNERS, ASYMMETRIC, CROP, TENSORFLOW };
enum interpolation { NEAREST, LINEAR, CUBIC };
enum rounding { PREFER_FLOOR, PREFER_CEIL, FLOOR, CEIL, CEIL_IF_SHRINKING };
enum aspect_policy { STRETCH, NOT_LARGER, NOT_SMALLER };

/* The scale is a fraction, so that a coordinate that should be whole, or half, is exactly that. */
struct resizing {
    enum transformation transformation;
    bool may_change;
    int64_t length, size;
    double numerator, denominator;
    double start, end; /* of the crop, as shares of the axis */
    bool is_regular;   /* its length stays free, so `length` and `size` are only those at hand */
    struct size asked; /* the size, if that was given as it is */
};

struct fraction {
    double numerator, denominator;
};

/* What the writer of an f32 meant by it: the first convergent of its continued fraction that rounds
 * to it. 0.33333334 is 1/3, so that result 1 lies at 3 and not just before. */
static struct fraction fraction_meant(double number) {
    struct fraction older = {.denominator = 1}, newer = {.numerator = 1};
    for (double dividend = fabs(number), divisor = 1; divisor > 0;) {
        double rest = fmod(dividend, divisor), times = round((dividend - rest) / divisor);
        struct fraction next = {.numerator = times * newer.numerator + older.numerator,
                                .denominator = times * newer.denominator + older.denominator};
        older = newer;
        newer = next;
        dividend = divisor;
        divisor = (float)(newer.numerator / newer.denominator) == fabs(number) ? 0 : rest;
    }
    newer.numerator = copysign(newer.numerator, number);
    return newer;
}

/* Takes the error of f64 arithmetic out of a coordinate that should be whole, or half. */
static double snap(double at) {
    double half = round(2 * at) / 2;
    return fabs(at - half) < 1e-12 * (1 + fabs(at)) ? half : at;
}

/* Where in the input result `i` lies. */
static double locate(const struct resizing *axis, int64_t i) {
    double at = (double)i, size = (double)axis->size, last = (double)(axis->length - 1);
    switch (axis->transformation) {
    case ASYMMETRIC:
        return at * axis->denominator / axis->numerator;
    case ALIGN_CORNERS:
        return at * last / fmax(size - 1, 1);
    case SYMMETRIC:
        return last / 2 + (at + (1 - size) / 2) * axis->denominator / axis->numerator;
    case CROP:
        if (axis->size == 1)
            return snap(last * (axis->start + axis->end) / 2);
        return snap(last * (axis->start + (axis->end - axis->start) * at / (size - 1)));
    case TENSORFLOW:
        return (at + 0.5) * axis->denominator / axis->numerator;
    default:
        if (axis->transformation == PYTORCH && axis->size == 1)
            return 0;
        return (at + 0.5) * axis->denominator / axis->numerator - 0.5;
    }
}

static bool is_unchanged(const struct resizing *axis) {
    return axis->size == axis->length && axis->numerator == axis->denominator && axis->start == 0 &&
           axis->end == 1;
}

static void read_scales(struct tensor scales, struct axes listed, struct resizing *axes) {
    struct builder *builder = scales.node->builder;
    operand_vector(scales, "the list of scales", SIZE(listed.count));
    for (int i = 0; i < listed.count; i++) {
        struct resizing *axis = &axes[listed.axis[i]];
        double scale = operand_real(scales, "the scales", i), size = scale * (double)axis->length;
        REQUIRE(builder, scale > 0 && scale <= MAX_ELEMENTS && size <= MAX_ELEMENTS,
                "the scale %g must be above 0, and give a size of at most 2^56", scale);
        /* As in ONNX's shape inference, the product is an f32: 10 times 0.7 is 7. */
        axis->size = (int64_t)(size < 0x1p23 ? (float)size : size);
        axis->may_change = scale != 1;
        struct fraction meant = fraction_meant(scale);
        axis->numerator = meant.numerator;
        axis->denominator = meant.denominator;
    }
}

static void read_sizes(struct tensor given, struct axes listed, struct resizing *axes) {
    struct builder *builder = given.node->builder;
    enum aspect_policy policy = attribute_integer(builder, "keep_aspect_ratio_policy");
    struct shape sizes = operand_shape(
        operand_vector(given, "the list of sizes", SIZE(listed.count)), "the list of sizes");
    struct resizing chosen = {0};
    for (int i = 0; i < listed.count; i++) {
        struct resizing *axis = &axes[listed.axis[i]];
        axis->may_change =
            policy != STRETCH || !SAME(sizes.dims[i], DIM(builder->in[0], listed.axis[i]));
        axis->asked = policy == STRETCH ? sizes.dims[i] : SIZE(size_pin(sizes.dims[i]));
        axis->size = axis->asked.at_hand; /* read_axes sees to it that this holds */
        axis->numerator = (double)axis->size;
        axis->denominator = (double)MAX(axis->length, 1);
        bool smaller = axis->numerator * chosen.denominator < chosen.numerator * axis->denominator;
        if (i == 0 || smaller == (policy == NOT_LARGER))
            chosen = *axis;
    }
    for (int i = 0; i < listed.count && policy != STRETCH; i++) {
        struct resizing *axis = &axes[listed.axis[i]];
        axis->numerator = chosen.numerator;
        axis->denominator = chosen.denominator;
        double size = round((double)axis->length * chosen.numerator / chosen.denominator);
        axis->size = (int64_t)fmin(size, 2.0 * MAX_ELEMENTS);
    }
}

static double read_edge(struct tensor box, int64_t position) {
    double edge = operand_real(box, "the region of interest", position);
    REQUIRE(box.node->builder, fabs(edge) <= FLT_MAX, "the region of interest must be finite");
    struct fraction meant = fraction_meant(edge);
    return tensor_dtype(box) == GPUFUSE_F32 ? meant.numerator / meant.denominator : edge;
}

static void read_crop(struct builder *builder, struct axes listed, struct resizing *axes) {
    struct tensor box = builder->in[1];
    REQUIRE(builder, box.node, "tf_crop_and_resize needs a region of interest");
    operand_vector(box, "the region of interest", SIZE(2 * listed.count));
    for (int i = 0; i < listed.count; i++) {
        struct resizing *axis = &axes[listed.axis[i]];
        axis->start = read_edge(box, i);
        axis->end = read_edge(box, listed.count + i);
        axis->may_change |= axis->start != 0 || axis->end != 1;
    }
}

/* Whether a length times the scale, in f32, never falls short of a whole number that it should be.
 */
static bool gives_exact_sizes(double above, int64_t below) {
    double scale = above / (double)below;
    return (float)scale == scale || (above == 1 && (float)scale > scale);
}

/* Whether the axis has a scale that is the same for all jobs, and gives exact sizes in f32. The
 * fraction is then left in its lowest terms. */
static bool make_regular(struct builder *builder, struct resizing *axis, struct size length) {
    enum interpolation mode = attribute_integer(builder, "mode");
    bool is_plain =
        mode == NEAREST || (mode == LINEAR && !attribute_integer(builder, "antialias") &&
                            !attribute_integer(builder, "exclude_outside"));
    if (!length.formula || !is_plain || attribute_integer(builder, "keep_aspect_ratio_policy") ||
        axis->transformation == SYMMETRIC || axis->transformation == ALIGN_CORNERS ||
        axis->transformation == CROP)
        return false;
    for (int64_t below = 1; below <= MAX_REGULAR_TERM; below++) {
        double above = axis->numerator * (double)below / axis->denominator;
        if (above != floor(above) || above < 1 || above > MAX_REGULAR_TERM ||
            above == (double)below || !gives_exact_sizes(above, below))
            continue;
        struct size stretched = TIMES(length, (int64_t)above), size = OVER(stretched, below);
        bool has_size = SAME(axis->asked, 0) || SAME(TIMES(axis->asked, below), stretched);
        if (!has_size || !CAN_ASSUME_AT_MOST(stretched, 1 << 22) || !CAN_ASSUME_AT_MOST(2, size) ||
            IS_EQUAL(size, length))
            return false;
        axis->numerator = above;
        axis->denominator = (double)below;
        return true;
    }
    return false;
}

static struct regular_axis regular_of(const struct resizing *axis) {
    int64_t above = (int64_t)axis->numerator, below = (int64_t)axis->denominator;
    int64_t shift = axis->transformation == TENSORFLOW ? below : below - above;
    return (struct regular_axis){
        .above = above, .below = below, .shift = axis->transformation == ASYMMETRIC ? 0 : shift};
}

/* Returns the shape of the result. */
static struct shape read_axes(struct builder *builder, struct resizing *axes) {
    struct tensor x = builder->in[0], scales = builder->in[2], sizes = builder->in[3];
    enum transformation transformation =
        attribute_integer(builder, "coordinate_transformation_mode");
    for (int i = 0; i < RANK(x); i++)
        axes[i] = (struct resizing){.transformation = transformation,
                                    .length = DIM(x, i).at_hand,
                                    .size = DIM(x, i).at_hand,
                                    .numerator = 1,
                                    .denominator = 1,
                                    .end = 1};
    struct axes listed =
        axes_resolve(builder, attribute_list(builder, "axes", shape_counting(RANK(x))), RANK(x));
    bool has_scales = scales.node && !SAME(tensor_count(scales), 0);
    REQUIRE(builder, has_scales != (sizes.node && !SAME(tensor_count(sizes), 0)),
            "either the scales or the sizes must be given");
    if (has_scales)
        read_scales(scales, listed, axes);
    else
        read_sizes(sizes, listed, axes);
    if (transformation == CROP)
        read_crop(builder, listed, axes);

    struct shape shape = tensor_shape(x);
    for (int i = 0; i < RANK(x); i++) {
        axes[i].is_regular = axes[i].may_change && make_regular(builder, &axes[i], shape.dims[i]);
        if (axes[i].is_regular) {
            shape.dims[i] = regular_size(regular_of(&axes[i]), shape.dims[i]);
        } else if (axes[i].may_change) {
            size_pin(axes[i].asked);
            size_pin(shape.dims[i]);
            shape.dims[i] = SIZE(axes[i].size);
        }
    }
    return shape;
}

/* Indices past an edge repeat it. */
static union element index_at(const struct resizing *axis, double place) {
    return (union element){.integer = (int64_t)fmin(fmax(place, 0), (double)(axis->length - 1))};
}

/* A table of [size, taps], laid along `axis` and the last of `rank` axes. It is stored tap by tap,
 * so that a vector of results loads its own at once. */
static struct tensor lay_table(struct builder *builder, enum gpufuse_dtype dtype,
                               const union element *elements, struct shape sizes, int axis,
                               int rank) {
    int64_t size = sizes.dims[0].at_hand, taps = sizes.dims[1].at_hand;
    union element *turned = NEW_ARRAY(builder->arena, union element, size * taps);
    for (int64_t i = 0; i < size * taps; i++)
        turned[i] = elements[i % size * taps + i / size];
    struct shape shape = shape_filled(rank, 1);
    shape.dims[rank - 1] = sizes.dims[1];
    shape.dims[axis] = sizes.dims[0];
    struct tensor table = tensor_table(builder, dtype, SHAPE(taps, size), turned);
    return tensor_reshape(tensor_move_axis(table, 0, 1), shape);
}

static struct tensor take(struct tensor x, int axis, const union element *indices,
                          struct shape sizes) {
    enum gpufuse_dtype dtype = SURELY_AT_MOST(DIM(x, axis), INT32_MAX) ? GPUFUSE_I32 : GPUFUSE_I64;
    struct tensor table = lay_table(x.node->builder, dtype, indices, sizes, axis, RANK(x));
    struct shape shape = tensor_shape(x);
    shape.dims[axis] = sizes.dims[0];
    return tensor_gather(x, axis, tensor_expand(table, shape), false);
}

static struct tensor take_nearest(struct tensor x, int place, const struct resizing *axis) {
    struct builder *builder = x.node->builder;
    enum rounding rounding = attribute_integer(builder, "nearest_mode");
    if (rounding == CEIL_IF_SHRINKING)
        rounding = axis->numerator < axis->denominator ? CEIL : FLOOR;
    if (axis->is_regular) {
        struct regular_axis regular = regular_of(axis);
        int64_t nudges[] = {[PREFER_FLOOR] = regular.above - 1,
                            [PREFER_CEIL] = regular.above,
                            [FLOOR] = 0,
                            [CEIL] = 2 * regular.above - 1};
        regular.shift += nudges[rounding];
        return regular_take(x, place, regular, 1);
    }
    union element *indices = builder_table(builder, axis->size);
    for (int64_t i = 0; i < axis->size; i++) {
        double at = locate(axis, i);
        double rounded[] = {[PREFER_FLOOR] = ceil(at - 0.5),
                            [PREFER_CEIL] = floor(at + 0.5),
                            [FLOOR] = floor(at),
                            [CEIL] = ceil(at)};
        indices[i] = index_at(axis, rounded[rounding]);
    }
    return take(x, place, indices, SHAPE(axis->size, 1));
}

struct filter {
    bool is_cubic, excludes_outside;
    double coefficient;
    double stretch; /* antialiasing widens the filter by this much */
    double radius;
    int64_t taps;
};

static struct filter read_filter(struct builder *builder, const struct resizing *axis) {
    struct filter filter = {.is_cubic = attribute_integer(builder, "mode") == CUBIC,
                            .excludes_outside = attribute_integer(builder, "exclude_outside"),
                            .coefficient = attribute_real(builder, "cubic_coeff_a"),
                            .stretch = 1};
    if (attribute_integer(builder, "antialias"))
        filter.stretch = fmax(axis->denominator / axis->numerator, 1);
    filter.radius = (filter.is_cubic ? 2 : 1) * filter.stretch;
    filter.taps = (int64_t)ceil(2 * filter.radius);
    return filter;
}

static double filter_weight(const struct filter *filter, double distance) {
    double d = fabs(distance) / filter->stretch, a = filter->coefficient;
    if (!filter->is_cubic)
        return fmax(1 - d, 0);
    if (d <= 1)
        return ((a + 2) * d - (a + 3)) * d * d + 1;
    return d < 2 ? a * (((d - 5) * d + 8) * d - 4) : 0;
}

/* A sum still to be taken: the elements, whose last `axes` axes are taps, and their weights. */
struct pending_sum {
    struct tensor elements, weights;
    int axes;
    int64_t taps;
};

static struct pending_sum take_sum(struct pending_sum sum) {
    if (sum.axes > 0)
        sum.elements =
            tensor_window(APPLY(MULTIPLY, sum.elements, sum.weights), SCALAR_ADD, sum.axes, -1);
    return (struct pending_sum){.elements = sum.elements, .taps = 1};
}

static struct tensor append_axis(struct tensor x, int64_t size) {
    return tensor_expand(tensor_reshape(x, shape_join(tensor_shape(x), SHAPE(1))),
                         shape_join(tensor_shape(x), SHAPE(size)));
}

/* Adds an axis of `taps` neighbours along `place`, from each element that has as many. */
static struct tensor append_neighbours(struct tensor x, int place, int64_t taps) {
    x = append_axis(x, taps);
    x.layout.strides[RANK(x) - 1] = x.layout.strides[place];
    return tensor_slice(x, place, SIZE(0), MINUS(DIM(x, place), taps - 1), 1);
}

/* Fills in the indices and weights of result `i`. If it is to read a run of neighbours, the run
 * stops at an edge, and that element has the weights of those past it. */
static void weigh_taps(const struct resizing *axis, const struct filter *filter, int64_t i,
                       bool in_runs, union element *indices, union element *weights) {
    double at = fmin(fmax(locate(axis, i), -1), (double)axis->length), total = 0;
    double first = floor(at - filter->radius) + 1;
    if (in_runs)
        indices[i].integer = MIN(index_at(axis, first).integer, axis->length - filter->taps);
    for (int64_t tap = 0; tap < filter->taps; tap++) {
        double source = first + (double)tap;
        bool outside = source < 0 || source >= (double)axis->length;
        double weight =
            outside && filter->excludes_outside ? 0 : filter_weight(filter, source - at);
        union element index = index_at(axis, source);
        if (!in_runs)
            indices[i * filter->taps + tap] = index;
        weights[in_runs ? index.integer - indices[i].integer : tap].real += weight;
        total += weight;
    }
    for (int64_t tap = 0; tap < filter->taps && total != 0; tap++)
        weights[tap].real /= total;
}

/* `x` has the taps of one more axis, and `shares` their weights. */
static struct pending_sum extend_sum(struct pending_sum sum, struct tensor x, struct tensor shares,
                                     int64_t taps) {
    if (sum.axes > 0)
        shares = APPLY(MULTIPLY, append_axis(sum.weights, 1), shares);
    return (struct pending_sum){
        .elements = x, .weights = shares, .axes = sum.axes + 1, .taps = sum.taps * taps};
}

static struct pending_sum add_regular_taps(struct pending_sum sum, int place,
                                           const struct resizing *axis) {
    if (sum.taps * 2 > MAX_JOINT_TAPS)
        sum = take_sum(sum);
    struct tensor x = regular_take(append_axis(sum.elements, 2), place, regular_of(axis), 2);
    return extend_sum(sum, x, regular_weights(x, place, regular_of(axis)), 2);
}

/* A run needs one index, and is read in few loads. But near an edge it has taps that weigh nothing,
 * which would spread an infinity. */
static struct pending_sum add_taps(struct pending_sum sum, int place, const struct resizing *axis,
                                   bool is_finite) {
    struct builder *builder = sum.elements.node->builder;
    enum gpufuse_dtype dtype = dtype_widened(tensor_dtype(sum.elements));
    struct filter filter = read_filter(builder, axis);
    bool in_runs = is_finite && filter.taps <= axis->length;
    struct shape sizes = SHAPE(axis->size, filter.taps);
    struct shape index_sizes = in_runs ? SHAPE(axis->size, 1) : sizes;
    union element *weights = builder_table(builder, size_pin(builder_count(builder, sizes)));
    union element *indices = builder_table(builder, size_pin(shape_count(index_sizes)));
    for (int64_t i = 0; i < axis->size; i++)
        weigh_taps(axis, &filter, i, in_runs, indices, &weights[i * filter.taps]);
    for (int64_t i = 0; i < axis->size * filter.taps; i++)
        weights[i] = element_of(dtype, weights[i].real);

    if (sum.taps * filter.taps > MAX_JOINT_TAPS)
        sum = take_sum(sum);
    struct tensor x = in_runs ? append_neighbours(sum.elements, place, filter.taps)
                              : append_axis(sum.elements, filter.taps);
    x = take(x, place, indices, index_sizes);
    struct tensor shares = lay_table(builder, dtype, weights, sizes, place, RANK(x));
    return extend_sum(sum, x, shares, filter.taps);
}

static bool holds_bytes(const struct node *node) {
    while (dtype_size(node->dtype) > 1 &&
           (node->primitive == NODE_VIEW ||
            (node->primitive == NODE_SCALAR &&
             (node->scalar == SCALAR_CAST || node->scalar == SCALAR_KEEP))))
        node = node->operands[0];
    return dtype_size(node->dtype) == 1;
}

static struct tensor extrapolate(struct tensor x, int place, const struct resizing *axis) {
    struct builder *builder = x.node->builder;
    union element *outside = builder_table(builder, axis->size);
    for (int64_t i = 0; i < axis->size; i++)
        outside[i].integer = locate(axis, i) < 0 || locate(axis, i) > (double)(axis->length - 1);
    return POINTWISE(
        "where(b, extrapolation_value, a)", x,
        lay_table(builder, GPUFUSE_BOOL, outside, SHAPE(axis->size, 1), place, RANK(x)));
}

void lower_resize(struct builder *builder) {
    struct tensor x = builder->in[0];
    enum gpufuse_dtype dtype = tensor_dtype(x);
    struct resizing axes[GPUFUSE_MAX_RANK] = {0};
    struct shape shape = read_axes(builder, axes);
    if (SAME(builder_count(builder, shape), 0)) {
        builder->out[0] = tensor_expand(tensor_number(builder, dtype, 0), shape);
        return;
    }
    REQUIRE(builder, !SAME(tensor_count(x), 0), "the empty input %s has nothing to enlarge",
            SHAPE_TEXT(x));
    /* Scales too near 1 to change any size change nothing, as in PyTorch and ONNX Runtime. */
    if (shape_equal(shape, tensor_shape(x)) && axes[0].transformation != CROP) {
        builder->out[0] = x;
        return;
    }

    bool nearest = attribute_integer(builder, "mode") == NEAREST;
    bool rounds = !nearest && !dtype_is_float(dtype);
    struct axes order = tensor_leading_order(&x, 1);
    struct pending_sum sum = {
        .elements = tensor_permute(rounds ? tensor_cast(x, GPUFUSE_F32) : x, order), .taps = 1};
    for (int place = 0; place < order.count; place++) {
        const struct resizing *axis = &axes[order.axis[place]];
        if (is_unchanged(axis))
            continue;
        if (nearest)
            sum.elements = take_nearest(sum.elements, place, axis);
        else if (axis->is_regular)
            sum = add_regular_taps(sum, place, axis);
        else
            sum = add_taps(sum, place, axis, holds_bytes(x.node));
    }
    x = take_sum(sum).elements;
    if (rounds)
        x = tensor_cast(APPLY(ROUND, x), dtype);
    for (int place = 0; place < order.count; place++) {
        const struct resizing *axis = &axes[order.axis[place]];
        if (axis->transformation == CROP && !is_unchanged(axis))
            x = extrapolate(x, place, axis);
    }
    builder->out[0] = tensor_unpermute(x, order);
}
