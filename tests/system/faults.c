/* Linked into gpufused-faulty, between the daemon and both the allocator and the OpenCL driver. It
 * passes every call on, unless a test asks for a fault through the file that GPUFUSE_FAULTS names.
 * serving.py has the other side of that file.
 *
 * Oclgrind is not thread-safe, as a driver has to be, so there the calls take turns. */
#define CL_TARGET_OPENCL_VERSION 120

#include <CL/cl_ext.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

struct controls {
    /* Counts. */
    _Atomic int64_t allocations, calls, objects, programs, arguments, launches, uploads, maps;
    /* Faults; 0 is none. */
    _Atomic int64_t failing_allocation, failing_call; /* by their counts */
    _Atomic int64_t stalled;                          /* no command seems to end */
    _Atomic int64_t lost, hang_in_build, hang_in_launch, crash_in_build, crash_in_launch;
    _Atomic int64_t hang_in_compile; /* unlike hang_in_build, it lets binaries load */
    _Atomic int64_t largest_group;
    _Atomic int64_t leaked_mappings; /* by the next launch */
    _Atomic int64_t idle_builds;     /* kernels that are compiled now do nothing */
    _Atomic int64_t other_driver, nvidia_sm, old_subgroups;
    _Atomic int64_t local_bytes, no_fma, compute_units; /* what the device reports */
    _Atomic int64_t largest_tiles; /* in bytes; a kernel for tensor cores with more fails */
};

static struct controls *controls;
static bool takes_turns;
static pthread_mutex_t turn = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;

__attribute__((constructor)) static void controls_map(void) {
    const char *path = getenv("GPUFUSE_FAULTS");
    int file = path ? open(path, O_RDWR) : -1;
    controls = mmap(NULL, sizeof *controls, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (controls == MAP_FAILED)
        abort();
    close(file);
    takes_turns = getenv("OCLGRIND_DATA_RACES") != NULL;
}

static bool allocation_fails(void) {
    return ++controls->allocations == controls->failing_allocation;
}

static bool call_fails(void) {
    return ++controls->calls == controls->failing_call || controls->lost;
}

/* NOLINTBEGIN(bugprone-reserved-identifier,bugprone-macro-parentheses): the linker's names */
#define WRAP(type, name, ...)                                                                      \
    __typeof__(name) __real_##name, __wrap_##name;                                                 \
    type __wrap_##name(__VA_ARGS__)

#define ALLOCATOR(type, name, parameters, ...)                                                     \
    __typeof__(name) __real_##name, __wrap_##name;                                                 \
    type __wrap_##name parameters {                                                                \
        return allocation_fails() ? NULL : __real_##name(__VA_ARGS__);                             \
    }

ALLOCATOR(void *, malloc, (size_t size), size)
ALLOCATOR(void *, calloc, (size_t count, size_t size), count, size)
ALLOCATOR(void *, realloc, (void *old, size_t size), old, size)
ALLOCATOR(char *, strdup, (const char *text), text)
ALLOCATOR(char *, strndup, (const char *text, size_t size), text, size)

static void *refused(cl_int *status) {
    if (status)
        *status = CL_OUT_OF_RESOURCES;
    return NULL;
}

static cl_int enqueued(cl_int status, const cl_event *event) {
    controls->objects += status == CL_SUCCESS && event;
    return status;
}

static void turn_begin(void) {
    if (takes_turns)
        pthread_mutex_lock(&turn);
}

static cl_int turn_end(cl_int status) {
    if (takes_turns)
        pthread_mutex_unlock(&turn);
    return status;
}

static void *created(void *object, _Atomic int64_t *count) {
    turn_end(CL_SUCCESS);
    *count += object != NULL;
    return object;
}

#define REAL(name, ...) (turn_begin(), __real_##name(__VA_ARGS__))
#define PASS(name, ...) turn_end(REAL(name, __VA_ARGS__))
#define CALL(name, ...) (call_fails() ? CL_OUT_OF_RESOURCES : PASS(name, __VA_ARGS__))
#define CREATE(counter, name, ...)                                                                 \
    (call_fails() ? refused(status) : created(REAL(name, __VA_ARGS__, status), &controls->counter))
#define ENQUEUE(name, ...) enqueued(CALL(name, __VA_ARGS__, count, list, event), event)
#define EVENTS cl_uint count, const cl_event *list, cl_event *event
#define QUERY size_t size, void *value, size_t *written

#define RELEASE(name, type, counter)                                                               \
    WRAP(cl_int, name, type object) {                                                              \
        controls->counter--;                                                                       \
        return PASS(name, object);                                                                 \
    }

RELEASE(clReleaseMemObject, cl_mem, objects)
RELEASE(clReleaseProgram, cl_program, programs)
RELEASE(clReleaseKernel, cl_kernel, objects)
RELEASE(clReleaseEvent, cl_event, objects)

WRAP(cl_mem, clCreateBuffer, cl_context context, cl_mem_flags flags, size_t size, void *host,
     cl_int *status) {
    return CREATE(objects, clCreateBuffer, context, flags, size, host);
}

