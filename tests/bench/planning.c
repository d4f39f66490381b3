/* Prints the median time, in milliseconds, to validate and plan a msgpack workload for Hopper.
 * It needs no device. The workload's inputs must have fixed shapes. */
#include "daemon/fusion/plan.h"
#include "daemon/graph/operators/table.h"
#include "daemon/kernels/targets/targets.h"

#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { ROUNDS = 7, MOST_INPUTS = 16, MOST_BYTES = 1 << 24 };

static double now_ms(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec * 1e3 + (double)time.tv_nsec / 1e6;
}

static double time_planning(const msgpack_object *workload) {
    struct gpufuse_error error;
    struct target target;
    if (!target_named("nvidia-sm90", &target, &error))
        errx(1, "%s", error.message);

    double start = now_ms();
    struct graph *graph = graph_load(workload, SIZE_MAX, &error);
    if (!graph || graph->input_count > MOST_INPUTS)
        errx(1, "%s", graph ? "too many inputs" : error.message);
    struct binding inputs[MOST_INPUTS];
    for (size_t i = 0; i < graph->input_count; i++)
        inputs[i] =
            (struct binding){.dtype = graph->inputs[i].dtype, .shape = graph->inputs[i].shape};
    struct plan_request request = {.scope = SCOPE_CLASS, .target = &target, .inputs = inputs};
    struct plan *plan = plan_build(graph, &request, &error);
    if (!plan)
        errx(1, "%s", error.message);
    double elapsed = now_ms() - start;

    plan_free(plan);
    graph_free(graph);
    return elapsed;
}

static int compare_times(const void *left, const void *right) {
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

int main(int count, char **arguments) {
    if (count != 2)
        errx(2, "usage: bench-planning WORKLOAD.msgpack");
    FILE *file = fopen(arguments[1], "rb");
    char *bytes = malloc(MOST_BYTES);
    if (!file || !bytes)
        err(1, "%s", arguments[1]);
    size_t size = fread(bytes, 1, MOST_BYTES, file);
    fclose(file);

    msgpack_unpacked workload;
    msgpack_unpacked_init(&workload);
    if (msgpack_unpack_next(&workload, bytes, size, NULL) != MSGPACK_UNPACK_SUCCESS)
        errx(1, "%s is not msgpack", arguments[1]);
    double times[ROUNDS];
    for (int round = 0; round < ROUNDS; round++)
        times[round] = time_planning(&workload.data);
    qsort(times, ROUNDS, sizeof *times, compare_times);
    printf("%.3f\n", times[ROUNDS / 2]);

    msgpack_unpacked_destroy(&workload);
    free(bytes);
    return 0;
}
