/* What the library promises when things go wrong, and as its structs grow. */
#include "tests/library/library.h"

#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

/* Programs that were built against earlier headers depend on all of these. */
_Static_assert(GPUFUSE_F32 == 11 && GPUFUSE_F64 == 12 && GPUFUSE_ERROR_SYSTEM == 14, "numbers");
_Static_assert(sizeof(struct gpufuse_error) == 1024, "callers allocate errors");
_Static_assert(sizeof(void *) != 8 ||
                   (sizeof(struct gpufuse_shape) == 72 && sizeof(struct gpufuse_constant) == 96 &&
                    offsetof(struct gpufuse_port, sets_shape) == 152),
               "callers allocate shapes and constants, and read ports");

static void the_first_error_of_a_run_of_calls_is_kept(void **state) {
    struct fixture *f = *state;
    struct gpufuse_connect_options options = {.size = sizeof options, .socket = "./absent"};
    struct gpufuse_connection *none = gpufuse_connect(&options, &f->error);
    struct gpufuse_workload *workload = gpufuse_workload_open(none, "name", &f->error);
    struct gpufuse_tensor *tensor = gpufuse_tensor_shared(none, GPUFUSE_U8, VECTOR(1), &f->error);
    assert_null(gpufuse_tensor_view(tensor, GPUFUSE_U8, 0, VECTOR(1), NULL, &f->error));
    assert_false(gpufuse_run(f->increment, &f->x, &tensor, &f->error));
    assert_false(finish(gpufuse_copy(f->x, tensor, &f->error), &f->error));
    assert_refused(f, gpufuse_run(workload, &tensor, &tensor, &f->error), GPUFUSE_ERROR_CONNECTION,
                   "./absent: No such file");
}

static void options_may_be_older_or_newer_than_the_library(void **state) {
    struct fixture *f = *state;
    struct {
        struct gpufuse_job_options known;
        uint64_t later;
    } options = {{.size = sizeof options}, 0};
#define SUBMIT() gpufuse_submit(f->increment, &f->x, &f->x, &options.known, &f->error)
    assert_true(finish(SUBMIT(), &f->error));
    options.later = 1;
    assert_refused(f, SUBMIT(), GPUFUSE_ERROR_UNSUPPORTED, "does not know");
    options.known.size = sizeof(size_t);
    assert_true(finish(SUBMIT(), &f->error));
    options.known.size = 0;
    assert_refused(f, SUBMIT(), GPUFUSE_ERROR_INVALID, "size is not set");
    assert_holds(f->x, 2, 3, 4, 5);
}

static void a_forked_child_is_refused_and_harms_nothing(void **state) {
    struct fixture *f = *state;
    pid_t child = fork();
    if (child == 0) {
        bool refused =
            !gpufuse_run(f->increment, &f->x, &f->x, &f->error) && strstr(f->error.message, "fork");
        fixture_tear_down(state);
        _exit(!refused);
    }
    int status;
    assert_true(waitpid(child, &status, 0) == child && status == 0);
    assert_true(gpufuse_run(f->increment, &f->x, &f->x, &f->error));
    assert_holds(f->x, 1, 2, 3, 4);
}

static void reconnecting_keeps_shared_tensors_and_nothing_else(void **state) {
    struct fixture *f = *state;
    struct gpufuse_tensor *resident =
        gpufuse_tensor_resident(f->connection, GPUFUSE_F32, VECTOR(COUNT), &f->error);
    assert_true(gpufuse_reconnect(f->connection, &f->error));
    assert_refused(f, gpufuse_run(f->increment, &f->x, &f->x, &f->error), GPUFUSE_ERROR_STALE,
                   "workload");
    assert_refused(f, gpufuse_copy(f->x, resident, &f->error), GPUFUSE_ERROR_STALE, "tensor");
    gpufuse_tensor_free(resident);
    gpufuse_workload_free(f->increment);
    f->increment = load_increment(f->connection);
    assert_true(gpufuse_run(f->increment, &f->x, &f->x, &f->error));
    assert_holds(f->x, 1, 2, 3, 4);
}

static void the_daemons_death_is_an_error_and_no_signal(void **state) {
    struct fixture *f = *state;
    signal(SIGPIPE, SIG_DFL);
    signal_daemon(SIGSTOP);
    struct gpufuse_job *job = gpufuse_submit(f->increment, &f->x, &f->x, NULL, &f->error);
    signal_daemon(SIGKILL);
    struct gpufuse_job *next; /* write until the socket breaks */
    while ((next = gpufuse_submit(f->increment, &f->x, &f->x, NULL, &f->error)))
        gpufuse_job_free(next);
    assert_refused(f, finish(job, &f->error), GPUFUSE_ERROR_CONNECTION, "lost");
    assert_false(gpufuse_reconnect(f->connection, &f->error));
    assert_refused(f, gpufuse_sync(f->connection, &f->error), GPUFUSE_ERROR_CONNECTION, "");
    assert_holds(f->x, 0, 1, 2, 3);
}

int run_failure_tests(void) {
    const struct CMUnitTest failures[] = {
        CASE(the_first_error_of_a_run_of_calls_is_kept),
        CASE(options_may_be_older_or_newer_than_the_library),
        CASE(a_forked_child_is_refused_and_harms_nothing),
        CASE(reconnecting_keeps_shared_tensors_and_nothing_else),
        CASE(the_daemons_death_is_an_error_and_no_signal),
    };
    return cmocka_run_group_tests(failures, NULL, NULL);
}
