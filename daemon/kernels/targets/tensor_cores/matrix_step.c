/* The two matrix steps. mma.sync is issued by a warp, on fragments that ldmatrix brings to its
 * registers. wgmma is issued by four warps, reads local memory itself, and runs while they go on.
 */
#include "daemon/kernels/targets/tensor_cores/hopper.h"
#include "daemon/kernels/targets/tensor_cores/tensor_cores.h"

#define BAND 16
#define STEP_BYTES 32 /* of depth, that one instruction takes */

const char *function_of_swap(struct code *code) {
    code_add_function(
        code,
        "uint swap_in_warp(uint x, int step) {\n"
        "asm volatile(\"shfl.sync.bfly.b32 %0, %0, %1, 31, -1;\" : \"+r\"(x) : \"r\"(step));\n"
        "return x;\n"
        "}");
    return "swap_in_warp";
}

const char *function_of_uniform(struct code *code) {
    code_add_function(code, "uint uniform(uint x) {\n"
                            "asm volatile(\"shfl.sync.idx.b32 %0, %0, 0, 31, -1;\" : \"+r\"(x));\n"
                            "return x;\n"
                            "}");
    return "uniform";
}

struct sums sums_share(struct code *code, const char *name, int rows, int columns, int across) {
    int down = code->schedule.work_group / WARP / across;
    return (struct sums){
        .name = name,
        .bands = rows / BAND / down,
        .columns = columns / across,
        .band_stride = BAND * down,
        .top = PRINT(code, "warp / %d * 16", across),
        .edge = across > 1 ? PRINT(code, "warp %% %d * %d", across, columns / across) : "0"};
}

void sums_declare(struct code *code, const struct sums *sums) {
    emit(code, "%s %s[%d][%d][4] = {{{0}}};", type_name(code, code->group->anchor->dtype, 1),
         sums->name, sums->bands, sums->columns / 8);
}

static const char *operand_type(enum gpufuse_dtype dtype) {
    return dtype == GPUFUSE_F32 ? "tf32" : dtype == GPUFUSE_I8 ? "s8" : dtype_name(dtype);
}

static int step_count(const struct local_tile *tile) {
    return tile->block.depth * (int)dtype_size(tile->block.factor.node->dtype) / STEP_BYTES;
}

/* mma.sync */

static const char load_fragment[] = //
    "uint4 ${name}(uint from) {\n"
    "uint a, b, c, d;\n"
    "asm volatile(\"ldmatrix.sync.aligned.m8n8.x4${turn}.shared.b16 {%0, %1, %2, %3}, [%4];\"\n"
    "             : \"=r\"(a), \"=r\"(b), \"=r\"(c), \"=r\"(d) : \"r\"(from) : \"memory\");\n"
    "${round}"
    "return (uint4)(a, b, c, d);\n"
    "}";

static const char round_to_tf32[] = //
    "asm(\"cvt.rna.tf32.f32 %0, %0; cvt.rna.tf32.f32 %1, %1;\"\n"
    "    \"cvt.rna.tf32.f32 %2, %2; cvt.rna.tf32.f32 %3, %3;\"\n"
    "    : \"+r\"(a), \"+r\"(b), \"+r\"(c), \"+r\"(d));\n";

/* Four 8 by 8 matrices: 16 of the outer axis from `outer` on, by one step of depth. */
static const char fragment_by_depth[] = //
    "${name}(base + ${tile} + chunk_offset("
    "${outer} + ${outer_half} * 8 + lane % 8, step * 2 + ${depth_half}, ${lines}))";

static const char fragment_turned[] = //
    "${name}(base + ${tile} + chunk_offset("
    "step * 16 + ${depth_half} * 8 + lane % 8, (${outer}) / 8 + ${outer_half}, ${lines}))";

static const char multiply[] = //
    "void multiply_${type}(${sum} *sums, uint4 a, uint2 b) {\n"
    "asm(\"mma.sync.aligned.m16n8k${depth}.row.col.${sum_type}.${type}.${type}.${sum_type} \"\n"
    "    \"{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};\"\n"
    "    : \"+${r}\"(sums[0]), \"+${r}\"(sums[1]), \"+${r}\"(sums[2]), \"+${r}\"(sums[3])\n"
    "    : \"r\"(a.x), \"r\"(a.y), \"r\"(a.z), \"r\"(a.w), \"r\"(b.x), \"r\"(b.y));\n"
    "}";

