/* The report behind `gpufusectl explain`: a plan's general kernels, under their default schedules.
 *
 *     {"kernels": [{"name", "kind", "stage",
 *                   "ops": ["Add", ...],        the operators that it computes, by type
 *                   "op_indices": [0, ...],     the same, by their place in the workload
 *                   "bytes_moved", "schedule", "global_size", "local_size",
 *                   "operations",               of its unit, roughly
 *                   "tile_use",                 the share of a product's tiles that lies within it
 *                   "joins_parts",              it ends the work of the kernel before it
 *                   "us", "bandwidth_share", "arithmetic_share",    of a unit that was timed
 *                   "arguments": ["name", ...],
 *                   "ended",                    a sentence: why the group grew no further
 *                   "source"}],                 on request
 *      "operators": [{"op", "in": ["name", ...], "out": ["name", ...]}],
 *      "outputs": [{"name", "dtype", "shape"}],
 *      "arena_bytes",
 *      "passes": [{"name", "text"}]}            if the plan has dumps
 *
 * For the stages of one workload, the report has all their kernels and passes, the last one's
 * outputs and the greatest arena. "stages" is then {"shown", "total"}, and a kernel's
 * "stage_number" counts those shown from 1.
 */
#pragma once

#include "daemon/kernels/kernel.h"

/* The kernels that a unit ran with, how long they took, and the device's rates; 0 if unknown. */
struct unit_timing {
    struct schedule schedule;
    enum tier tier;
    double us, bytes_per_us, cycles_per_us;
};

/* `timings` is NULL, or has for each plan an entry for each of its units. */
bool plans_explain(struct plan *const *plans, struct unit_timing *const *timings, size_t count,
                   bool with_source, msgpack_packer *packer, struct gpufuse_error *error);
