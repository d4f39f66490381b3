/* Hopper's copy engine. One work-item asks for a whole tile, which arrives permuted as
 * tensor_cores.h describes, with zeros past the factor's edges. Arrivals are counted on a *signal*:
 * eight bytes of local memory, which change phase each time that all who are expected have come.
 *
 * The engine knows a matrix by a *map* in global memory. The host could make one only through CUDA,
 * so a warp writes it to scratch memory, for each tile of the result that it starts on. */
#pragma once

#include "daemon/kernels/targets/tensor_cores/tensor_cores.h"

#define ENGINE_BYTES 512 /* of local memory: the drafts of two maps, then the signals */

/* Whether the device has the engine, and the tile's factor is aligned lines in memory. */
bool engine_takes(const struct subject *subject, const struct local_tile *tile);

/* Declares `signals`, an address in the ENGINE_BYTES at `offset` from `tiles`. It adds the
 * functions signal_start(signal, arrivals), signal_expect(signal, bytes), which is an arrival too,
 * signal_arrive(signal), and signal_await(signal, phase), which waits until that phase is over. */
void engine_declare(struct code *code, int offset);
/* Declares `maps`, with room for so many pairs in scratch memory, after what the outline has. */
void engine_reserve_maps(struct code *code, struct size pairs, struct outline *outline);

/* For one whole warp: writes pair number `pair`, for the matrices that the tiles are aimed at. */
void engine_describe(struct code *code, const char *pair, const struct local_tile *first,
                     const struct local_tile *second);
/* For one work-item: asks for a tile of the first or second matrix of that pair. */
void engine_request(struct code *code, const char *pair, int which, const struct local_tile *tile,
                    const char *signal);
