/* The two matrix steps. mma.sync is issued by a warp, on fragments that ldmatrix brings to its
 * registers. wgmma is issued by four warps, reads local memory itself, and runs while they go on.
 */
#include "daemon/kernels/targets/tensor_cores/hopper.h"
#include "daemon/kernels/targets/tensor_cores/tensor_cores.h"

#define BAND 16
#define STEP_BYTES 32 /* of depth, that one instruction takes */

struct sums sums_share(struct code *code, const char *name, int rows, int columns, int across) {
    int down = code->schedule.group / WARP / across;
    return (struct sums){name,
                         rows / BAND / down,
                         columns / across,
                         BAND * down,
                         PRINT(code, "warp / %d * 16", across),
                         across > 1 ? PRINT(code, "warp %% %d * %d", across, columns / across)
                                    : "0"};
}

void sums_declare(struct code *code, const struct sums *sums) {
    emit(code, "float %s[%d][%d][4] = {{{0}}};", sums->name, sums->bands, sums->columns / 8);
}

static const char *operand_type(const struct tile *tile) {
    enum gpufuse_dtype dtype = tile->block.factor.node->dtype;
    return dtype == GPUFUSE_F32 ? "tf32" : dtype_name(dtype);
}

static int step_count(const struct tile *tile) {
    return tile->block.depth * (int)dtype_size(tile->block.factor.node->dtype) / STEP_BYTES;
}

/* Four 8 by 8 matrices: 16 of the outer axis from `outer` on, by one step of depth. */
static const char *fragment_text(struct code *code, const struct tile *tile, const char *outer) {
    const struct block *block = &tile->block;
    bool by_depth = block->factor.depth_is_fast, rounds = block->factor.node->dtype == GPUFUSE_F32;
    const char *name = by_depth ? "load_fragment" : "load_turned_fragment";
    code_add_function(
        code,
        PRINT(
            code,
            "uint4 %s(uint from) {\n"
            "uint a, b, c, d;\n"
            "asm volatile(\"ldmatrix.sync.aligned.m8n8.x4%s.shared.b16 {%%0, %%1, %%2, %%3}, [%%4];\"\n"
            "             : \"=r\"(a), \"=r\"(b), \"=r\"(c), \"=r\"(d) : \"r\"(from) : \"memory\");\n"
            "%s"
            "return (uint4)(a, b, c, d);\n"
            "}",
            name, by_depth ? "" : ".trans",
            rounds ? "asm(\"cvt.rna.tf32.f32 %0, %0; cvt.rna.tf32.f32 %1, %1;\"\n"
                     "    \"cvt.rna.tf32.f32 %2, %2; cvt.rna.tf32.f32 %3, %3;\"\n"
                     "    : \"+r\"(a), \"+r\"(b), \"+r\"(c), \"+r\"(d));\n"
                   : ""));
    const char *outer_half = block->factor.on_left ? "lane / 8 % 2" : "lane / 16";
    const char *depth_half = block->factor.on_left ? "lane / 16" : "lane / 8 % 2";
    const char *offset = by_depth ? PRINT(code, "%s + %s * 8 + lane %% 8, step * 2 + %s, %d", outer,
                                          outer_half, depth_half, block->outer)
                                  : PRINT(code, "step * 16 + %s * 8 + lane %% 8, (%s) / 8 + %s, %d",
                                          depth_half, outer, outer_half, block->depth);
    return PRINT(code, "%s(base + %s + chunk_offset(%s))", name, tile->offset, offset);
}

static void step_with_mma(struct code *code, const struct sums *sums, const struct tile *left,
                          const struct tile *right) {
    const char *type = operand_type(right);
    code_add_function(
        code,
        PRINT(
            code,
            "void multiply(float *sums, uint4 a, uint2 b) {\n"
            "asm(\"mma.sync.aligned.m16n8k%d.row.col.f32.%s.%s.f32 \"\n"
            "    \"{%%0, %%1, %%2, %%3}, {%%4, %%5, %%6, %%7}, {%%8, %%9}, {%%0, %%1, %%2, %%3};\"\n"
            "    : \"+f\"(sums[0]), \"+f\"(sums[1]), \"+f\"(sums[2]), \"+f\"(sums[3])\n"
            "    : \"r\"(a.x), \"r\"(a.y), \"r\"(a.z), \"r\"(a.w), \"r\"(b.x), \"r\"(b.y));\n"
            "}",
            right->block.depth / step_count(right), type, type));
    const char *top = PRINT(code, "%s + band * %d", sums->top, sums->band_step);
    emit(code,
         "#pragma unroll\n"
         "for (uint step = 0; step < %d; step++) {\n"
         "uint4 a[%d];\n"
         "#pragma unroll\n"
         "for (uint band = 0; band < %d; band++)\n"
         "    a[band] = %s;",
         step_count(right), sums->bands, sums->bands,
         left ? fragment_text(code, left, top) : "weights[band][step]");
    emit(code,
         "#pragma unroll\n"
         "for (uint pair = 0; pair < %d; pair++) {\n"
         "const uint4 b = %s;\n"
         "#pragma unroll\n"
         "for (uint band = 0; band < %d; band++) {\n"
         "multiply(%s[band][2 * pair], a[band], b.lo);\n"
         "multiply(%s[band][2 * pair + 1], a[band], b.hi);\n"
         "}\n}\n}",
         sums->columns / BAND,
         fragment_text(code, right, PRINT(code, "%s + pair * 16", sums->edge)), sums->bands,
         sums->name, sums->name);
}

