/* NVIDIA's tensor cores, through inline PTX: tiles in local memory, and the steps that multiply
 * them.
 *
 * A tile is cut along its fast axis into panels with lines of 128 bytes. The 16-byte chunks of a
 * line are permuted by the line's number, which is the form that wgmma reads and that lets ldmatrix
 * read without bank conflicts. Both steps leave their sums in the same registers, too. */
#pragma once

#include "daemon/kernels/kinds/product/factor.h"

#define WARP 32
#define WARP_GROUP 128
#define LINE_BYTES 128

/* Lets the engine and the tensor cores see what a work-item has put in local memory. */
#define PUBLISH "asm volatile(\"fence.proxy.async.shared::cta;\" ::: \"memory\");"

extern const struct kind tensor_core_product_kind, tensor_core_thin_kind,
    tensor_core_attention_kind;

/* Whether the factors suit that kind, and the device has room for its smallest tiles. */
bool tensor_cores_take_product(const struct subject *subject);
bool tensor_cores_take_thin_product(const struct subject *subject);
bool tensor_cores_take_attention(const struct subject *subject);

/* A function (x, bit) that gives the x of the work-item whose number differs by that bit. */
const char *function_of_swap(struct code *code);
/* A function (x) that tells the compiler that x is the same throughout the warp. */
const char *function_of_uniform(struct code *code);

/* Adds multiply(sums, a, b), which is one mma.sync. */
void function_of_multiply(struct code *code, enum gpufuse_dtype dtype);

/* Whether the unit's factors are all f16, bf16, i8 or f64, or f32 that may be rounded to tf32. */
bool tensor_cores_suit(const struct subject *subject);
bool uses_wgmma(const struct target *target, const struct group *group);

struct local_tile {
    struct factor_block block;
    const char *offset; /* in bytes from `tiles`; a multiple of 1024 */
};

/* The stages of a product, each with a tile of both factors. */
struct tile_ring {
    struct local_tile left, right;
    int stage_bytes, bytes;
};

/* A tile of `outer` by `depth` elements, with no place yet. */
struct local_tile tile_of(const struct group *group, int which, int outer, int depth);
void tile_aim(struct local_tile *tile, const struct index *batch, const char *first_outer,
              const char *first_depth);
int tile_bytes(const struct local_tile *tile);

/* Whether a kernel may have so many bytes of tiles, with what it takes to align them. */
bool tiles_fit(const struct target *target, int bytes);
/* Declares `tiles`, the local memory; `base`, its address in PTX; and `warp` and `lane`, which
 * is PTX's word for a work-item's place in its warp. */
void tiles_declare(struct code *code, int bytes);
/* Starts to fill a tile. Fills are awaited in rounds, oldest first. */
void tile_fill(struct code *code, const struct local_tile *tile);
/* The same for a tile whose depth is fast, where each warp fills the 16 lines of its own band. */
void tile_fill_band(struct code *code, const struct local_tile *tile);
void tiles_end_round(struct code *code);
/* Waits, with the whole work-group, until at most `pending` rounds are left. */
void tiles_await(struct code *code, int pending);

/* A warp's sums are `name`[bands][columns / 8][4]. A band has 16 rows. Element e of a four is in
 * row lane / 4 + e / 2 * 8 of its band, and in column lane % 4 * 2 + e % 2 of its eight. */
struct sums {
    const char *name;
    int bands, columns;
    int band_stride;  /* rows from one band to the next */
    const char *top;  /* the row of its first band, in the work-group's tile */
    const char *edge; /* its first column */
};

/* The warps stand in `across` columns; with wgmma that is 1. */
struct sums sums_share(struct code *code, const char *name, int rows, int columns, int across);
void sums_declare(struct code *code, const struct sums *sums);

/* Starts to add left times right to the sums; if `adds` is false it replaces them. If `left` is
 * NULL, that factor is in registers: `weights`[bands][depth / 16], a uint4 each, as mma.sync takes
 * it. */
void matrix_step(struct code *code, const struct sums *sums, const struct local_tile *left,
                 const struct local_tile *right, bool adds);
/* What that is for f64, in a product. */
void double_step(struct code *code, const struct sums *sums, const struct local_tile *left,
                 const struct local_tile *right);
/* Waits until at most `pending` steps are left. Sums may be read only when none is. */
void matrix_await(struct code *code, const struct sums *sums, int pending);
/* Keeps the compiler from moving work on the sums across this place. */
void sums_settle(struct code *code, const struct sums *sums);
