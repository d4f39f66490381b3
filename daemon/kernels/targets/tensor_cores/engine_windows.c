#include "daemon/kernels/targets/tensor_cores/engine_windows.h"

#include <math.h>

#define MAX_PLACES (MAX_ARRAY_RANK - 1)
#define MAX_STEP 8
#define MAX_SIDE 256             /* of a box, with the elements that its steps pass over */
#define MAX_COORDINATE (1 << 28) /* so that a sum of three is an int */
#define MAX_COUNT (INT64_C(1) << 38)

/* The axes of the results, from the fastest. The last is that of the samples. */
struct places {
    int count;
    struct place_axis {
        struct size length, results, step, taps, dilation, before;
        int shift; /* a box has 2^shift results */
    } axes[MAX_PLACES];
};

static const struct unfolding *windows_of(const struct group *group) {
    return group->anchor->contraction->windows;
}

/* A size that varies is taken to lie anywhere in the upper half of its class. */
static double boxes_along(const struct place_axis *axis, int shift) {
    double results = (double)size_estimate(axis->results), side = 1 << shift;
    if (axis->step.at_hand << shift > MAX_SIDE)
        return INFINITY;
    return axis->results.formula ? fmax((0.75 * results + (side - 1) / 2) / side, 1)
                                 : ceil(results / side);
}

/* Shares `bits` among so many axes that they need the fewest boxes, and returns that number. Among
 * equals, the faster axes get the longer sides. */
static double fit_box(struct place_axis *axes, int count, int bits) {
    axes->shift = bits;
    if (count == 1)
        return boxes_along(axes, bits);
    double least = INFINITY;
    for (int shift = bits; shift >= 0; shift--) {
        double boxes = boxes_along(axes, shift) * fit_box(axes + 1, count - 1, bits - shift);
        axes->shift = boxes < least ? shift : axes->shift;
        least = fmin(least, boxes);
    }
    fit_box(axes + 1, count - 1, bits - axes->shift);
    return least;
}

static struct places places_of(const struct group *group, int tile_rows) {
    const struct unfolding *windows = windows_of(group);
    struct places places = {0};
    for (int64_t i = windows->steps.rank - 1; i >= 0; i--)
        places.axes[places.count++] = (struct place_axis){.length = windows->lengths.dims[i],
                                                          .results = windows->steps.dims[i],
                                                          .step = windows->strides.dims[i],
                                                          .taps = windows->taps.dims[i],
                                                          .dilation = windows->dilations.dims[i],
                                                          .before = windows->before.dims[i]};
    places.axes[places.count++] = (struct place_axis){
        .length = windows->samples, .results = windows->samples, .step = SIZE(1), .taps = SIZE(1)};
    fit_box(places.axes, places.count, __builtin_ctz(tile_rows));
    return places;
}

static struct size box_count(const struct place_axis *axis) {
    return OVER_UP(axis->results, 1 << axis->shift);
}

static struct size reach_of(const struct place_axis *axis) {
    return PLUS(PLUS(axis->length, TIMES(axis->results, axis->step)),
                TIMES(axis->taps, axis->dilation));
}

static const struct node *loaded_beneath(const struct group *group, const struct node *node) {
    return group_loads(group, node) || node_is_leaf(node)
               ? node
               : loaded_beneath(group, node->operands[0]);
}

static bool has_plain_input(const struct subject *subject) {
    const struct group *group = subject->group;
    const struct unfolding *windows = windows_of(group);
    if (loaded_beneath(group, group->anchor->operands[0]) != windows->source ||
        !group_loads(group, windows->source))
        return false;
    const struct plan_buffer *buffer =
        &subject->plan->buffers[group->placements[windows->source->id].buffer];
    return !buffer->unaligned && !buffer->layout && SURELY_DIVIDES(VECTOR, windows->offset) &&
           SURELY_DIVIDES(VECTOR, windows->pitch) && SURELY_DIVIDES(VECTOR, windows->channels) &&
           AT_MOST_AT_HAND(windows->source->count, MAX_COUNT);
}

bool engine_takes_windows(const struct subject *subject, const struct tile_ring *ring) {
    if (windows_of(subject->group)->steps.rank >= MAX_PLACES ||
        !ring->left.block.factor.depth_is_fast || !ring->right.block.factor.depth_is_fast ||
        !engine_takes(subject, &ring->right) || !has_plain_input(subject))
        return false;
    struct places places = places_of(subject->group, ring->left.block.outer);
    bool takes = true;
    for (const struct place_axis *axis = places.axes; axis < places.axes + places.count; axis++)
        takes = takes && !axis->step.formula && axis->step.at_hand <= MAX_STEP &&
                AT_MOST_AT_HAND(reach_of(axis), MAX_COORDINATE) &&
                AT_MOST_AT_HAND(axis->before, MAX_COORDINATE);
    return takes;
}

struct size engine_rows(const struct group *group, const struct schedule *schedule) {
    if (!windows_of(group))
        return group->anchor->contraction->m;
    struct places places = places_of(group, schedule->tile_m);
    struct size rows = SIZE(schedule->tile_m);
    for (int i = 0; i < places.count; i++)
        rows = TIMES(rows, box_count(&places.axes[i]));
    return rows;
}

struct size engine_depth(const struct group *group) {
    const struct unfolding *windows = windows_of(group);
    return windows
               ? TIMES(shape_count(windows->taps), TIMES(OVER_UP(windows->channels, PANEL), PANEL))
               : group->anchor->contraction->k;
}

