/* The tile copy: cp.async where a factor lies in memory as it is, else through registers. */
#include "daemon/kernels/targets/tensor_cores/halves.h"
#include "daemon/kernels/targets/tensor_cores/tensor_cores.h"

#define TILE_ALIGNMENT 1024

bool tensor_cores_suit(const struct subject *subject) {
    const struct group *group = subject->group;
    struct node *const *factors = group->anchor->operands;
    enum gpufuse_dtype dtype = factors[0]->dtype;
    if (subject->target->matrix == MATRIX_PORTABLE || factors[1]->dtype != dtype)
        return false;
    if (group->kind == UNIT_ATTENTION)
        return dtype_is_half(dtype) && factors[2]->dtype == dtype;
    return dtype_is_half(dtype) || (dtype == GPUFUSE_I8 && subject->target->multiplies_bytes) ||
           (dtype == GPUFUSE_F64 && subject->target->multiplies_doubles) ||
           (dtype == GPUFUSE_F32 && subject->plan->graph->precision == PRECISION_TF32);
}

/* wgmma would cut an f32 to tf32 and not round it. */
bool uses_wgmma(const struct target *target, const struct group *group) {
    return target->matrix == MATRIX_WGMMA && dtype_is_half(group->anchor->operands[0]->dtype);
}

/* Only elements of 16 and 64 bits can be transposed on their way to the tensor cores. */
struct local_tile tile_of(const struct group *group, int which, int outer, int depth) {
    struct factor factor = factor_of(group, which);
    factor.depth_is_fast |= !dtype_is_half(factor.node->dtype) && factor.node->dtype != GPUFUSE_F64;
    int lanes = factor_lanes(&factor, ACCESS_BYTES / (int)dtype_size(factor.node->dtype));
    return (struct local_tile){
        .block = {.factor = factor, .outer = outer, .depth = depth, .lanes = lanes}};
}

void tile_aim(struct local_tile *tile, const struct index *batch, const char *first_outer,
              const char *first_depth) {
    tile->block.batch = batch;
    tile->block.first_outer = first_outer;
    tile->block.first_depth = first_depth;
}

int tile_bytes(const struct local_tile *tile) {
    const struct factor_block *block = &tile->block;
    int fast = block->factor.depth_is_fast ? block->depth : block->outer;
    int64_t panels = divide_up(fast * (int64_t)dtype_size(block->factor.node->dtype), LINE_BYTES);
    return (int)panels * (block->outer * block->depth / fast) * LINE_BYTES;
}

bool tiles_fit(const struct target *target, int bytes) {
    return (size_t)bytes + TILE_ALIGNMENT <= target->tile_bytes;
}

void tiles_declare(struct code *code, int bytes) {
    code_add_function(code, "uint chunk_offset(uint line, uint chunk, uint lines) {\n"
                            "return (chunk / 8 * lines + line) * 128 + ((chunk ^ line) & 7) * 16;\n"
                            "}");
    emit_first(code, "local uint4 memory[%d];", (bytes + TILE_ALIGNMENT) / ACCESS_BYTES);
    emit(code,
         "const uint base = ((uint)(size_t)memory + 1023) & ~1023u;\n"
         "local uchar *tiles = (local uchar *)memory + (base - (uint)(size_t)memory);\n"
         "const uint warp = %s((uint)item / 32), lane = (uint)item %% 32;",
         function_of_uniform(code));
}

/* The copy fills with zeros whatever it is not told to read. */
static bool copy_directly(struct code *code, const struct factor_block *block, struct fetch fetch) {
    struct location location;
    int bytes = block->lanes * (int)dtype_size(block->factor.node->dtype);
    if (bytes < 8 || !locate(code, block->factor.node, fetch.position, &location) ||
        location.inside.lanes > 1 ||
        buffer_access_lanes(code, location.buffer, location.place) != block->lanes)
        return false;

    struct value inside = fetch.inside.text ? fetch.inside : location.inside;
    if (fetch.inside.text && location.inside.text)
        inside = COMPUTE(code, AND, fetch.inside, location.inside);
    const char *function = PRINT(code, "copy_%d", bytes);
    code_add_function(code,
                      PRINT(code,
                            "void %s(uint to, global const void *from, int inside) {\n"
                            "asm volatile(\"cp.async.%s.shared.global [%%0], [%%1], %d, %%2;\"\n"
                            "             :: \"r\"(to), \"l\"(from), \"r\"(inside & %d));\n"
                            "}",
                            function, bytes == ACCESS_BYTES ? "cg" : "ca", bytes, bytes));
    const char *first = index_text(code, index_first_lane(code, location.place));
    emit(code, "%s(base + to, %s + %s, %s);", function, code_buffer(code, location.buffer, false),
         first, inside.text ? inside.text : "-1");
    return true;
}

/* Copies the vector at `outer` and `depth`, and ends the loop that declared them. */
static void copy_vector(struct code *code, const struct local_tile *tile) {
    const struct factor_block *block = &tile->block;
    enum gpufuse_dtype dtype = block->factor.node->dtype;
    bool by_depth = block->factor.depth_is_fast;
    const char *fast = by_depth ? "depth" : "outer";
    int size = (int)dtype_size(dtype);
    emit(code, "const uint to = %s + chunk_offset(%s, %s * %du / 16, %d) + %s * %du %% 16;",
         tile->offset, by_depth ? "outer" : "depth", fast, size,
         by_depth ? block->outer : block->depth, fast, size);
    struct fetch fetch = block_fetch(code, block);
    const struct node *node = block->factor.node;
    if (block->lanes == HALVES_EACH && halves_are_codes(code, node, fetch.position)) {
        halves_add_type(code);
        emit(code, "halves codes;");
        halves_fetch(code, "codes", node, fetch.position, NULL);
        emit(code, "*(local uint4 *)(tiles + to) = %s;",
             halves_part(code, "codes", node, fetch.position, 0, fetch.inside).text);
    } else if (!copy_directly(code, block, fetch)) {
        const char *bits = value_encode(code, block_value(code, block, fetch), dtype);
        const char *word = size * block->lanes == 1 ? "uchar"
                           : size * block->lanes == 2
                               ? "ushort"
                               : storage_name(code, GPUFUSE_U32, size * block->lanes / 4);
        emit(code, "*(local %s *)(tiles + to) = as_%s(%s);", word, word, bits);
    }
    emit(code, "}");
}

void tile_fill(struct code *code, const struct local_tile *tile) {
    block_open(code, &tile->block, block_passes(code, &tile->block) > 16 ? "unroll 8" : "unroll");
    copy_vector(code, tile);
}

void tile_fill_band(struct code *code, const struct local_tile *tile) {
    int per_line = tile->block.depth / tile->block.lanes;
    emit(code,
         "#pragma unroll 2\n"
         "for (uint slot = lane; slot < %d; slot += 32) {\n"
         "const int outer = warp * 16 + slot / %d, depth = slot %% %d * %d;",
         16 * per_line, per_line, per_line, tile->block.lanes);
    copy_vector(code, tile);
}

void tiles_end_round(struct code *code) {
    emit(code, "asm volatile(\"cp.async.commit_group;\");");
}

void tiles_await(struct code *code, int pending) {
    emit(code, "asm volatile(\"cp.async.wait_group %d;\" ::: \"memory\");", pending);
    if (uses_wgmma(code->target, code->group))
        emit(code, PUBLISH);
    emit(code, "barrier(CLK_LOCAL_MEM_FENCE);");
}