void function_of_multiply(struct code *code, enum gpufuse_dtype dtype) {
    bool is_whole = dtype == GPUFUSE_I8;
    code_add_function(code, FILL(code, multiply,                                        //
                                 "sum", is_whole ? "int" : "float",                     //
                                 "sum_type", is_whole ? "s32" : "f32",                  //
                                 "r", is_whole ? "r" : "f",                             //
                                 "depth", NUMBER(code, STEP_BYTES / dtype_size(dtype)), //
                                 "type", operand_type(dtype)));
    code_define_text(code, "multiply", PRINT(code, "multiply_%s", operand_type(dtype)));
}

static const char mma_steps[] = //
    "#pragma unroll\n"
    "for (uint step = 0; step < ${steps}; step++) {\n"
    "uint4 a[${bands}];\n"
    "#pragma unroll\n"
    "for (uint band = 0; band < ${bands}; band++)\n"
    "    a[band] = ${left};\n"
    "#pragma unroll\n"
    "for (uint pair = 0; pair < ${pairs}; pair++) {\n"
    "const uint4 b = ${right};\n"
    "#pragma unroll\n"
    "for (uint band = 0; band < ${bands}; band++) {\n"
    "multiply(${sums}[band][2 * pair], a[band], b.lo);\n"
    "multiply(${sums}[band][2 * pair + 1], a[band], b.hi);\n"
    "}\n"
    "}\n"
    "}";

static const char *fragment_text(struct code *code, const struct local_tile *tile,
                                 const char *outer) {
    const struct factor_block *block = &tile->block;
    bool by_depth = block->factor.depth_is_fast, on_left = block->factor.on_left;
    bool rounds = block->factor.node->dtype == GPUFUSE_F32; /* such a tile is never turned */
    const char *name = rounds     ? "load_rounded_fragment"
                       : by_depth ? "load_fragment"
                                  : "load_turned_fragment";
    code_add_function(code, FILL(code, load_fragment,              //
                                 "name", name,                     //
                                 "turn", by_depth ? "" : ".trans", //
                                 "round", rounds ? round_to_tf32 : ""));
    return FILL(code, by_depth ? fragment_by_depth : fragment_turned, //
                "name", name,                                         //
                "tile", tile->offset,                                 //
                "outer", outer,                                       //
                "outer_half", on_left ? "lane / 8 % 2" : "lane / 16", //
                "depth_half", on_left ? "lane / 16" : "lane / 8 % 2", //
                "lines", NUMBER(code, by_depth ? block->outer : block->depth));
}

static void step_with_mma(struct code *code, const struct sums *sums, const struct local_tile *left,
                          const struct local_tile *right, bool adds) {
    if (!adds)
        emit(code, "#pragma unroll\nfor (int i = 0; i < %d; i++)\n    ((float *)%s)[i] = 0;",
             sums->bands * sums->columns / 2, sums->name);
    function_of_multiply(code, right->block.factor.node->dtype);
    const char *top = PRINT(code, "%s + band * %d", sums->top, sums->band_stride);
    const char *a = left ? fragment_text(code, left, top) : "weights[band][step]";
    const char *b = fragment_text(code, right, PRINT(code, "%s + pair * 16", sums->edge));
    emit(code, "%s",
         FILL(code, mma_steps,                             //
              "steps", NUMBER(code, step_count(right)),    //
              "bands", NUMBER(code, sums->bands),          //
              "pairs", NUMBER(code, sums->columns / BAND), //
              "left", a,                                   //
              "right", b,                                  //
              "sums", sums->name));
}

/* wgmma */

static const char wgmma_steps[] = //
    "#pragma unroll\n"
    "for (uint spot = ${first}; spot < ${end}; spot++) {\n"
    "const uint step = spot / ${bands}, band = spot % ${bands};\n"
    "asm volatile(\"" HOPPER_MARKER //
    "wgmma.mma_async.sync.aligned.m64n${columns}k16.f32.${type}.${type} {\"\n"
    "    \"${sum_operands}}, ${factor_operands};\"\n"
    "    : ${sums}\n"
    "    : \"l\"(${right}), \"n\"(${adds}),\n"
    "      ${left});\n"
    "}";

