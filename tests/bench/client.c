/* bench-client SOCKET SECONDS: runs small_job from host to host, one at a time, and checks every
 * result. It prints "ready", waits for its standard input to end, runs, and prints its figures. */
#include "tests/bench/samples.h"

#include <gpufuse/builder.h>
#include <math.h>
#include <string.h>
#include <unistd.h>

#define COUNT 4096
#define VARIANTS 3 /* so that a result left over from an earlier job is a wrong one */

struct client {
    struct gpufuse_connection *connection;
    struct gpufuse_workload *workload;
    struct gpufuse_tensor *x, *y;
    float bias[COUNT], inputs[VARIANTS][COUNT], expected[VARIANTS][COUNT];
    struct gpufuse_error error;
};

/* The inputs depend on the pid, so another client's result is a wrong one too. */
static void client_make_data(struct client *client) {
    for (int i = 0; i < COUNT; i++) {
        client->bias[i] = cosf((float)i);
        for (int variant = 0; variant < VARIANTS; variant++) {
            float x = client->inputs[variant][i] = (float)(3 * sin(i + variant + 7.0 * getpid()));
            double biased = x + client->bias[i];
            client->expected[variant][i] = (float)(biased * erfc(-biased / sqrt(2)) / 2);
        }
    }
}

static bool client_open(struct client *client, const char *socket) {
    struct gpufuse_error *error = &client->error;
    struct gpufuse_shape shape = {1, {COUNT}};
    struct gpufuse_constant bias = {"bias", GPUFUSE_F32, shape, client->bias};
    struct gpufuse_connect_options options = {.size = sizeof options, .socket = socket};
    struct gpufuse_builder *builder = gpufuse_builder_new();
    gpufuse_builder_input(builder, "x", GPUFUSE_F32, &shape, NULL);
    gpufuse_builder_constant(builder, "bias", GPUFUSE_F32, &shape);
    gpufuse_builder_op(builder, "Add", "biased", "x", "bias", NULL);
    gpufuse_builder_op(builder, "Gelu", "y", "biased", NULL);
    gpufuse_builder_output(builder, "y");
    client->connection = gpufuse_connect(&options, error);
    client->workload = gpufuse_builder_load(builder, client->connection, &bias, 1, error);
    client->x = gpufuse_tensor_shared(client->connection, GPUFUSE_F32, &shape, error);
    client->y = gpufuse_tensor_shared(client->connection, GPUFUSE_F32, &shape, error);
    gpufuse_builder_free(builder);
    return gpufuse_run(client->workload, &client->x, &client->y, error);
}

static bool client_run(struct client *client, struct samples *samples) {
    size_t variant = samples->count % VARIANTS;
    double start = microseconds_now();
    memcpy(gpufuse_tensor_data(client->x), client->inputs[variant], sizeof *client->inputs);
    if (!gpufuse_run(client->workload, &client->x, &client->y, &client->error))
        return false;
    samples_add(samples, microseconds_now() - start);
    const float *result = gpufuse_tensor_data(client->y);
    int right = 0;
    for (int i = 0; i < COUNT; i++)
        right += fabsf(result[i] - client->expected[variant][i]) < 1e-5F;
    if (right < COUNT)
        snprintf(client->error.message, sizeof client->error.message, "a result is wrong");
    return right == COUNT;
}

int main(int count, char **words) {
    static struct client client;
    static struct samples samples;
    if (count != 3) {
        fputs("usage: bench-client SOCKET SECONDS\n", stderr);
        return 2;
    }
    client_make_data(&client);
    bool sound = client_open(&client, words[1]);
    puts("ready");
    fflush(stdout);
    getchar();
    double start = microseconds_now(), end = start + 1e6 * strtod(words[2], NULL);
    while (sound && microseconds_now() < end)
        sound = client_run(&client, &samples);
    if (sound)
        samples_print(&samples, microseconds_now() - start);
    else
        fprintf(stderr, "bench-client: %s\n", client.error.message);
    gpufuse_tensor_free(client.x);
    gpufuse_tensor_free(client.y);
    gpufuse_workload_free(client.workload);
    gpufuse_disconnect(client.connection);
    return !sound;
}
