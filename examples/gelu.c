/* Computes Gelu(x * 0.5) on the daemon's device, as one kernel. */
#include <gpufuse/builder.h>
#include <stdio.h>

int main(void) {
    struct gpufuse_shape shape = {.rank = 1, .dims = {4}};
    struct gpufuse_builder *builder = gpufuse_builder_new();
    gpufuse_builder_input(builder, "x", GPUFUSE_F32, &shape, NULL);
    gpufuse_builder_op(builder, "Mul", "half", "x", NULL);
    gpufuse_builder_real(builder, GPUFUSE_OPERAND, 0.5);
    gpufuse_builder_op(builder, "Gelu", "y", "half", NULL);
    gpufuse_builder_output(builder, "y");

    struct gpufuse_error error;
    struct gpufuse_connection *connection = gpufuse_connect(NULL, &error);
    struct gpufuse_workload *workload = gpufuse_builder_load(builder, connection, NULL, 0, &error);
    struct gpufuse_tensor *tensor = gpufuse_tensor_shared(connection, GPUFUSE_F32, &shape, &error);
    float *values = gpufuse_tensor_data(tensor);
    for (int i = 0; values && i < 4; i++)
        values[i] = (float)i;

    bool done = values && gpufuse_run(workload, &tensor, &tensor, &error); /* in place */
    if (done)
        printf("%.4f %.4f %.4f %.4f\n", values[0], values[1], values[2], values[3]);
    else
        fprintf(stderr, "%s\n", error.message);

    gpufuse_tensor_free(tensor);
    gpufuse_workload_free(workload);
    gpufuse_builder_free(builder);
    gpufuse_disconnect(connection);
    return done ? 0 : 1;
}
