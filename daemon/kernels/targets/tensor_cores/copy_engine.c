#include "daemon/kernels/targets/tensor_cores/copy_engine.h"

#include "daemon/kernels/targets/tensor_cores/hopper.h"

#define MAP_BYTES 128
#define MAX_EXTENT (1 << 30)
#define MAX_WORK 0x1p30 /* products in one work-group */
#define SLICE_TURNS 4   /* tiles for each work-group's place on the device, in the least slice */

/* A wait of some seconds ends the kernel with an error, where it would otherwise hang. */
static const char signal_functions[] = //
    "void signal_start(uint signal, uint arrivals) {\n"
    "asm volatile(\"mbarrier.init.shared::cta.b64 [%0], %1;\"\n"
    "             :: \"r\"(signal), \"r\"(arrivals) : \"memory\");\n"
    "}\n\n"
    "void signal_expect(uint signal, uint bytes) {\n"
    "asm volatile(\"mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;\"\n"
    "             :: \"r\"(signal), \"r\"(bytes) : \"memory\");\n"
    "}\n\n"
    "void signal_arrive(uint signal) {\n"
    "asm volatile(\"mbarrier.arrive.shared::cta.b64 _, [%0];\" :: \"r\"(signal) : \"memory\");\n"
    "}\n\n"
    "void signal_await(uint signal, uint phase) {\n"
    "asm volatile(\"{ .reg .pred p; .reg .u32 tries;\\n\"\n"
    "    \"mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @p bra done; mov.u32 tries, 0;\\n\"\n"
    "    \"again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1, 2000; @p bra done;\\n\"\n"
    "    \"add.u32 tries, tries, 1; setp.lt.u32 p, tries, 4000000; @p bra again; trap;\\n\"\n"
    "    \"done: }\" :: \"r\"(signal), \"r\"(phase) : \"memory\");\n"
    "}\n\n"
    "void gather_warp(void) {\n"
    "asm volatile(\"bar.warp.sync -1;\" ::: \"memory\");\n"
    "}";

#define SET(field, type, rest)                                                                     \
    "    \"" HOPPER_MARKER "tensormap.replace.tile." field ".shared::cta.b1024." type              \
    " [%0], " rest ";\\n\"\n"

/* The empty round of bulk copies waits for the fence before it, which ptxas does not see to. */
static const char map_functions[] = //
    "void start_map(uint draft, uint lane) {\n"
    "asm volatile(\"st.shared.u32 [%0], 0;\" :: \"r\"(draft + 4 * lane) : \"memory\");\n"
    "gather_warp();\n"
    "}\n\n"
    "void finish_map(ulong map, uint draft) {\n"
    "gather_warp();\n"
    "asm volatile(\"" HOPPER_MARKER "tensormap.cp_fenceproxy.global.shared::cta\"\n"
    "    \".tensormap::generic.release.gpu.sync.aligned [%0], [%1], 128;\\n\"\n"
    "    :: \"l\"(map), \"r\"(draft) : \"memory\");\n"
    "}\n\n"
    "void adopt_maps(ulong pair) {\n"
    "asm volatile(\"" HOPPER_MARKER "fence.proxy.tensormap::generic.acquire.gpu [%0], 128;\\n\"\n"
    "    \"" HOPPER_MARKER "fence.proxy.tensormap::generic.acquire.gpu [%1], 128;\\n\"\n"
    "    \"cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;\"\n"
    "    :: \"l\"(pair), \"l\"(pair + 128) : \"memory\");\n"
    "}";

static const char set_array[] = //
    "void set_array(uint draft, global const ushort *first, uint last_axis) {\n"
    "asm volatile(\n"                    //
    SET("global_address", "b64", "%1")   //
    SET("rank", "b32", "%2")             //
    SET("elemtype", "b32", "6")          //
    SET("interleave_layout", "b32", "0") //
    SET("swizzle_mode", "b32", "3")      //
    SET("fill_mode", "b32", "0")         //
    "    :: \"r\"(draft), \"l\"(first), \"r\"(last_axis) : \"memory\");\n"
    "}";

static const char set_axis[] = //
    "void set_axis_${axis}(uint draft, uint extent, uint side, uint step) {\n"
    "asm volatile(\n"                           //
    SET("global_dim", "b32", "${axis}, %1")     //
    SET("box_dim", "b32", "${axis}, %2")        //
    SET("element_stride", "b32", "${axis}, %3") //
    "    :: \"r\"(draft), \"r\"(extent), \"r\"(side * step), \"r\"(step) : \"memory\");\n"
    "}";

static const char set_stride[] = //
    "void set_stride_${axis}(uint draft, ulong stride) {\n"
    "asm volatile(\n"                           //
    SET("global_stride", "b64", "${field}, %1") //
    "    :: \"r\"(draft), \"l\"(2 * stride) : \"memory\");\n"
    "}";

static const char request_box[] = //
    "void request_${rank}d(uint to, ulong map, uint signal${parameters}) {\n"
    "asm volatile(\"cp.async.bulk.tensor.${rank}d.shared::cluster.global\"\n"
    "    \".mbarrier::complete_tx::bytes [%0], [%1, {${corner}}], [%2];\"\n"
    "    :: \"r\"(to), \"l\"(map), \"r\"(signal)${operands} : \"memory\");\n"
    "}";

