/* Building, loading, describing and publishing workloads. */
#include "tests/library/library.h"

#include <stdlib.h>

static void ports_and_shapes_are_described(void **state) {
    struct fixture *f = *state;
    const struct gpufuse_port *input = gpufuse_workload_input(f->increment, 0);
    assert_string_equal(input->name, "x");
    assert_string_equal(input->symbols[0], "n");
    assert_int_equal(input->shape.dims[0], -1);
    assert_int_equal(gpufuse_workload_output(f->increment, 0)->dtype, GPUFUSE_F32);
    assert_null(gpufuse_workload_output(f->increment, 1));
    struct gpufuse_shape shape;
    assert_true(gpufuse_workload_output_shapes(f->increment, &f->x, &shape, &f->error));
    assert_true(shape.rank == 1 && shape.dims[0] == COUNT);
}

/* y is Clip((x * b + [1, 2, 3, 4]) * 0.5, max=50), truncated and turned left by one place. */
static struct gpufuse_builder *build_with_every_call(void) {
    struct gpufuse_builder *builder = gpufuse_builder_new();
    gpufuse_builder_output(builder, "y"); /* declarations may come in any order */
    gpufuse_builder_op(builder, "Mul", "a", "x", "b", NULL);
    gpufuse_builder_input(builder, "x", GPUFUSE_F32, VECTOR(COUNT), NULL);
    gpufuse_builder_constant(builder, "b", GPUFUSE_F32, VECTOR(COUNT));
    gpufuse_builder_op(builder, "Add", "c", "a", NULL);
    gpufuse_builder_reals(builder, GPUFUSE_OPERAND, (double[]){1, 2, 3, 4}, COUNT);
    gpufuse_builder_op(builder, "Mul", "d", "c", NULL);
    gpufuse_builder_tensor(builder, GPUFUSE_OPERAND, GPUFUSE_F32, VECTOR(1), &(float){0.5F});
    gpufuse_builder_op(builder, "Clip", "e", "d", NULL);
    gpufuse_builder_operand(builder, NULL);
    gpufuse_builder_real(builder, GPUFUSE_OPERAND, 50);
    gpufuse_builder_op(builder, "Cast", "whole", "e", NULL);
    gpufuse_builder_text(builder, "to", "i32");
    gpufuse_builder_op(builder, "CastLike", "f", "whole", "x", NULL);
    gpufuse_builder_op(builder, "Split", "low", "f", NULL);
    gpufuse_builder_result(builder, "high");
    gpufuse_builder_integers(builder, GPUFUSE_OPERAND, (int64_t[]){1, 3}, 2);
    gpufuse_builder_op(builder, "Concat", "y", "high", "low", NULL);
    gpufuse_builder_integer(builder, "axis", -1);
    gpufuse_builder_precision(builder, "tf32");
    gpufuse_builder_flag(builder, "reproducible", true);
    return builder;
}

static void the_builder_writes_every_kind_of_value(void **state) {
    struct fixture *f = *state;
    struct gpufuse_builder *builder = build_with_every_call();
    struct gpufuse_constant b = {"b", GPUFUSE_F32, {1, {COUNT}}, FLOATS(10, 20, 30, 40)};
    assert_refused(f, gpufuse_builder_load(builder, f->connection, NULL, 0, &f->error),
                   GPUFUSE_ERROR_INVALID, "\"b\"");
    struct gpufuse_workload *workload =
        gpufuse_builder_load(builder, f->connection, &b, 1, &f->error);
    assert_true(gpufuse_run(workload, &f->x, &f->x, &f->error));
    assert_holds(f->x, 11, 31, 50, 0);
    gpufuse_workload_free(workload);
    gpufuse_builder_free(builder);
}

static void the_builder_reports_its_first_mistake(void **state) {
    struct fixture *f = *state;
    struct gpufuse_builder *builder = gpufuse_builder_new();
    gpufuse_builder_input(builder, "deep", GPUFUSE_F32, &(struct gpufuse_shape){.rank = 9}, NULL);
    gpufuse_builder_real(builder, "alpha", 1);
    size_t size;
    assert_refused(f, gpufuse_builder_encode(builder, &size, &f->error), GPUFUSE_ERROR_INVALID,
                   "\"deep\"");
    gpufuse_builder_free(builder);
}

static void a_published_workload_is_opened_by_another_connection(void **state) {
    struct fixture *f = *state;
    struct gpufuse_connection *other = gpufuse_connect(NULL, &f->error);
    struct gpufuse_workload *original = load_increment(other);
    assert_true(gpufuse_workload_publish(original, "increment", &f->error));
    assert_refused(f, gpufuse_run(original, &f->x, &f->x, &f->error), GPUFUSE_ERROR_INVALID,
                   "input \"x\": the tensor belongs to another connection");
    gpufuse_workload_free(original);
    gpufuse_disconnect(other);

    struct gpufuse_workload *opened = gpufuse_workload_open(f->connection, "increment", &f->error);
    assert_true(gpufuse_workload_unpublish(f->connection, "increment", &f->error));
    assert_true(gpufuse_run(opened, &f->x, &f->x, &f->error));
    assert_holds(f->x, 1, 2, 3, 4);
    assert_refused(f, gpufuse_workload_open(f->connection, "increment", &f->error),
                   GPUFUSE_ERROR_NOT_FOUND, "increment");
    gpufuse_workload_free(opened);
}

static void reports_pass_through(void **state) {
    struct fixture *f = *state;
    size_t size;
    struct gpufuse_request_options options = {
        .size = sizeof options, .workload = f->increment, .inputs = &f->x};
    void *reply = gpufuse_request(f->connection, "explain", &options, &size, &f->error);
    assert_non_null(memmem(reply, size, "Add", 3));
    free(reply);
    assert_true(gpufuse_has_capability(f->connection, "explain"));
    assert_false(gpufuse_has_capability(f->connection, "levitate"));
    assert_refused(f, gpufuse_request(f->connection, "levitate", NULL, &size, &f->error),
                   GPUFUSE_ERROR_UNSUPPORTED, "levitate");
}

int run_workload_tests(void) {
    const struct CMUnitTest workloads[] = {
        CASE(ports_and_shapes_are_described),
        CASE(the_builder_writes_every_kind_of_value),
        CASE(the_builder_reports_its_first_mistake),
        CASE(a_published_workload_is_opened_by_another_connection),
        CASE(reports_pass_through),
    };
    return cmocka_run_group_tests(workloads, NULL, NULL);
}
