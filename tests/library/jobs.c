/* Waiting for jobs: with timeouts, by descriptor, in bulk, and from many threads. */
#include "tests/library/library.h"

#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <unistd.h>

static struct gpufuse_job *submit(struct fixture *f) {
    return gpufuse_submit(f->increment, &f->x, &f->x, NULL, &f->error);
}

static bool is_readable(int descriptor, int timeout_ms) {
    return poll(&(struct pollfd){descriptor, POLLIN, 0}, 1, timeout_ms) == 1;
}

static void a_wait_runs_out_and_a_descriptor_wakes(void **state) {
    struct fixture *f = *state;
    signal_daemon(SIGSTOP);
    struct gpufuse_job *job = submit(f);
    int descriptor = gpufuse_job_descriptor(job, &f->error);
    bool early = gpufuse_job_wait(job, 0, NULL) || is_readable(descriptor, 0) ||
                 gpufuse_job_wait(job, 20, &f->error);
    signal_daemon(SIGCONT);
    assert_refused(f, early, GPUFUSE_ERROR_TIMEOUT, "after 20 ms");
    while (is_readable(descriptor, -1) && !gpufuse_job_wait(job, 0, &f->error))
        assert_int_equal(f->error.code, GPUFUSE_ERROR_TIMEOUT);
    assert_holds(f->x, 1, 2, 3, 4);
    gpufuse_job_free(job);
}

static void an_unbound_output_is_taken_once(void **state) {
    struct fixture *f = *state;
    struct gpufuse_job *job = gpufuse_submit(f->increment, &f->x, NULL, NULL, &f->error);
    struct gpufuse_tensor *made = gpufuse_job_output(job, 0, &f->error);
    assert_refused(f, gpufuse_job_output(job, 0, &f->error) != NULL, GPUFUSE_ERROR_INVALID,
                   "has been taken");
    gpufuse_job_free(job);
    assert_true(finish(gpufuse_copy(f->x, made, &f->error), &f->error));
    assert_holds(f->x, 1, 2, 3, 4);
    gpufuse_tensor_free(made);
}

static void a_descriptor_wakes_though_another_call_took_the_reply(void **state) {
    struct fixture *f = *state;
    struct gpufuse_job *job = submit(f);
    int descriptor = gpufuse_job_descriptor(job, &f->error);
    assert_true(gpufuse_sync(f->connection, &f->error));
    assert_true(is_readable(descriptor, 0));
    assert_true(gpufuse_job_cancel(job, &f->error)); /* too late, which is no error */
    assert_true(finish(job, &f->error));
}

static void one_descriptor_serves_any_number_of_jobs(void **state) {
    enum { JOBS = 600 };
    struct fixture *f = *state;
    struct gpufuse_job *jobs[JOBS];
    int descriptor = -1;
    for (int i = 0; i < JOBS; i++) {
        jobs[i] = submit(f);
        descriptor = gpufuse_job_watch(jobs[i], &f->error);
    }
    gpufuse_job_free(jobs[0]); /* which is then not reported */
    for (int next = 1; next < JOBS && is_readable(descriptor, -1);)
        for (struct gpufuse_job *job; (job = gpufuse_job_next_ended(jobs[1]));)
            assert_ptr_equal(job, jobs[next++]);
    assert_false(is_readable(descriptor, 0));
    assert_holds(f->x, JOBS, JOBS + 1, JOBS + 2, JOBS + 3);
    for (int i = 1; i < JOBS; i++)
        assert_true(finish(jobs[i], &f->error));
}

static void parts_are_bound_for_one_job(void **state) {
    struct fixture *f = *state;
    struct gpufuse_part parts[] = {{.tensor = f->x, .shape.rank = GPUFUSE_WHOLE},
                                   {.tensor = f->x, .dtype = GPUFUSE_F32, .shape = *VECTOR(COUNT)}};
    assert_true(finish(gpufuse_submit_parts(f->increment, parts, NULL, &f->error), &f->error));
    assert_holds(f->x, 1, 2, 3, 4);
    parts[1].offset = sizeof(float);
    assert_refused(f, gpufuse_submit_parts(f->increment, parts, NULL, &f->error),
                   GPUFUSE_ERROR_INVALID, "reaches outside");
}

static void ignore_signal(int number) {
    (void)number;
}

static void *pester_and_continue(void *waiter) {
    for (int i = 0; i < 20; i++) {
        usleep(10000);
        pthread_kill(*(pthread_t *)waiter, SIGUSR1);
    }
    signal_daemon(SIGCONT);
    return NULL;
}

