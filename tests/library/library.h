/* Tests of libgpufuse-client through its public headers, against the daemon at GPUFUSE_SOCKET. */
#pragma once

#include "tests/unit/unit.h"

#include <gpufuse/builder.h>
#include <string.h>

#define COUNT 4
#define VECTOR(length) (&(struct gpufuse_shape){1, {length}})
#define FLOATS(...) ((const float[COUNT]){__VA_ARGS__})

/* Each test gets a connection, the workload y = x + 1, and a shared x of {0, 1, 2, 3}. */
struct fixture {
    struct gpufuse_connection *connection;
    struct gpufuse_workload *increment;
    struct gpufuse_tensor *x;
    struct gpufuse_error error;
};

int fixture_set_up(void **state);
int fixture_tear_down(void **state);
#define CASE(test) cmocka_unit_test_setup_teardown(test, fixture_set_up, fixture_tear_down)

struct gpufuse_workload *load_increment(struct gpufuse_connection *connection);
/* Waits for a job and frees it. */
bool finish(struct gpufuse_job *job, struct gpufuse_error *error);
/* To the daemon that was started for these tests. After SIGSTOP, it has stopped. */
void signal_daemon(int signal);

#define assert_holds(tensor, ...)                                                                  \
    assert_memory_equal(gpufuse_tensor_data(tensor), FLOATS(__VA_ARGS__), COUNT * sizeof(float))

#define assert_refused(fixture, call, expected, words)                                             \
    do {                                                                                           \
        assert_false(call);                                                                        \
        if ((fixture)->error.code != (expected) || !strstr((fixture)->error.message, words))       \
            fail_msg("%s: %s", gpufuse_code_name((fixture)->error.code),                           \
                     (fixture)->error.message);                                                    \
    } while (0)

/* Each returns how many of its tests failed. */
int run_workload_tests(void);
int run_tensor_tests(void);
int run_job_tests(void);
int run_memory_tests(void);
int run_failure_tests(void);