/* The operands of an instruction that names all the sums of one band: "%0, ..." or their bindings.
 */
static const char *list_sums(struct code *code, const struct sums *sums, bool bindings) {
    struct text list = {0};
    for (int i = 0; i < sums->columns / 2; i++) {
        if (bindings)
            text_print(code->arena, &list, "%s\"+f\"(%s[band][%d][%d])",
                       i == 0  ? ""
                       : i % 4 ? ", "
                               : ",\n      ",
                       sums->name, i / 4, i % 4);
        else
            text_print(code->arena, &list, "%s%%%d", i == 0 ? "" : i % 16 ? "," : ",\"\n    \"", i);
    }
    return text_string(&list);
}

/* Where a step's part of the tile starts, how far apart its panels are, that groups of eight lines
 * follow one another, and that chunks are permuted over 128 bytes. */
static const char *descriptor_text(struct code *code, const struct tile *tile, const char *outer) {
    const struct block *block = &tile->block;
    code_add_function(code, "ulong describe(uint start, ulong panel_bytes) {\n"
                            "return start >> 4 | panel_bytes << 12 | 64ul << 32 | 1ul << 62;\n"
                            "}");
    const char *start =
        block->factor.depth_is_fast
            ? PRINT(code, "(step / 4 * %d + %s) * 128 + step %% 4 * 32", block->outer, outer)
            : PRINT(code, "((%s) / 64 * %d + step * 16) * 128", outer, block->depth);
    return PRINT(code, "describe(base + %s + %s, %d)", tile->offset, start,
                 block->factor.depth_is_fast ? 16 : block->depth * LINE_BYTES);
}

static void emit_hopper(struct code *code, const char *instruction) {
    emit(code, "asm volatile(\"" HOPPER_MARKER "wgmma.%s;\" ::: \"memory\");", instruction);
}

static void step_with_wgmma(struct code *code, const struct sums *sums, const struct tile *left,
                            const struct tile *right, bool adds) {
    int next = sums->columns / 2;
    const char *type = operand_type(right), *operands, *bindings;
    const char *top = PRINT(code, "warp / 4 * 64 + band * %d", sums->band_step);
    bool right_turned = !right->block.factor.depth_is_fast;
    if (left) {
        operands = PRINT(code, "%%%d, %%%d, %%%d, 1, 1, %d, %d", next + 2, next, next + 1,
                         !left->block.factor.depth_is_fast, right_turned);
        bindings = PRINT(code, "\"l\"(%s)", descriptor_text(code, left, top));
    } else {
        operands = PRINT(code, "{%%%d, %%%d, %%%d, %%%d}, %%%d, %%%d, 1, 1, %d", next + 2, next + 3,
                         next + 4, next + 5, next, next + 1, right_turned);
        bindings = "\"r\"(weights[band][step].x), \"r\"(weights[band][step].y),\n"
                   "      \"r\"(weights[band][step].z), \"r\"(weights[band][step].w)";
    }
    emit_hopper(code, "fence.sync.aligned");
    for (int step = 0; step < (adds ? 1 : 2); step++)
        emit(
            code,
            "#pragma unroll\n"
            "for (uint spot = %d; spot < %d; spot++) {\n"
            "const uint step = spot / %d, band = spot %% %d;\n"
            "asm volatile(\"" HOPPER_MARKER "wgmma.mma_async.sync.aligned.m64n%dk16.f32.%s.%s {\"\n"
            "    \"%s}, %s;\"\n"
            "    : %s\n"
            "    : \"l\"(%s), \"n\"(%d),\n"
            "      %s);\n"
            "}",
            step * sums->bands, (adds || step ? step_count(right) : 1) * sums->bands, sums->bands,
            sums->bands, sums->columns, type, type, list_sums(code, sums, false), operands,
            list_sums(code, sums, true), descriptor_text(code, right, "0"), adds || step, bindings);
    emit_hopper(code, "commit_group.sync.aligned");
}

void matrix_step(struct code *code, const struct sums *sums, const struct tile *left,
                 const struct tile *right, bool adds) {
    if (uses_wgmma(code->target, code->group))
        step_with_wgmma(code, sums, left, right, adds);
    else
        step_with_mma(code, sums, left, right);
}

/* The empty instruction keeps the compiler from reading the sums before the wait. */
void matrix_await(struct code *code, const struct sums *sums, int pending) {
    if (!uses_wgmma(code->target, code->group))
        return;
    emit_hopper(code, PRINT(code, "wait_group.sync.aligned %d", pending));
    if (pending == 0)
        emit(code,
             "#pragma unroll\n"
             "for (int i = 0; i < %d; i++)\n"
             "    asm volatile(\"\" : \"+f\"(%s[i / %d][i / 4 %% %d][i %% 4]) :: \"memory\");",
             sums->bands * sums->columns / 2, sums->name, sums->columns / 2, sums->columns / 8);
}
