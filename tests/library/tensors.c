/* Shared and resident tensors, their views, and handing them over. */
#include "tests/library/library.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

static void a_resident_tensor_starts_as_zeros_and_is_filled_through_a_view(void **state) {
    struct fixture *f = *state;
    struct gpufuse_tensor *resident =
        gpufuse_tensor_resident(f->connection, GPUFUSE_F32, VECTOR(COUNT), &f->error);
    struct gpufuse_tensor *odd =
        gpufuse_tensor_view(resident, GPUFUSE_F32, 4, VECTOR(2), (int64_t[]){2}, &f->error);
    assert_null(gpufuse_tensor_data(resident));
    gpufuse_job_free(gpufuse_fill(odd, &(float){7}, &f->error));
    assert_true(finish(gpufuse_copy(f->x, resident, &f->error), &f->error));
    assert_holds(f->x, 0, 7, 0, 7);
    gpufuse_tensor_free(resident);
    assert_true(finish(gpufuse_fill(odd, &(float){8}, &f->error), &f->error));
    gpufuse_tensor_free(odd);
}

static void a_view_is_placed_from_its_parents_first_element(void **state) {
    struct fixture *f = *state;
    struct gpufuse_tensor *reversed =
        gpufuse_tensor_view(f->x, GPUFUSE_F32, 12, VECTOR(COUNT), (int64_t[]){-1}, &f->error);
    struct gpufuse_tensor *again =
        gpufuse_tensor_view(reversed, GPUFUSE_F32, -12, VECTOR(COUNT), NULL, &f->error);
    assert_ptr_equal(gpufuse_tensor_data(again), gpufuse_tensor_data(f->x));
    assert_true(gpufuse_run(f->increment, &reversed, &again, &f->error));
    assert_holds(f->x, 4, 3, 2, 1);
    gpufuse_tensor_free(reversed);
    gpufuse_tensor_free(again);
}

static void a_view_stays_inside_its_tensor(void **state) {
    struct fixture *f = *state;
    static const int64_t cases[][3] = {/* offset, length, stride */
                                       {4, 4, 1},  {-8, 4, 1},        {2, 1, 1},
                                       {0, 2, -1}, {0, 3, INT64_MAX}, {0, 2, INT64_MIN}};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++)
        assert_refused(f,
                       gpufuse_tensor_view(f->x, GPUFUSE_F32, cases[i][0], VECTOR(cases[i][1]),
                                           &cases[i][2], &f->error),
                       GPUFUSE_ERROR_INVALID, "");
}

static void the_callers_memfd_is_shared_once_it_is_sealed(void **state) {
    struct fixture *f = *state;
    enum { OFFSET = 4100 };
    int memfd = memfd_create("test", MFD_ALLOW_SEALING);
    float values[COUNT] = {5, 6, 7, 8};
    assert_int_equal(pwrite(memfd, values, sizeof values, OFFSET), sizeof values);
#define SHARE(length)                                                                              \
    gpufuse_tensor_from_memfd(f->connection, memfd, OFFSET, GPUFUSE_F32, VECTOR(length), &f->error)
    assert_refused(f, SHARE(COUNT), GPUFUSE_ERROR_INVALID, "seal");
    fcntl(memfd, F_ADD_SEALS, F_SEAL_SHRINK);
    assert_refused(f, SHARE(COUNT + 1), GPUFUSE_ERROR_INVALID, "");
    struct gpufuse_tensor *tensor = SHARE(COUNT);
    assert_true(gpufuse_run(f->increment, &tensor, &tensor, &f->error));
    assert_holds(tensor, 6, 7, 8, 9);
    gpufuse_tensor_free(tensor);
    assert_int_equal(pread(memfd, values, sizeof values, OFFSET), sizeof values);
    assert_true(values[0] == 6);
    close(memfd);
}

static void an_empty_tensor_can_be_bound(void **state) {
    struct fixture *f = *state;
    struct gpufuse_tensor *empty =
        gpufuse_tensor_shared(f->connection, GPUFUSE_F32, VECTOR(0), &f->error);
    assert_non_null(gpufuse_tensor_data(empty));
    assert_true(gpufuse_run(f->increment, &empty, &empty, &f->error));
    gpufuse_tensor_free(empty);
}

static void a_resident_tensor_is_handed_over_with_its_jobs(void **state) {
    struct fixture *f = *state;
    struct gpufuse_connection *giver = gpufuse_connect(NULL, &f->error);
    struct gpufuse_tensor *given =
        gpufuse_tensor_resident(giver, GPUFUSE_F32, VECTOR(COUNT), &f->error);
    struct gpufuse_ticket ticket;
    gpufuse_job_free(gpufuse_fill(given, &(float){9}, &f->error));
    assert_true(gpufuse_tensor_offer(given, &ticket, &f->error));
    assert_refused(f, gpufuse_fill(given, &(float){0}, &f->error), GPUFUSE_ERROR_STALE, "offered");

    struct gpufuse_tensor *taken = gpufuse_tensor_accept(f->connection, &ticket, &f->error);
    assert_true(gpufuse_run(f->increment, &taken, &f->x, &f->error));
    assert_holds(f->x, 10, 10, 10, 10);
    assert_refused(f, gpufuse_tensor_accept(f->connection, &ticket, &f->error),
                   GPUFUSE_ERROR_NOT_FOUND, "ticket");
    assert_refused(f, gpufuse_tensor_offer(f->x, &ticket, &f->error), GPUFUSE_ERROR_INVALID,
                   "resident");
    gpufuse_tensor_free(taken);
    gpufuse_tensor_free(given);
    gpufuse_disconnect(giver);
}

int run_tensor_tests(void) {
    const struct CMUnitTest tensors[] = {
        CASE(a_resident_tensor_starts_as_zeros_and_is_filled_through_a_view),
        CASE(a_view_is_placed_from_its_parents_first_element),
        CASE(a_view_stays_inside_its_tensor),
        CASE(the_callers_memfd_is_shared_once_it_is_sealed),
        CASE(an_empty_tensor_can_be_bound),
        CASE(a_resident_tensor_is_handed_over_with_its_jobs),
    };
    return cmocka_run_group_tests(tensors, NULL, NULL);
}