void windows_place(struct code *code) {
    struct places places = places_of(code->group, code->schedule.tile_m);
    emit(code, "index box = first_m / TILE_M;");
    for (int i = 0; i < places.count; i++) {
        code_declare_size(code, PRINT(code, "shift_%d", i), places.axes[i].shift);
        code_declare_size(code, PRINT(code, "results_%d", i), places.axes[i].results);
        if (i == places.count - 1)
            emit(code, "const index corner_%d = box << shift_%d;", i, i);
        else
            emit(code, "%s",
                 FILL(code,
                      "const index boxes_${i} = ((results_${i} - 1) >> shift_${i}) + 1;\n"
                      "const index corner_${i} = box % boxes_${i} << shift_${i};\n"
                      "box /= boxes_${i};",
                      "i", NUMBER(code, i)));
    }
}

const char *windows_row(struct code *code, const char *row) {
    int last = (int)windows_of(code->group)->steps.rank;
    const char *inside = "", *position = PRINT(code, "place_%d", last);
    const char *own = code_name(code, "own_row");
    emit(code, "index %s;\n{\nint rest = %s;", own, row);
    for (int i = 0; i <= last; i++) {
        emit(code, "%s",
             FILL(code,
                  i == last
                      ? "const index place_${i} = corner_${i} + rest;"
                      : "const index place_${i} = corner_${i} + (rest & ((1 << shift_${i}) - 1));\n"
                        "rest >>= shift_${i};",
                  "i", NUMBER(code, i)));
        inside = PRINT(code, "%s%splace_%d < results_%d", inside, i ? " && " : "", i, i);
    }
    for (int i = last - 1; i >= 0; i--)
        position = PRINT(code, "(%s * results_%d + place_%d)", position, i, i);
    emit(code, "%s = (%s ? %s : m) - first_m;\n}", own, inside, position);
    return own;
}

static struct boxed_array input_array(struct code *code, const struct local_tile *tile) {
    const struct unfolding *windows = windows_of(code->group);
    struct places places = places_of(code->group, tile->block.outer);
    const struct index *first = index_scale_add(code, tile->block.batch, windows->channels,
                                                index_constant(code, windows->offset));
    const char *buffer =
        code_buffer(code, code->group->placements[windows->source->id].buffer, false);
    struct boxed_array array = {.first = PRINT(code, "%s + %s", buffer, index_text(code, first)),
                                .rank = 1,
                                .axes = {{.extent = windows->channels, .side = PANEL, .step = 1}}};
    struct size stride = windows->pitch;
    code_rely_on(code, windows->source->count, MAX_COUNT);
    for (const struct place_axis *axis = places.axes; axis < places.axes + places.count; axis++) {
        code_rely_on(code, reach_of(axis), MAX_COORDINATE);
        code_rely_on(code, axis->before, MAX_COORDINATE);
        array.axes[array.rank++] = (struct boxed_axis){.extent = axis->length,
                                                       .stride = stride,
                                                       .side = 1 << axis->shift,
                                                       .step = (int)axis->step.at_hand};
        stride = TIMES(stride, axis->length);
    }
    return array;
}

/* With an axis of taps, the filters too are zeros past their channels. */
static struct boxed_array filter_array(struct code *code, const struct local_tile *tile) {
    const struct unfolding *windows = windows_of(code->group);
    struct boxed_array array = engine_array(code, tile);
    array.axes[array.rank++] = array.axes[1];
    array.axes[0].extent = windows->channels;
    array.axes[1] = (struct boxed_axis){
        .extent = shape_count(windows->taps), .stride = windows->channels, .side = 1, .step = 1};
    return array;
}

void windows_describe(struct code *code, const char *pair, const char *drafts,
                      const struct tile_ring *ring) {
    struct boxed_array input = input_array(code, &ring->left),
                       filters = filter_array(code, &ring->right);
    engine_describe_arrays(code, pair, drafts, &input, &filters);
}

int windows_open_steps(struct code *code) {
    struct places places = places_of(code->group, code->schedule.tile_m);
    emit(code, "int tap = 0;");
    for (int i = places.count - 2; i >= 0; i--)
        emit(code,
             "#pragma unroll 1\n"
             "for (int tap_%d = 0; tap_%d < %s; tap_%d++%s) {",
             i, i, code_size(code, "taps", places.axes[i].taps), i, i == 0 ? ", tap++" : "");
    emit(code, "#pragma unroll 1\nfor (int at = 0; at < %s; at += TILE_K) {",
         code_size(code, "channels", windows_of(code->group)->channels));
    return places.count;
}

void windows_request(struct code *code, const char *pair, const struct tile_ring *ring,
                     const char *signal) {
    struct places places = places_of(code->group, code->schedule.tile_m);
    const char *corner[MAX_ARRAY_RANK] = {"at"};
    for (int i = 0; i < places.count - 1; i++) {
        const char *step = code_size(code, "step", places.axes[i].step);
        const char *dilation = code_size(code, "dilation", places.axes[i].dilation);
        corner[1 + i] = PRINT(code, "corner_%d * %s + tap_%d * %s - %s", i, step, i, dilation,
                              code_size(code, "before", places.axes[i].before));
    }
    corner[places.count] = PRINT(code, "corner_%d", places.count - 1);
    engine_request_box(code, pair, 0, ring->left.offset, places.count + 1, corner, signal);
    engine_request_box(code, pair, 1, ring->right.offset, 3,
                       (const char *[]){"at", "tap", "first_n"}, signal);
}
