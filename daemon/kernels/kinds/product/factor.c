#include "daemon/kernels/kinds/product/factor.h"

/* A right factor may be the first columns of a wider copy, whose lines are whole vectors. The copy
 * then stands in for it, since sums past the result's edge are never stored. */
static void widen(const struct group *group, struct factor *factor) {
    const struct node *view = factor->node;
    if (view->primitive != NODE_VIEW || group_loads(group, view) ||
        view->operands[0]->primitive != NODE_STORE)
        return;
    const struct layout *layout = view->layout;
    struct size lines = TIMES(group->anchor->contraction->batch, factor->depth);
    if (shape_same(layout->shape, SHAPE(lines, factor->outer)) && SAME(layout->offset, 0) &&
        SAME(layout->strides[1], 1) && SURELY_DIVIDES(8, layout->strides[0]) &&
        SAME(TIMES(lines, layout->strides[0]), view->operands[0]->count)) {
        factor->node = view->operands[0];
        factor->outer = layout->strides[0];
    }
}

struct factor factor_of(const struct group *group, int which) {
    const struct contraction *sizes = group->anchor->contraction;
    struct factor factor = {.node = group->anchor->operands[which],
                            .outer = which == 0 ? sizes->m : sizes->n,
                            .depth = sizes->k,
                            .on_left = which == 0,
                            .depth_is_fast = group->depth_is_fast[which]};
    if (group->kind == UNIT_ATTENTION && which < 2) {
        factor.outer = which == 0 ? sizes->m : sizes->k;
        factor.depth = sizes->depth;
    }
    if (group->kind == UNIT_CONTRACTION && which == 1)
        widen(group, &factor);
    return factor;
}

int factor_lanes(const struct factor *factor, int most) {
    int lanes = size_alignment(factor->depth_is_fast ? factor->depth : factor->outer, most);
    return 2 * lanes >= most ? lanes : 1;
}

const struct index *factor_position(struct code *code, const struct factor *factor,
                                    const struct index *batch, const struct index *outer,
                                    const struct index *depth) {
    const struct index *place = factor->on_left
                                    ? index_scale_add(code, outer, factor->depth, depth)
                                    : index_scale_add(code, depth, factor->outer, outer);
    return index_scale_add(code, batch, TIMES(factor->outer, factor->depth), place);
}

int block_passes(const struct code *code, const struct factor_block *block) {
    return (int)divide_up(block->outer * block->depth / block->lanes, code->schedule.work_group);
}

void block_open(struct code *code, const struct factor_block *block, const char *unrolling) {
    bool by_depth = block->factor.depth_is_fast;
    int vectors = block->outer * block->depth / block->lanes;
    int per_line = (by_depth ? block->depth : block->outer) / block->lanes;
    if (unrolling)
        emit(code, "#pragma %s", unrolling);
    emit(code,
         "for (int pass = 0; pass < %d; pass++) {\n"
         "const uint slot = (uint)(pass * GROUP + item)%s;\n"
         "const int %s = slot / %d, %s = slot %% %d * %d;",
         block_passes(code, block),
         vectors % code->schedule.work_group ? PRINT(code, " %% %d", vectors) : "",
         by_depth ? "outer" : "depth", per_line, by_depth ? "depth" : "outer", per_line,
         block->lanes);
}

/* The coordinate along one axis, kept inside the factor. */
static const struct index *coordinate(struct code *code, const char *name, const char *first,
                                      struct size extent, int size, int lanes,
                                      struct value *inside) {
    const char *at = PRINT(code, "%s + %s", first, name);
    if (lanes > 1)
        at = PRINT(code, "(%s) >> %d", at, __builtin_ctz(lanes));
    if (code->tier == TIER_GENERAL || !SURELY_DIVIDES(size, extent)) {
        const char *last = code_size(code, "last", MINUS(OVER(extent, lanes), 1));
        if (inside)
            *inside = value_define(code, GPUFUSE_BOOL, 1, "-(%s <= %s)", at, last);
        at = PRINT(code, "min((index)(%s), %s)", at, last);
    }
    return index_lanes(code, index_declare(code, name, OVER(extent, lanes), at), lanes);
}

struct fetch block_fetch(struct code *code, const struct factor_block *block) {
    const struct factor *factor = &block->factor;
    struct fetch fetch = {0};
    const struct index *outer =
        coordinate(code, "outer", block->first_outer, factor->outer, block->outer,
                   factor->depth_is_fast ? 1 : block->lanes, NULL);
    const struct index *depth =
        coordinate(code, "depth", block->first_depth, factor->depth, block->depth,
                   factor->depth_is_fast ? block->lanes : 1, &fetch.inside);
    fetch.position = factor_position(code, factor, block->batch, outer, depth);
    return fetch;
}

struct value block_value(struct code *code, const struct factor_block *block, struct fetch fetch) {
    struct value value = evaluate(code, block->factor.node, fetch.position);
    if (fetch.inside.text)
        value = COMPUTE(code, WHERE, fetch.inside, value, value_number(code, value.dtype, 0));
    return value_spread(code, value, block->lanes);
}

void block_put(struct code *code, const struct factor_block *block, const char *element,
               struct value value) {
    for (int lane = 0; lane < block->lanes; lane++) {
        struct value places[] = {{.text = "outer"}, {.text = "depth"}};
        struct value *moving = &places[block->factor.depth_is_fast];
        moving->text = lane ? PRINT(code, "%s + %d", moving->text, lane) : moving->text;
        emit(code, "%s = %s;", template_fill(code, element, places, 2),
             value_part(code, value, lane, 1).text);
    }
}
