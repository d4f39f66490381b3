/* How long a connection's recent jobs took, as a histogram whose bins are an eighth of a doubling
 * wide. Whenever it holds 4,096 jobs its counts are halved, so older ones fade. */
#pragma once

#include <stdint.h>

#define LATENCY_BINS 256 /* up to some hours */

/* Zeros to begin with. */
struct latencies {
    uint16_t bins[LATENCY_BINS], count;
};

void latencies_add(struct latencies *latencies, int64_t nanoseconds);

/* The microseconds within which so many percent have ended; 0 if there has been no job. */
uint64_t latencies_percentile(const struct latencies *latencies, unsigned percent);
