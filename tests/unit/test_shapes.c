/* The shapes that lowering works out for a job, and what it says when they do not fit. */
#include "daemon/graph/sizes/layout.h"
#include "proto/writer.h"

#include "daemon/graph/operators/table.h"
#include "unit.h"

#include <string.h>

/* y = op(x, second), where x is f32 with as many symbolic dimensions as the job gives it. `second`
 * is an input of i64 that the job sets to `list`, or for MatMul and Conv an f32 of that shape. */
struct query {
    const char *op;
    struct shape x, list;
};

static bool takes_tensor(const struct query *query) {
    return strcmp(query->op, "MatMul") == 0 || strcmp(query->op, "Conv") == 0;
}

static void write_names(struct writer *writer, const char *key, const char *a, const char *b) {
    writer_array(writer, key);
    writer_text(writer, NULL, a);
    if (b)
        writer_text(writer, NULL, b);
    writer_end(writer);
}

static struct graph *load(const char *op, const struct binding *inputs) {
    static const char *const symbols[2][GPUFUSE_MAX_RANK] = {{"a", "b", "c", "d"}};
    struct writer writer = {0};
    writer_map(&writer, NULL);
    writer_unsigned(&writer, "version", 1);
    write_names(&writer, "outputs", "y", NULL);
    writer_array(&writer, "inputs");
    for (int i = 0; i < 2; i++) {
        writer_map(&writer, NULL);
        writer_text(&writer, "name", i == 0 ? "x" : "second");
        writer_dtype(&writer, "dtype", inputs[i].dtype);
        writer_shape(&writer, "shape", &inputs[i].shape, symbols[i]);
        writer_end(&writer);
    }
    writer_end(&writer);
    writer_array(&writer, "ops");
    writer_map(&writer, NULL);
    writer_text(&writer, "op", op);
    write_names(&writer, "in", "x", "second");
    write_names(&writer, "out", "y", NULL);
    assert_true(writer_finish(&writer, NULL));

    msgpack_unpacked workload;
    msgpack_unpacked_init(&workload);
    msgpack_unpack_next(&workload, writer.bytes.data, writer.bytes.size, NULL);
    struct graph *graph = graph_load(&workload.data, 1, NULL);
    msgpack_unpacked_destroy(&workload);
    writer_free(&writer);
    assert_non_null(graph);
    return graph;
}

static bool ask(struct query query, struct gpufuse_shape *shape, struct gpufuse_error *error) {
    struct gpufuse_shape list = shape_in(query.list, NULL);
    struct binding inputs[] = {
        {.dtype = GPUFUSE_F32, .shape = shape_in(query.x, NULL)},
        {GPUFUSE_I64, {1, {query.list.rank}}, .elements = list.dims},
    };
    if (takes_tensor(&query))
        inputs[1] = (struct binding){.dtype = GPUFUSE_F32, .shape = list};
    struct graph *graph = load(query.op, inputs);
    assert_int_equal(graph->inputs[1].sets_shape, !takes_tensor(&query));
    bool done = graph_output_shapes(graph, inputs, NULL, shape, error);
    graph_free(graph);
    return done;
}

static void assert_shape(const char *op, struct shape x, struct shape list, struct shape expected) {
    struct gpufuse_shape shape;
    struct gpufuse_error error;
    if (!ask((struct query){op, x, list}, &shape, &error))
        fail_msg("%s", error.message);
    assert_true(shape_equal(shape_from_public(&shape), expected));
}

static void assert_refusal(const char *op, struct shape x, struct shape list, const char *message) {
    struct gpufuse_shape shape;
    struct gpufuse_error error;
    assert_false(ask((struct query){op, x, list}, &shape, &error));
    assert_string_equal(error.message, message);
}

static void test_shapes_follow_the_job(void **unused) {
    (void)unused;
    assert_shape("Reshape", SHAPE(6, 4), SHAPE(0, -1, 2), SHAPE(6, 2, 2));
    assert_shape("Pad", SHAPE(6, 0), SHAPE(-1, 2, 0, 3), SHAPE(5, 5));
    assert_shape("ReduceSum", SHAPE(2, 3, 4), SHAPE(-1, 0), SHAPE(1, 3, 1));
    assert_shape("MatMul", SHAPE(5, 1, 2, 3), SHAPE(7, 3, 4), SHAPE(5, 7, 2, 4));
    assert_shape("MatMul", SHAPE(3), SHAPE(7, 3, 4), SHAPE(7, 4));
    assert_shape("Conv", SHAPE(0, 3, 9, 8), SHAPE(5, 3, 3, 1), SHAPE(0, 5, 7, 8));
}

static void test_huge_shapes_cost_nothing(void **unused) {
    (void)unused;
    int64_t huge = INT64_C(1) << 25;
    assert_shape("Tile", SHAPE(huge, 2), SHAPE(3, huge), SHAPE(3 * huge, 2 * huge));
    assert_shape("Conv", SHAPE(huge, 3, huge), SHAPE(2, 3, 2), SHAPE(huge, 2, huge - 1));
}

static void test_refusals_name_the_operator_and_the_shapes(void **unused) {
    (void)unused;
    assert_refusal("Reshape", SHAPE(6, 4), SHAPE(5, -1),
                   "operator 0 (Reshape 'y'): [6, 4] cannot be reshaped to [5, -1]");
    assert_refusal("MatMul", SHAPE(2, 3), SHAPE(4, 5),
                   "operator 0 (MatMul 'y'): the inner lengths of [2, 3] and [4, 5] differ");
    assert_refusal("ReduceSum", SHAPE(2, 3), SHAPE(1, -3),
                   "operator 0 (ReduceSum 'y'): axis -3 is out of range for rank 2");
    assert_refusal("Conv", SHAPE(1, 3, 2), SHAPE(5, 3, 4),
                   "operator 0 (Conv 'y'): a window of 4 does not fit axis 2 of [1, 3, 2]");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_shapes_follow_the_job),
        cmocka_unit_test(test_huge_shapes_cost_nothing),
        cmocka_unit_test(test_refusals_name_the_operator_and_the_shapes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
