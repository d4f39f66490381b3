/* Hopper's copy engine. One work-item asks for a whole tile, which arrives permuted as
 * tensor_cores.h describes, with zeros past the factor's edges. Arrivals are counted on a *signal*:
 * eight bytes of local memory, which change phase each time that all who are expected have come.
 *
 * The engine knows a matrix by a *map* in global memory. The host could make one only through CUDA,
 * so a warp writes it to scratch memory, for each tile of the result that it starts on. */
#pragma once

#include "daemon/kernels/targets/tensor_cores/tensor_cores.h"

#define DRAFT_BYTES 256 /* of local memory, in which a warp puts a pair of maps together */
#define MAX_REPEAT 16
#define MAX_ARRAY_RANK 5
#define ELEMENT_BYTES 2
#define VECTOR (ACCESS_BYTES / ELEMENT_BYTES)
#define PANEL (LINE_BYTES / ELEMENT_BYTES)

/* What a map says. The first axis is dense. A request brings a box, which has `side` elements along
 * each axis, `step` apart. */
struct boxed_array {
    const char *first; /* a pointer */
    int rank;
    struct boxed_axis {
        struct size extent, stride;
        int side, step;
    } axes[MAX_ARRAY_RANK];
};

/* Whether the device has the engine, and the tile's factor is aligned lines in memory. */
bool engine_takes(const struct subject *subject, const struct local_tile *tile);

/* How many tiles a work-group is to stay for, if each takes so many products and `at_once`
 * work-groups run together: as many as leave the fewest waves, within a bound on its work. That
 * counts the whole device even for a job in a batch, which may have few companions. */
int engine_repeat(struct size tiles, double work, int at_once);

/* Gives the work-group `turns` tiles, in runs of `bunch`; TILE_OF(turn) is the number of each.
 * Those that run together have neighbouring ones. Each tile has room for a pair of maps in scratch
 * memory, after what the outline has there.
 *
 * Adds the functions signal_start(signal, arrivals), signal_arrive(signal), signal_expect(signal,
 * bytes), which is an arrival too, and signal_await(signal, phase), which sees that phase out.
 * A signal that has been started must be published. */
void engine_declare(struct code *code, struct size tiles, int at_once, int bunch,
                    struct outline *outline);

/* For one whole warp: writes pair number `pair`, for the matrices that the tiles are aimed at.
 * `drafts` is an address in local memory. */
void engine_describe(struct code *code, const char *pair, const char *drafts,
                     const struct local_tile *first, const struct local_tile *second);
/* For one work-item: asks for a tile of the first or second matrix of that pair. */
void engine_request(struct code *code, const char *pair, int which, const struct local_tile *tile,
                    const char *signal);

/* The same two for any arrays. A matrix's has two axes. `to` counts bytes from `base`. */
struct boxed_array engine_array(struct code *code, const struct local_tile *tile);
void engine_describe_arrays(struct code *code, const char *pair, const char *drafts,
                            const struct boxed_array *first, const struct boxed_array *second);
void engine_request_box(struct code *code, const char *pair, int which, const char *to, int rank,
                        const char *const *corner, const char *signal);
