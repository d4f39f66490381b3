/* Round-trip times, for the benchmark's C programs. */
#pragma once

#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#define MAX_SAMPLES 262144 /* the latest are kept */

struct samples {
    size_t count;
    float times[MAX_SAMPLES];
};

static inline double microseconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return 1e6 * (double)now.tv_sec + 1e-3 * (double)now.tv_nsec;
}

static inline void samples_add(struct samples *samples, double time) {
    samples->times[samples->count++ % MAX_SAMPLES] = (float)time;
}

static inline int samples_compare(const void *a, const void *b) {
    return (*(const float *)a > *(const float *)b) - (*(const float *)a < *(const float *)b);
}

/* A line of JSON. `elapsed` is in microseconds, as are the times. */
static inline void samples_print(struct samples *samples, double elapsed) {
    size_t kept = samples->count < MAX_SAMPLES ? samples->count : MAX_SAMPLES;
    qsort(samples->times, kept, sizeof(float), samples_compare);
    printf("{\"rate\": %.1f, \"median\": %.2f, \"p99\": %.2f}\n",
           1e6 * (double)samples->count / elapsed, samples->times[kept / 2],
           samples->times[kept * 99 / 100]);
}