static bool has_too_large_tiles(const char *source) {
    const char *tiles = strstr(source, "local uint4 memory[");
    return controls->largest_tiles && tiles &&
           16 * strtol(strchr(tiles, '[') + 1, NULL, 10) > controls->largest_tiles;
}

static char *source_made_idle(const char *source) {
    const char *body = strchr(strstr(source, "kernel "), '{') + 1;
    char *idle = __real_malloc(strlen(source) + sizeof "return;");
    if (idle)
        stpcpy(stpcpy(mempcpy(idle, source, (size_t)(body - source)), "return;"), body);
    return idle;
}

WRAP(cl_program, clCreateProgramWithSource, cl_context context, cl_uint count, const char **sources,
     const size_t *sizes, cl_int *status) {
    while (controls->hang_in_compile)
        usleep(10000);
    char *idle =
        controls->idle_builds || has_too_large_tiles(*sources) ? source_made_idle(*sources) : NULL;
    cl_program program = CREATE(programs, clCreateProgramWithSource, context, count,
                                idle ? (const char **)&idle : sources, sizes);
    free(idle);
    return program;
}

WRAP(cl_program, clCreateProgramWithBinary, cl_context context, cl_uint count,
     const cl_device_id *devices, const size_t *sizes, const unsigned char **binaries,
     cl_int *statuses, cl_int *status) {
    return CREATE(programs, clCreateProgramWithBinary, context, count, devices, sizes, binaries,
                  statuses);
}

WRAP(cl_int, clBuildProgram, cl_program program, cl_uint count, const cl_device_id *devices,
     const char *options, void (*notify)(cl_program, void *), void *context) {
    while (controls->hang_in_build)
        usleep(10000);
    if (controls->crash_in_build)
        abort();
    return CALL(clBuildProgram, program, count, devices, options, notify, context);
}

WRAP(cl_int, clGetProgramInfo, cl_program program, cl_program_info what, QUERY) {
    return CALL(clGetProgramInfo, program, what, size, value, written);
}

WRAP(cl_kernel, clCreateKernel, cl_program program, const char *name, cl_int *status) {
    return CREATE(objects, clCreateKernel, program, name);
}

WRAP(cl_int, clGetKernelWorkGroupInfo, cl_kernel kernel, cl_device_id device,
     cl_kernel_work_group_info what, QUERY) {
    cl_int status = CALL(clGetKernelWorkGroupInfo, kernel, device, what, size, value, written);
    if (what == CL_KERNEL_WORK_GROUP_SIZE && controls->largest_group)
        *(size_t *)value = (size_t)controls->largest_group;
    return status;
}

WRAP(cl_int, clSetKernelArg, cl_kernel kernel, cl_uint index, size_t size, const void *value) {
    controls->arguments++;
    return CALL(clSetKernelArg, kernel, index, size, value);
}

