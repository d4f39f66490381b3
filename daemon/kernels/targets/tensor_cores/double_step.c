/* The matrix step for f64: mma.sync with a depth of 4, on elements that each work-item loads for
 * itself. Only Hopper has the instruction of 16 rows, and only with that one reaches its peak. */
#include "daemon/kernels/targets/tensor_cores/tensor_cores.h"

static const char load_double[] = //
    "double load_double(local const uchar *tile, uint line, uint place, uint lines) {\n"
    "return *(local const double *)(tile + chunk_offset(line, place / 2, lines) + place % 2 * 8);\n"
    "}";

static const char multiply_whole[] = //
    "void multiply_f64(double *sums, double2 a, double b) {\n"
    "asm(\"mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 \"\n"
    "    \"{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};\"\n"
    "    : \"+d\"(sums[0]), \"+d\"(sums[1]), \"+d\"(sums[2]), \"+d\"(sums[3])\n"
    "    : \"d\"(a.x), \"d\"(a.y), \"d\"(b));\n"
    "}";

static const char multiply_by_halves[] = //
    "void multiply_f64(double *sums, double2 a, double b) {\n"
    "asm(\"mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%4}, {%6}, {%0, %1};\"\n"
    "    \"mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%2, %3}, {%5}, {%6}, {%2, %3};\"\n"
    "    : \"+d\"(sums[0]), \"+d\"(sums[1]), \"+d\"(sums[2]), \"+d\"(sums[3])\n"
    "    : \"d\"(a.x), \"d\"(a.y), \"d\"(b));\n"
    "}";

static const char steps[] = //
    "#pragma unroll\n"
    "for (uint step = 0; step < TILE_K / 4; step++) {\n"
    "const uint place = step * 4 + lane % 4;\n"
    "double2 a[${bands}];\n"
    "#pragma unroll\n"
    "for (uint band = 0; band < ${bands}; band++) {\n"
    "const uint line = ${top} + band * ${band_stride} + lane / 4;\n"
    "a[band] = (double2)(${upper}, ${lower});\n"
    "}\n"
    "#pragma unroll\n"
    "for (uint eight = 0; eight < ${eights}; eight++) {\n"
    "const uint line = ${edge} + eight * 8 + lane / 4;\n"
    "const double b = ${right};\n"
    "#pragma unroll\n"
    "for (uint band = 0; band < ${bands}; band++)\n"
    "    multiply_f64(${sums}[band][eight], a[band], b);\n"
    "}\n"
    "}";

static const char *element_text(struct code *code, const struct local_tile *tile,
                                const char *outer) {
    const struct factor_block *block = &tile->block;
    if (block->factor.depth_is_fast)
        return PRINT(code, "load_double(tiles + %s, %s, place, %d)", tile->offset, outer,
                     block->outer);
    return PRINT(code, "load_double(tiles + %s, place, %s, %d)", tile->offset, outer, block->depth);
}

void double_step(struct code *code, const struct sums *sums, const struct local_tile *left,
                 const struct local_tile *right) {
    code_add_function(code, load_double);
    code_add_function(code,
                      code->target->matrix == MATRIX_WGMMA ? multiply_whole : multiply_by_halves);
    emit(code, "%s",
         FILL(code, steps,                                    //
              "bands", NUMBER(code, sums->bands),             //
              "top", sums->top,                               //
              "band_stride", NUMBER(code, sums->band_stride), //
              "upper", element_text(code, left, "line"),      //
              "lower", element_text(code, left, "line + 8"),  //
              "eights", NUMBER(code, sums->columns / 8),      //
              "edge", sums->edge,                             //
              "right", element_text(code, right, "line"),     //
              "sums", sums->name));
}
