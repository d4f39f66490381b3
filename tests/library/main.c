#include "tests/library/library.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

struct gpufuse_workload *load_increment(struct gpufuse_connection *connection) {
    struct gpufuse_builder *builder = gpufuse_builder_new();
    gpufuse_builder_input(builder, "x", GPUFUSE_F32, VECTOR(0), (const char *[]){"n"});
    gpufuse_builder_op(builder, "Add", "y", "x", NULL);
    gpufuse_builder_integer(builder, GPUFUSE_OPERAND, 1);
    gpufuse_builder_output(builder, "y");
    struct gpufuse_workload *workload = gpufuse_builder_load(builder, connection, NULL, 0, NULL);
    gpufuse_builder_free(builder);
    return workload;
}

int fixture_set_up(void **state) {
    struct fixture *fixture = *state = calloc(1, sizeof *fixture);
    fixture->connection = gpufuse_connect(NULL, NULL);
    fixture->increment = load_increment(fixture->connection);
    fixture->x = gpufuse_tensor_shared(fixture->connection, GPUFUSE_F32, VECTOR(COUNT), NULL);
    if (!fixture->increment || !fixture->x)
        return 1;
    memcpy(gpufuse_tensor_data(fixture->x), FLOATS(0, 1, 2, 3), COUNT * sizeof(float));
    return 0;
}

/* The connection goes first, since handles may be freed in any order. */
int fixture_tear_down(void **state) {
    struct fixture *fixture = *state;
    gpufuse_disconnect(fixture->connection);
    gpufuse_workload_free(fixture->increment);
    gpufuse_tensor_free(fixture->x);
    free(fixture);
    return 0;
}

bool finish(struct gpufuse_job *job, struct gpufuse_error *error) {
    bool done = gpufuse_job_wait(job, GPUFUSE_FOREVER, error);
    gpufuse_job_free(job);
    return done;
}

static bool is_stopped(long process) {
    char path[64], state = 0;
    snprintf(path, sizeof path, "/proc/%ld/stat", process);
    FILE *file = fopen(path, "r");
    assert_int_equal(fscanf(file, "%*s %*s %c", &state), 1);
    fclose(file);
    return state == 'T';
}

void signal_daemon(int signal) {
    const char *given = getenv("GPUFUSE_TEST_DAEMON");
    long process = given ? strtol(given, NULL, 10) : 0;
    assert_true(process > 1 && kill((pid_t)process, signal) == 0);
    while (signal == SIGSTOP && !is_stopped(process))
        continue;
}

int main(void) {
    int failed = run_workload_tests();
    failed += run_tensor_tests();
    failed += run_job_tests();
    failed += run_memory_tests();
    return failed + run_failure_tests(); /* last, as it ends by killing the daemon */
}