/* Neighbours differ in their protection, so that the system does not join them. */
static void leak_mappings(size_t count) {
    size_t page = (size_t)getpagesize();
    char *pages = mmap(NULL, count * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (size_t i = 0; i < count; i += 2)
        mprotect(pages + i * page, page, PROT_READ);
}

WRAP(cl_int, clEnqueueNDRangeKernel, cl_command_queue queue, cl_kernel kernel, cl_uint rank,
     const size_t *offset, const size_t *global, const size_t *local, EVENTS) {
    controls->launches++;
    if (controls->leaked_mappings)
        leak_mappings((size_t)atomic_exchange(&controls->leaked_mappings, 0));
    while (controls->hang_in_launch)
        usleep(10000);
    if (controls->crash_in_launch)
        abort();
    if (controls->largest_group && *local > (size_t)controls->largest_group)
        return CL_INVALID_WORK_GROUP_SIZE;
    return ENQUEUE(clEnqueueNDRangeKernel, queue, kernel, rank, offset, global, local);
}

WRAP(cl_int, clEnqueueWriteBuffer, cl_command_queue queue, cl_mem buffer, cl_bool blocks,
     size_t offset, size_t size, const void *host, EVENTS) {
    controls->uploads++;
    return ENQUEUE(clEnqueueWriteBuffer, queue, buffer, blocks, offset, size, host);
}

WRAP(cl_int, clEnqueueReadBuffer, cl_command_queue queue, cl_mem buffer, cl_bool blocks,
     size_t offset, size_t size, void *host, EVENTS) {
    return ENQUEUE(clEnqueueReadBuffer, queue, buffer, blocks, offset, size, host);
}

WRAP(cl_int, clEnqueueCopyBuffer, cl_command_queue queue, cl_mem from, cl_mem to,
     size_t from_offset, size_t to_offset, size_t size, EVENTS) {
    return ENQUEUE(clEnqueueCopyBuffer, queue, from, to, from_offset, to_offset, size);
}

WRAP(cl_int, clEnqueueFillBuffer, cl_command_queue queue, cl_mem buffer, const void *pattern,
     size_t pattern_size, size_t offset, size_t size, EVENTS) {
    return ENQUEUE(clEnqueueFillBuffer, queue, buffer, pattern, pattern_size, offset, size);
}

WRAP(void *, clEnqueueMapBuffer, cl_command_queue queue, cl_mem buffer, cl_bool blocks,
     cl_map_flags flags, size_t offset, size_t size, EVENTS, cl_int *status) {
    return CREATE(maps, clEnqueueMapBuffer, queue, buffer, blocks, flags, offset, size, count, list,
                  event);
}

WRAP(cl_int, clEnqueueUnmapMemObject, cl_command_queue queue, cl_mem buffer, void *host, EVENTS) {
    return ENQUEUE(clEnqueueUnmapMemObject, queue, buffer, host);
}

WRAP(cl_int, clFlush, cl_command_queue queue) {
    return CALL(clFlush, queue);
}

WRAP(cl_int, clFinish, cl_command_queue queue) {
    return controls->lost ? CL_INVALID_COMMAND_QUEUE : PASS(clFinish, queue);
}

WRAP(cl_int, clSetEventCallback, cl_event event, cl_int state,
     void (*callback)(cl_event, cl_int, void *), void *context) {
    return CALL(clSetEventCallback, event, state, callback, context);
}

WRAP(cl_int, clGetEventInfo, cl_event event, cl_event_info what, QUERY) {
    cl_int status = PASS(clGetEventInfo, event, what, size, value, written);
    if (controls->stalled && !controls->lost)
        *(cl_int *)value = CL_RUNNING;
    else if (*(cl_int *)value == CL_COMPLETE && call_fails())
        *(cl_int *)value = CL_OUT_OF_RESOURCES;
    return status;
}

WRAP(cl_int, clGetEventProfilingInfo, cl_event event, cl_profiling_info what, QUERY) {
    return CALL(clGetEventProfilingInfo, event, what, size, value, written);
}

/* Treats GPUFUSE_DRIVERS as CUDA's loader does OCL_ICD_FILENAMES, which it cuts at the first colon.
 * The device belongs to a later driver in that list. */
WRAP(cl_int, clGetPlatformIDs, cl_uint capacity, cl_platform_id *platforms, cl_uint *count) {
    char *drivers = getenv("GPUFUSE_DRIVERS");
    if (drivers && !strchr(drivers, ':'))
        return CL_PLATFORM_NOT_FOUND_KHR;
    if (drivers)
        *strchr(drivers, ':') = '\0';
    return __real_clGetPlatformIDs(capacity, platforms, count);
}

static void device_imitate_nvidia(cl_device_info what, void *value, size_t *written) {
    if (what == CL_DEVICE_TYPE)
        *(cl_device_type *)value = CL_DEVICE_TYPE_GPU;
    if (what == CL_DEVICE_VENDOR_ID)
        *(cl_uint *)value = 0x10de;
    if (what == CL_DEVICE_EXTENSIONS)
        stpcpy(value, "cl_nv_device_attribute_query");
    if (what == CL_DEVICE_COMPUTE_CAPABILITY_MAJOR_NV ||
        what == CL_DEVICE_COMPUTE_CAPABILITY_MINOR_NV) {
        int64_t sm = controls->nvidia_sm;
        *(cl_uint *)value = what == CL_DEVICE_COMPUTE_CAPABILITY_MAJOR_NV ? sm / 10 : sm % 10;
        *written = sizeof(cl_uint);
    }
}

static void device_imitate_old_subgroups(cl_device_info what, void *value) {
    if (what == CL_DEVICE_VERSION)
        stpcpy(value, "OpenCL 1.2 old");
    if (what == CL_DEVICE_OPENCL_C_VERSION)
        stpcpy(value, "OpenCL C 1.2 old");
    if (what == CL_DEVICE_EXTENSIONS)
        stpcpy(value, "cl_khr_subgroups");
}

WRAP(cl_int, clGetDeviceInfo, cl_device_id device, cl_device_info what, QUERY) {
    cl_int status = __real_clGetDeviceInfo(device, what, size, value, written);
    if (what == CL_DRIVER_VERSION && controls->other_driver)
        stpcpy(value, "another");
    if (what == CL_DEVICE_LOCAL_MEM_SIZE && controls->local_bytes)
        *(cl_ulong *)value = (cl_ulong)controls->local_bytes;
    if (what == CL_DEVICE_MAX_COMPUTE_UNITS && controls->compute_units)
        *(cl_uint *)value = (cl_uint)controls->compute_units;
    if (what == CL_DEVICE_SINGLE_FP_CONFIG && controls->no_fma)
        *(cl_device_fp_config *)value &= ~(cl_device_fp_config)CL_FP_FMA;
    if (controls->old_subgroups)
        device_imitate_old_subgroups(what, value);
    if (!controls->nvidia_sm)
        return status;
    device_imitate_nvidia(what, value, written);
    return CL_SUCCESS;
}
/* NOLINTEND(bugprone-reserved-identifier,bugprone-macro-parentheses) */