static void no_signal_ends_a_wait(void **state) {
    struct fixture *f = *state;
    pthread_t waiter = pthread_self(), pest;
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = ignore_signal}, NULL);
    signal_daemon(SIGSTOP);
    assert_int_equal(pthread_create(&pest, NULL, pester_and_continue, &waiter), 0);
    bool done = gpufuse_run(f->increment, &f->x, &f->x, &f->error);
    pthread_join(pest, NULL);
    assert_true(done);
}

static bool at_the_second_asking(void *count) {
    return ++*(int *)count == 2;
}

static void the_program_can_end_a_wait(void **state) {
    struct fixture *f = *state;
    int asked = 0;
    struct gpufuse_connect_options options = {
        .size = sizeof options, .interrupted = at_the_second_asking, .context = &asked};
    signal_daemon(SIGSTOP);
    struct gpufuse_connection *connection = gpufuse_connect(&options, &f->error);
    signal_daemon(SIGCONT);
    assert_refused(f, connection, GPUFUSE_ERROR_TIMEOUT, "interrupted");
    assert_int_equal(asked, 2);
}

static void sync_reports_once_the_failure_that_nobody_waited_for(void **state) {
    struct fixture *f = *state;
    struct gpufuse_tensor *wrong =
        gpufuse_tensor_shared(f->connection, GPUFUSE_I32, VECTOR(COUNT), &f->error);
    gpufuse_job_free(gpufuse_submit(f->increment, &wrong, &wrong, NULL, &f->error));
    assert_refused(f, gpufuse_sync(f->connection, &f->error), GPUFUSE_ERROR_INVALID, "is i32");
    assert_false(gpufuse_run(f->increment, &wrong, &wrong, &f->error));
    assert_true(gpufuse_sync(f->connection, &f->error));
    gpufuse_tensor_free(wrong);
}

/* Far more than the socket holds in either direction, with nobody waiting for the replies. */
static void a_flood_of_requests_does_not_deadlock(void **state) {
    struct fixture *f = *state;
    for (int i = 0; i < 20000; i++) {
        struct gpufuse_tensor *none =
            gpufuse_tensor_view(f->x, GPUFUSE_F32, 0, VECTOR(0), NULL, &f->error);
        gpufuse_job_free(gpufuse_copy(none, none, &f->error));
        gpufuse_tensor_free(none);
    }
    assert_true(gpufuse_sync(f->connection, &f->error) || f->error.code == GPUFUSE_ERROR_LIMIT);
    assert_true(finish(submit(f), &f->error));
    assert_holds(f->x, 1, 2, 3, 4);
}

enum { THREADS = 8, ROUNDS = 200 };

/* Returns its argument if every round was right. Half of the waits poll. */
static void *count_up(void *argument) {
    const struct fixture *f = argument;
    struct gpufuse_error error;
    struct gpufuse_tensor *counter =
        gpufuse_tensor_shared(f->connection, GPUFUSE_F32, VECTOR(COUNT), &error);
    bool right = counter != NULL;
    for (int round = 1; right && round <= ROUNDS; round++) {
        struct gpufuse_job *job = gpufuse_submit(f->increment, &counter, &counter, NULL, &error);
        while (!(right = gpufuse_job_wait(job, round % 2 ? 1 : GPUFUSE_FOREVER, &error)) &&
               error.code == GPUFUSE_ERROR_TIMEOUT)
            continue;
        gpufuse_job_free(job);
        right = right && *(float *)gpufuse_tensor_data(counter) == (float)round;
    }
    gpufuse_tensor_free(counter);
    return right ? argument : NULL;
}

static void threads_share_a_connection(void **state) {
    pthread_t threads[THREADS];
    void *results[THREADS];
    for (int i = 0; i < THREADS; i++)
        assert_int_equal(pthread_create(&threads[i], NULL, count_up, *state), 0);
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], &results[i]);
    for (int i = 0; i < THREADS; i++)
        assert_non_null(results[i]);
}

int run_job_tests(void) {
    const struct CMUnitTest jobs[] = {
        CASE(a_wait_runs_out_and_a_descriptor_wakes),
        CASE(a_descriptor_wakes_though_another_call_took_the_reply),
        CASE(one_descriptor_serves_any_number_of_jobs),
        CASE(an_unbound_output_is_taken_once),
        CASE(parts_are_bound_for_one_job),
        CASE(no_signal_ends_a_wait),
        CASE(the_program_can_end_a_wait),
        CASE(sync_reports_once_the_failure_that_nobody_waited_for),
        CASE(a_flood_of_requests_does_not_deadlock),
        CASE(threads_share_a_connection),
    };
    return cmocka_run_group_tests(jobs, NULL, NULL);
}
