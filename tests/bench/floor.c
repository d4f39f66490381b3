/* bench-floor [SELECTOR]: what small_job costs with no daemon in the way. It prints two lines: for
 * a round trip on a Unix socket, and for the bare OpenCL calls, from pinned memory and back. */
#include "daemon/runtime/device/catalogue.h"
#include "daemon/runtime/device/pin.h"
#include "tests/bench/samples.h"

#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define COUNT 4096
#define BYTES (COUNT * sizeof(float))
#define DURATION 1e6

static void require(bool condition, const char *what) {
    if (condition)
        return;
    fprintf(stderr, "bench-floor: %s\n", what);
    exit(EXIT_FAILURE);
}

static void time_socket(struct samples *samples) {
    int ends[2];
    char message[64] = {0};
    require(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0, "no socket");
    pid_t echo = fork();
    require(echo >= 0, "no process");
    close(ends[echo == 0 ? 1 : 0]);
    while (echo == 0)
        if (read(ends[0], message, sizeof message) <= 0 ||
            write(ends[0], message, sizeof message) < 0)
            _exit(0);
    for (double end = microseconds_now() + DURATION, start; (start = microseconds_now()) < end;) {
        require(write(ends[1], message, sizeof message) > 0 &&
                    read(ends[1], message, sizeof message) > 0,
                "no echo");
        samples_add(samples, microseconds_now() - start);
    }
    close(ends[1]);
    waitpid(echo, NULL, 0);
}

static void time_device(struct samples *samples, const char *selector) {
    const char *source = "kernel void job(global float *x, global float *bias, global float *y) {"
                         "  size_t i = get_global_id(0);"
                         "  float sum = x[i] + bias[i];"
                         "  y[i] = 0.5f * sum * (1 + erf(sum * M_SQRT1_2_F));"
                         "}";
    struct gpufuse_error error;
    struct device device = {0};
    struct pin pin;
    require(device_open(&device, selector, NULL, &error), error.message);
    cl_command_queue queue = clCreateCommandQueue(device.context, device.id, 0, NULL);
    require(pin_create(&device, queue, NULL, 2 * BYTES, &pin, &error), error.message);
    cl_program program = clCreateProgramWithSource(device.context, 1, &source, NULL, NULL);
    require(clBuildProgram(program, 1, &device.id, "", NULL, NULL) == CL_SUCCESS, "no kernel");
    cl_kernel kernel = clCreateKernel(program, "job", NULL);
    cl_mem buffers[3];
    float *x = pin.pointer, *y = x + COUNT;
    for (size_t i = 0; i < COUNT; i++)
        x[i] = 1;
    for (cl_uint i = 0; i < 3; i++) {
        buffers[i] = clCreateBuffer(device.context, CL_MEM_COPY_HOST_PTR, BYTES, x, NULL);
        clSetKernelArg(kernel, i, sizeof(cl_mem), &buffers[i]);
    }
    size_t global = COUNT, local = 128;
    for (double end = microseconds_now() + DURATION, start; (start = microseconds_now()) < end;) {
        clEnqueueWriteBuffer(queue, buffers[0], CL_FALSE, 0, BYTES, x, 0, NULL, NULL);
        clEnqueueNDRangeKernel(queue, kernel, 1, NULL, &global, &local, 0, NULL, NULL);
        clEnqueueReadBuffer(queue, buffers[2], CL_FALSE, 0, BYTES, y, 0, NULL, NULL);
        require(clFinish(queue) == CL_SUCCESS && y[COUNT - 1] > 1.95F, "no result");
        samples_add(samples, microseconds_now() - start);
    }
}

int main(int count, char **words) {
    static struct samples socket_times, device_times;
    time_socket(&socket_times);
    time_device(&device_times, count > 1 ? words[1] : NULL);
    samples_print(&socket_times, DURATION);
    samples_print(&device_times, DURATION);
    return EXIT_SUCCESS;
}
