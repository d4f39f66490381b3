/* Fails the library's Nth allocation, for every N of a whole job. The linker sends them here. */
#include "tests/library/library.h"

static _Thread_local int countdown; /* to the failure; 0 if there is to be none */

static bool is_refused(void) {
    return countdown > 0 && --countdown == 0;
}

#define WRAP(name, parameters, arguments)                                                          \
    void *real_##name parameters __asm__("__real_" #name);                                         \
    void *wrapped_##name parameters __asm__("__wrap_" #name);                                      \
    void *wrapped_##name parameters {                                                              \
        return is_refused() ? NULL : real_##name arguments;                                        \
    }

// NOLINTBEGIN(bugprone-macro-parentheses)
WRAP(malloc, (size_t size), (size))
WRAP(calloc, (size_t count, size_t size), (count, size))
WRAP(realloc, (void *old, size_t size), (old, size))
// NOLINTEND(bugprone-macro-parentheses)

static bool do_a_job(struct gpufuse_error *error) {
    struct gpufuse_builder *builder = gpufuse_builder_new();
    gpufuse_builder_constant(builder, "b", GPUFUSE_F32, VECTOR(COUNT));
    gpufuse_builder_input(builder, "x", GPUFUSE_F32, VECTOR(COUNT), NULL);
    gpufuse_builder_op(builder, "Add", "y", "x", "b", NULL);
    gpufuse_builder_output(builder, "y");
    struct gpufuse_constant b = {"b", GPUFUSE_F32, {1, {COUNT}}, FLOATS(1, 2, 3, 4)};
    struct gpufuse_connection *connection = gpufuse_connect(NULL, error);
    struct gpufuse_workload *workload = gpufuse_builder_load(builder, connection, &b, 1, error);
    struct gpufuse_tensor *x = gpufuse_tensor_shared(connection, GPUFUSE_F32, VECTOR(COUNT), error);
    struct gpufuse_tensor *y = gpufuse_tensor_view(x, GPUFUSE_F32, 0, VECTOR(COUNT), NULL, error);
    bool done = gpufuse_run(workload, &x, &y, error);
    if (done)
        assert_holds(x, 1, 2, 3, 4);
    gpufuse_tensor_free(y);
    gpufuse_tensor_free(x);
    gpufuse_workload_free(workload);
    gpufuse_disconnect(connection);
    gpufuse_builder_free(builder);
    return done;
}

static void any_allocation_may_fail(void **state) {
    (void)state;
    int failures = 0;
    for (int nth = 1; countdown == 0; nth++) {
        struct gpufuse_error error = {0};
        countdown = nth;
        if (!do_a_job(&error)) {
            assert_int_equal(error.code, GPUFUSE_ERROR_MEMORY);
            failures++;
        }
    }
    countdown = 0;
    assert_true(failures > 20);
}

int run_memory_tests(void) {
    const struct CMUnitTest memory[] = {cmocka_unit_test(any_allocation_may_fail)};
    return cmocka_run_group_tests(memory, NULL, NULL);
}
