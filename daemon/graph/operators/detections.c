/* NonMaxSuppression, on the host, since each choice depends on those before it. Its arithmetic is
 * f32, so that near cases fall as in ONNX.
 *
 * A box is compared only with kept ones that lie near it. The contenders are the leaves of a binary
 * tree, in an order that keeps neighbours together, and each node bounds the kept boxes below it.
 */
#include "daemon/graph/operators/lowerings.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>

struct box {
    float low[2], high[2], area;
};

struct contender {
    float score;
    int64_t place, leaf;
    uint64_t spot; /* of its corner, along a Z-shaped curve */
};

static const struct box NO_BOX = {{INFINITY, INFINITY}, {-INFINITY, -INFINITY}, 0};

struct suppression {
    struct host_call *call;
    int64_t box_count, most;
    float most_overlap, least_score;
    struct box *boxes, *tree; /* whose root is 1, and whose node i has children 2i and 2i + 1 */
    struct contender *contenders;
    int64_t (*chosen)[3];
    size_t chosen_count;
};

static float real_at(const struct inline_tensor *x, int64_t place) {
    return (float)element_load(x->dtype, x->data, (size_t)place).real;
}

/* NULL if it is left out, or empty, as some exporters write that. */
static const struct inline_tensor *setting(const struct host_call *call, size_t input) {
    const struct inline_tensor *x = &call->in[input];
    int64_t count = x->data ? size_pin(shape_count(shape_from_public(&x->shape))) : 0;
    if (count > 1)
        arena_refuse(call->arena, "input %zu must be a single element", input);
    return count == 1 ? x : NULL;
}

static struct box read_box(const struct host_call *call, int64_t place, bool is_centred) {
    struct box box;
    for (int axis = 0; axis < 2; axis++) {
        float a = real_at(call->in, 4 * place + axis), b = real_at(call->in, 4 * place + axis + 2);
        box.low[axis] = is_centred ? a - b / 2 : fminf(a, b);
        box.high[axis] = is_centred ? a + b / 2 : fmaxf(a, b);
    }
    box.area = (box.high[0] - box.low[0]) * (box.high[1] - box.low[1]);
    return box;
}

static bool boxes_overlap(const struct box *a, const struct box *b, float most) {
    float height = MIN(a->high[0], b->high[0]) - MAX(a->low[0], b->low[0]);
    float width = MIN(a->high[1], b->high[1]) - MAX(a->low[1], b->low[1]);
    return height > 0 && width > 0 && height * width / (a->area + b->area - height * width) > most;
}

static int compare_contenders(const void *left, const void *right) {
    const struct contender *a = left, *b = right;
    if (a->score != b->score)
        return a->score > b->score ? -1 : 1;
    return (a->place > b->place) - (a->place < b->place);
}

static int compare_spots(const void *left, const void *right) {
    const struct contender *a = left, *b = right;
    return (a->spot > b->spot) - (a->spot < b->spot);
}

static void box_widen(struct box *bounds, const struct box *box) {
    for (int axis = 0; axis < 2; axis++) {
        bounds->low[axis] = fminf(bounds->low[axis], box->low[axis]);
        bounds->high[axis] = fmaxf(bounds->high[axis], box->high[axis]);
    }
}

static uint64_t spot_within(const struct box *bounds, const struct box *box) {
    uint64_t spot = 0;
    for (int axis = 0; axis < 2; axis++) {
        float share =
            (box->low[axis] - bounds->low[axis]) / (bounds->high[axis] - bounds->low[axis]);
        uint64_t digits = share > 0 && share < 1 ? (uint64_t)ldexpf(share, FLT_MANT_DIG) : 0;
        for (int bit = 0; bit < FLT_MANT_DIG; bit++)
            spot |= (digits >> bit & 1) << (2 * bit + axis);
    }
    return spot;
}

/* The leaves are numbered from `count` on. */
static void plant_tree(struct suppression *work, int64_t count) {
    struct contender *contenders = work->contenders;
    struct box bounds = NO_BOX;
    for (int64_t i = 0; i < count; i++)
        box_widen(&bounds, &work->boxes[contenders[i].place]);
    for (int64_t i = 0; i < count; i++)
        contenders[i].spot = spot_within(&bounds, &work->boxes[contenders[i].place]);
    qsort(contenders, (size_t)count, sizeof *contenders, compare_spots);
    for (int64_t i = 0; i < count; i++) {
        contenders[i].leaf = count + i;
        work->tree[i] = work->tree[count + i] = NO_BOX;
    }
}