/* One of a factor's matrices, as it lies in memory. */
struct lines {
    struct size length, count, pitch;
};

/* Takes an axis of that extent off the end of the layout. False if it has no one stride. */
static bool take_axis(struct layout *layout, struct size extent, struct size *stride) {
    int last = (int)layout->shape.rank - 1;
    if (last < 0 || SAME(extent, 1) || !SURELY_DIVIDES(extent, layout->shape.dims[last]))
        return false;
    *stride = layout->strides[last];
    layout->strides[last] = TIMES(*stride, extent);
    layout->shape.dims[last] = OVER(layout->shape.dims[last], extent);
    layout->shape.rank -= SAME(layout->shape.dims[last], 1);
    return true;
}

static bool find_lines(const struct plan *plan, const struct group *group,
                       const struct factor *factor, struct lines *lines) {
    const struct node *node = factor->node;
    bool is_view = node->primitive == NODE_VIEW && !group_loads(group, node);
    const struct node *stored = is_view ? node->operands[0] : node;
    if (!group_loads(group, stored))
        return false;
    const struct plan_buffer *buffer = &plan->buffers[group->placements[stored->id].buffer];
    if (buffer->unaligned || (is_view && buffer->layout))
        return false;
    struct layout layout = is_view          ? *node->layout
                           : buffer->layout ? layout_collapse(buffer->layout)
                                            : layout_dense(SHAPE(node->count));
    struct size strides[2], extents[] = {factor->outer, factor->depth};
    int fast = factor->depth_is_fast, last = factor->on_left;
    if (!take_axis(&layout, extents[last], &strides[last]) ||
        !take_axis(&layout, extents[!last], &strides[!last]))
        return false;
    *lines =
        (struct lines){.length = extents[fast], .count = extents[!fast], .pitch = strides[!fast]};
    bool aligned = SURELY_DIVIDES(VECTOR, layout.offset) && SURELY_DIVIDES(VECTOR, lines->pitch);
    for (int i = 0; i < layout.shape.rank; i++)
        aligned &= SURELY_DIVIDES(VECTOR, layout.strides[i]);
    return aligned && SAME(strides[fast], 1);
}

bool engine_takes(const struct subject *subject, const struct local_tile *tile) {
    struct lines lines;
    if (!subject->target->has_copy_engine || !uses_wgmma(subject->target, subject->group))
        return false;
    for (const struct group *group = subject->group->sibling; group; group = group->sibling)
        if (subject->plan->buffers[group->placements[group_weights(group)->id].buffer].unaligned)
            return false;
    return find_lines(subject->plan, subject->group, &tile->block.factor, &lines) &&
           AT_MOST_AT_HAND(lines.length, lines.pitch) && AT_MOST_AT_HAND(lines.pitch, MAX_EXTENT) &&
           AT_MOST_AT_HAND(lines.count, MAX_EXTENT);
}

int engine_repeat(struct size tiles, double work, int at_once) {
    int64_t waves = divide_up(size_estimate(tiles), at_once);
    int64_t most = (int64_t)CLAMP(MAX_WORK / work, 1, MAX_REPEAT);
    return (int)divide_up(waves, divide_up(waves, most));
}

void engine_declare(struct code *code, struct size tiles, int at_once, int bunch,
                    struct outline *outline) {
    int repeat = code->schedule.repeat;
    code_add_function(code, signal_functions);
    code_add_function(code, map_functions);
    code_add_function(code, set_array);
    code_define(code, "AT_ONCE", at_once);
    code_define(code, "BUNCH", bunch);
    code_declare_size(code, "repeat", repeat);
    code_declare_size(code, "tile_count", tiles);
    const char *scratch = code_scratch(code);
    emit(
        code,
        "const ulong maps = ((ulong)%s + %s + 127) & ~127ul;\n"
        "const index first_tile = group / AT_ONCE * AT_ONCE * repeat + group %% AT_ONCE * BUNCH;\n"
        "#define TILE_OF(turn) (first_tile + (turn) / BUNCH * BUNCH * AT_ONCE + (turn) %% BUNCH)\n"
        "const index beyond = tile_count - first_tile, wave = BUNCH * AT_ONCE;\n"
        "const int turns = min(beyond / wave * BUNCH + min(beyond %% wave, (index)BUNCH), repeat);\n"
        "if (turns <= 0)\n"
        "    return;",
        scratch, code_size(code, "region", outline->scratch_bytes));
    outline->scratch_bytes = PLUS(outline->scratch_bytes, TIMES(PLUS(tiles, 1), 2 * MAP_BYTES));
    outline->work_groups =
        LESSER(OVER_UP(tiles, bunch), TIMES(OVER_UP(tiles, at_once * repeat), at_once));
    outline->slice_grain = at_once * (int)divide_up(SLICE_TURNS, repeat);
}

static const char *map_text(struct code *code, const char *pair, int which) {
    return PRINT(code, "maps + %s * 256ul + %d", pair, which * MAP_BYTES);
}

