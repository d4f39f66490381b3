#include "daemon/server/connections/latencies.h"

#include "daemon/base/clock.h"

#define FINE_BITS 3
#define FINE (1 << FINE_BITS)
#define MOST_JOBS 4096

void latencies_add(struct latencies *latencies, int64_t nanoseconds) {
    uint64_t time = nanoseconds > 0 ? (uint64_t)(nanoseconds / MICROSECOND) : 0;
    unsigned shift = 63 - (unsigned)__builtin_clzll(time | FINE) - FINE_BITS;
    uint64_t bin = ((uint64_t)shift << FINE_BITS) + (time >> shift);
    latencies->bins[bin < LATENCY_BINS ? bin : LATENCY_BINS - 1]++;
    if (++latencies->count < MOST_JOBS)
        return;
    latencies->count = 0;
    for (int i = 0; i < LATENCY_BINS; i++)
        latencies->count += latencies->bins[i] /= 2;
}

uint64_t latencies_percentile(const struct latencies *latencies, unsigned percent) {
    unsigned bin = 0, passed = latencies->bins[0];
    while (100 * passed < percent * latencies->count)
        passed += latencies->bins[++bin];
    unsigned shift = bin < FINE ? 0 : bin / FINE - 1;
    return (2 * (uint64_t)(bin - shift * FINE) + 1) << shift >> 1; /* the middle of the bin */
}