static bool is_suppressed(const struct suppression *work, const struct box *box, int64_t node,
                          int64_t first_leaf) {
    const struct box *bounds = &work->tree[node];
    for (int axis = 0; axis < 2; axis++)
        if (!(bounds->low[axis] < box->high[axis] && box->low[axis] < bounds->high[axis]))
            return false;
    if (node >= first_leaf)
        return boxes_overlap(box, bounds, work->most_overlap);
    return is_suppressed(work, box, 2 * node, first_leaf) ||
           is_suppressed(work, box, 2 * node + 1, first_leaf);
}

static void choose_in_class(struct suppression *work, int64_t batch, int64_t class) {
    const struct inline_tensor *scores = &work->call->in[1];
    int64_t start = (batch * scores->shape.dims[1] + class) * work->box_count, count = 0, kept = 0;
    for (int64_t place = 0; place < work->box_count; place++) {
        float score = real_at(scores, start + place);
        if (score > work->least_score || (isnan(work->least_score) && !isnan(score)))
            work->contenders[count++] = (struct contender){.score = score, .place = place};
    }
    plant_tree(work, count);
    qsort(work->contenders, (size_t)count, sizeof *work->contenders, compare_contenders);
    for (int64_t i = 0; i < count && kept < work->most; i++) {
        host_call_check(work->call);
        const struct box *box = &work->boxes[work->contenders[i].place];
        if (is_suppressed(work, box, 1, count))
            continue;
        kept++;
        work->tree[work->contenders[i].leaf] = *box;
        for (int64_t node = work->contenders[i].leaf / 2; node > 0; node /= 2)
            box_widen(&work->tree[node], box);
        work->chosen =
            arena_grow(work->call->arena, work->chosen, work->chosen_count, sizeof *work->chosen);
        int64_t *row = work->chosen[work->chosen_count++];
        row[0] = batch, row[1] = class, row[2] = work->contenders[i].place;
    }
}

void compute_suppression(struct host_call *call) {
    struct arena *arena = call->arena;
    const struct gpufuse_shape *boxes = &call->in[0].shape, *scores = &call->in[1].shape;
    if (boxes->rank != 3 || scores->rank != 3 || boxes->dims[2] != 4 ||
        boxes->dims[0] != scores->dims[0] || boxes->dims[1] != scores->dims[2])
        arena_refuse(arena,
                     "the boxes %s and scores %s must be [batch, n, 4] and [batch, classes, n]",
                     shape_text(arena, shape_from_public(boxes)),
                     shape_text(arena, shape_from_public(scores)));
    const struct inline_tensor *most = setting(call, 2), *overlap = setting(call, 3),
                               *least = setting(call, 4);
    bool is_centred = operation_attribute(call->operation, "center_point_box")->value.integer;
    int64_t count = boxes->dims[0] > 0 ? boxes->dims[1] : 0;
    struct suppression work = {.call = call,
                               .box_count = count,
                               .most = most ? element_load(most->dtype, most->data, 0).integer : 0,
                               .most_overlap = overlap ? real_at(overlap, 0) : 0,
                               .least_score = least ? real_at(least, 0) : NAN,
                               .boxes = NEW_ARRAY(arena, struct box, count),
                               .tree = NEW_ARRAY(arena, struct box, 2 * count),
                               .contenders = NEW_ARRAY(arena, struct contender, count)};
    for (int64_t batch = 0; count > 0 && batch < boxes->dims[0]; batch++) {
        for (int64_t place = 0; place < count; place++)
            work.boxes[place] = read_box(call, batch * count + place, is_centred);
        for (int64_t class = 0; class < scores->dims[1]; class ++)
            choose_in_class(&work, batch, class);
    }
    call->out[0] =
        (struct inline_tensor){GPUFUSE_I64, {2, {(int64_t)work.chosen_count, 3}}, work.chosen};
}