static int lines_of_tile(const struct local_tile *tile) {
    return tile->block.factor.depth_is_fast ? tile->block.outer : tile->block.depth;
}

struct boxed_array engine_array(struct code *code, const struct local_tile *tile) {
    const struct factor *factor = &tile->block.factor;
    const struct index *zero = index_constant(code, 0);
    struct lines lines;
    struct location corner;
    if (!find_lines(code->plan, code->group, factor, &lines) ||
        !locate(code, factor->node, factor_position(code, factor, tile->block.batch, zero, zero),
                &corner))
        arena_fail(code->arena, GPUFUSE_ERROR_UNSUPPORTED, "a schedule does not fit its kernel");
    code_rely_on(code, lines.length, lines.pitch);
    code_rely_on(code, lines.pitch, MAX_EXTENT);
    code_rely_on(code, lines.count, MAX_EXTENT);
    const char *buffer = code_buffer(code, corner.buffer, false);
    return (struct boxed_array){.first =
                                    PRINT(code, "%s + %s", buffer, index_text(code, corner.place)),
                                .rank = 2,
                                .axes = {{.extent = lines.length, .side = PANEL, .step = 1},
                                         {.extent = lines.count,
                                          .stride = lines.pitch,
                                          .side = lines_of_tile(tile),
                                          .step = 1}}};
}

/* A matrix's boxes follow from its kernel's tiles. Those of other arrays are arguments. */
static void describe_axis(struct code *code, const char *draft, const struct boxed_array *array,
                          int i) {
    const struct boxed_axis *axis = &array->axes[i];
    bool is_fixed = i == 0 || array->rank <= 2;
    const char *extent = code_size(code, "size", axis->extent);
    const char *side = is_fixed ? NUMBER(code, axis->side) : code_size(code, "side", axis->side);
    const char *step = is_fixed ? NUMBER(code, axis->step) : code_size(code, "step", axis->step);
    code_add_function(code, FILL(code, set_axis, "axis", NUMBER(code, i)));
    emit(code, "set_axis_%d(%s, %s, %s, %s);", i, draft, extent, side, step);
    if (i == 0)
        return;
    code_add_function(
        code, FILL(code, set_stride, "axis", NUMBER(code, i), "field", NUMBER(code, i - 1)));
    emit(code, "set_stride_%d(%s, %s);", i, draft, code_size(code, "stride", axis->stride));
}

void engine_describe_arrays(struct code *code, const char *pair, const char *drafts,
                            const struct boxed_array *first, const struct boxed_array *second) {
    for (int which = 0; which < 2; which++) {
        const struct boxed_array *array = which ? second : first;
        const char *draft = PRINT(code, "%s + %d", drafts, which * MAP_BYTES);
        emit(code, "start_map(%s, lane);\nif (lane == 0) {\nset_array(%s, %s, %d);", draft, draft,
             array->first, array->rank - 1);
        for (int i = 0; i < array->rank; i++)
            describe_axis(code, draft, array, i);
        emit(code, "}\nfinish_map(%s, %s);", map_text(code, pair, which), draft);
    }
    emit(code, "adopt_maps(%s);", map_text(code, pair, 0));
}

void engine_describe(struct code *code, const char *pair, const char *drafts,
                     const struct local_tile *first, const struct local_tile *second) {
    struct boxed_array left = engine_array(code, first), right = engine_array(code, second);
    engine_describe_arrays(code, pair, drafts, &left, &right);
}

void engine_request_box(struct code *code, const char *pair, int which, const char *to, int rank,
                        const char *const *corner, const char *signal) {
    const char *parameters = "", *list = "", *operands = "", *arguments = "";
    for (int i = 0; i < rank; i++) {
        parameters = PRINT(code, "%s, int at_%d", parameters, i);
        list = PRINT(code, "%s%s%%%d", list, i ? ", " : "", 3 + i);
        operands = PRINT(code, "%s, \"r\"(at_%d)", operands, i);
        arguments = PRINT(code, "%s, %s", arguments, corner[i]);
    }
    code_add_function(code, FILL(code, request_box,          //
                                 "rank", NUMBER(code, rank), //
                                 "parameters", parameters,   //
                                 "corner", list,             //
                                 "operands", operands));
    emit(code, "request_%dd(base + %s, %s, %s%s);", rank, to, map_text(code, pair, which), signal,
         arguments);
}

void engine_request(struct code *code, const char *pair, int which, const struct local_tile *tile,
                    const char *signal) {
    const struct factor_block *block = &tile->block;
    bool by_depth = block->factor.depth_is_fast;
    int panel_bytes = lines_of_tile(tile) * LINE_BYTES;
    for (int panel = 0; panel < tile_bytes(tile) / panel_bytes; panel++) {
        const char *corner[] = {PRINT(code, "%s + %d",
                                      by_depth ? block->first_depth : block->first_outer,
                                      panel * PANEL),
                                by_depth ? block->first_outer : block->first_depth};
        engine_request_box(code, pair, which,
                           PRINT(code, "%s + %d", tile->offset, panel * panel_bytes), 2, corner,
                           signal);
    }
}