static const char weights_in_registers[] = //
    "\"r\"(weights[band][step].x), \"r\"(weights[band][step].y),\n"
    "      \"r\"(weights[band][step].z), \"r\"(weights[band][step].w)";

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
static const char *descriptor_text(struct code *code, const struct local_tile *tile,
                                   const char *outer) {
    const struct factor_block *block = &tile->block;
    code_add_function(
        code, "ulong describe(uint tile, uint part, uint panel_bytes) {\n"
              "return upsample(64u | 1u << 30, tile / 16 + (part / 16 + (panel_bytes << 12)));\n"
              "}");
    bool by_depth = block->factor.depth_is_fast;
    const char *corner = by_depth ? PRINT(code, "(%s) * 128", outer)
                                  : PRINT(code, "(%s) / 64 * %d", outer, block->depth * LINE_BYTES);
    const char *part =
        by_depth ? PRINT(code, "step / 4 * %d + step %% 4 * 32", block->outer * LINE_BYTES)
                 : "step * 2048";
    return PRINT(code, "describe(base + %s + %s, %s, %d)", tile->offset, corner, part,
                 by_depth ? 16 : block->depth * LINE_BYTES);
}

static void emit_hopper(struct code *code, const char *instruction) {
    emit(code, "asm volatile(\"" HOPPER_MARKER "wgmma.%s;\" ::: \"memory\");", instruction);
}

/* The left factor, the right, whether to add, both factors' signs, and which of them are turned.
 * Operands are numbered as they are bound: the sums, the right factor, `adds`, the left factor. */
static const char *list_factors(struct code *code, const struct sums *sums,
                                const struct local_tile *left, const struct local_tile *right) {
    int b = sums->columns / 2, adds = b + 1, a = b + 2;
    bool right_turned = !right->block.factor.depth_is_fast;
    if (left)
        return PRINT(code, "%%%d, %%%d, %%%d, 1, 1, %d, %d", a, b, adds,
                     !left->block.factor.depth_is_fast, right_turned);
    return PRINT(code, "{%%%d, %%%d, %%%d, %%%d}, %%%d, %%%d, 1, 1, %d", a, a + 1, a + 2, a + 3, b,
                 adds, right_turned);
}

static void emit_wgmma_steps(struct code *code, const struct sums *sums,
                             const struct local_tile *left, const struct local_tile *right,
                             int first, int end, bool adds) {
    const char *top = PRINT(code, "%s / 64 * 64 + band * %d", sums->top, sums->band_stride);
    const char *a =
        left ? PRINT(code, "\"l\"(%s)", descriptor_text(code, left, top)) : weights_in_registers;
    emit(code, "%s",
         FILL(code, wgmma_steps,                                        //
              "first", NUMBER(code, first * sums->bands),               //
              "end", NUMBER(code, end * sums->bands),                   //
              "bands", NUMBER(code, sums->bands),                       //
              "columns", NUMBER(code, sums->columns),                   //
              "type", operand_type(right->block.factor.node->dtype),    //
              "sum_operands", list_sums(code, sums, false),             //
              "factor_operands", list_factors(code, sums, left, right), //
              "sums", list_sums(code, sums, true),                      //
              "right", descriptor_text(code, right, "0"),               //
              "adds", NUMBER(code, adds),                               //
              "left", a));
}

/* Where the sums start from zero, the first step overwrites them. */
static void step_with_wgmma(struct code *code, const struct sums *sums,
                            const struct local_tile *left, const struct local_tile *right,
                            bool adds) {
    emit_hopper(code, "fence.sync.aligned");
    if (!adds)
        emit_wgmma_steps(code, sums, left, right, 0, 1, false);
    emit_wgmma_steps(code, sums, left, right, adds ? 0 : 1, step_count(right), true);
    emit_hopper(code, "commit_group.sync.aligned");
}

void matrix_step(struct code *code, const struct sums *sums, const struct local_tile *left,
                 const struct local_tile *right, bool adds) {
    if (uses_wgmma(code->target, code->group))
        step_with_wgmma(code, sums, left, right, adds);
    else if (right->block.factor.node->dtype == GPUFUSE_F64)
        double_step(code, sums, left, right);
    else
        step_with_mma(code, sums, left, right, adds);
}

void sums_settle(struct code *code, const struct sums *sums) {
    emit(code,
         "#pragma unroll\n"
         "for (int i = 0; i < %d; i++)\n"
         "    asm volatile(\"\" : \"+f\"(%s[i / %d][i / 4 %% %d][i %% 4]) :: \"memory\");",
         sums->bands * sums->columns / 2, sums->name, sums->columns / 2, sums->columns / 8);
}

void matrix_await(struct code *code, const struct sums *sums, int pending) {
    if (!uses_wgmma(code->target, code->group))
        return;
    emit_hopper(code, PRINT(code, "wait_group.sync.aligned %d", pending));
    if (pending == 0)
        sums_settle(code, sums);
}
