#include "daemon/runtime/device/memory.h"

#include "daemon/base/allocate.h"
#include "daemon/base/clock.h"

#include <inttypes.h>
#include <pthread.h>
#include <sys/mman.h>

#define SMALLEST_BYTES 256
#define HUGE_PAGE_BYTES (2 << 20)
#define CLASS_BITS 4 /* 16 classes in each power of two, so at most a sixteenth is wasted */
#define CLASS_COUNT (64 << CLASS_BITS)

struct allocator {
    const struct device *device;
    const struct settings *settings;
    struct workers *errands;
    reclaim_function *reclaim;
    void *reclaim_context;
    _Atomic uint64_t last_serial;

    pthread_mutex_t lock;
    uint64_t total_bytes, pooled_bytes; /* the total includes the pool */
    struct list by_class[CLASS_COUNT], by_age;
    struct task trimming;
    bool is_trimming;
};

static int class_shift(uint64_t bytes) {
    return 63 - __builtin_clzll(bytes) - CLASS_BITS;
}

static struct list *allocator_class(struct allocator *allocator, uint64_t bytes) {
    int shift = class_shift(bytes);
    return &allocator->by_class[((uint64_t)shift << CLASS_BITS) + (bytes >> shift)];
}

static uint64_t allocator_round(const struct allocator *allocator, uint64_t bytes) {
    if (bytes <= SMALLEST_BYTES)
        return SMALLEST_BYTES;
    uint64_t step = UINT64_C(1) << class_shift(bytes);
    uint64_t rounded = (bytes + step - 1) / step * step;
    uint64_t largest = allocator->device->target.max_buffer_bytes;
    return rounded < largest ? rounded : largest;
}

uint64_t allocator_most_taken(uint64_t bytes, size_t count) {
    return bytes + (bytes >> CLASS_BITS) + count * SMALLEST_BYTES;
}

uint64_t allocator_limit(const struct allocator *allocator) {
    uint64_t set = allocator->settings->device_memory;
    return set != UNLIMITED ? set : allocator->device->memory_bytes / 20 * 19;
}

static uint64_t allocator_pool_limit(const struct allocator *allocator) {
    uint64_t set = allocator->settings->pool_size, share = allocator_limit(allocator) / 4;
    return set < share ? set : share;
}

struct allocator *allocator_create(const struct device *device, const struct settings *settings,
                                   struct workers *errands, struct gpufuse_error *error) {
    struct allocator *allocator = allocate(1, sizeof *allocator, error);
    if (!allocator)
        return NULL;
    allocator->device = device;
    allocator->settings = settings;
    allocator->errands = errands;
    pthread_mutex_init(&allocator->lock, NULL);
    list_init(&allocator->by_age);
    for (size_t i = 0; i < CLASS_COUNT; i++)
        list_init(&allocator->by_class[i]);
    return allocator;
}

void allocator_set_reclaim(struct allocator *allocator, reclaim_function *reclaim, void *context) {
    allocator->reclaim = reclaim;
    allocator->reclaim_context = context;
}

static void memory_leave_pool(struct memory *memory) {
    list_remove(&memory->by_class);
    list_remove(&memory->by_age);
    memory->allocator->pooled_bytes -= memory->bytes;
}

static void memory_destroy(struct memory *memory) {
    clReleaseMemObject(memory->handle);
    free(memory);
}

/* Frees the pool's oldest buffer, if it is from before `time`. The lock is let go meanwhile. */
static bool allocator_free_oldest(struct allocator *allocator, int64_t time) {
    if (list_is_empty(&allocator->by_age))
        return false;
    struct memory *memory = CONTAINER_OF(allocator->by_age.next, struct memory, by_age);
    if (memory->pooled_at >= time)
        return false;
    memory_leave_pool(memory);
    allocator->total_bytes -= memory->bytes;
    pthread_mutex_unlock(&allocator->lock);
    memory_destroy(memory);
    pthread_mutex_lock(&allocator->lock);
    return true;
}

void allocator_expire(struct allocator *allocator, int64_t time) {
    pthread_mutex_lock(&allocator->lock);
    while (allocator_free_oldest(allocator, time))
        continue;
    pthread_mutex_unlock(&allocator->lock);
}

static void allocator_trim(struct task *task) {
    struct allocator *allocator = CONTAINER_OF(task, struct allocator, trimming);
    pthread_mutex_lock(&allocator->lock);
    while (allocator->pooled_bytes > allocator_pool_limit(allocator))
        allocator_free_oldest(allocator, INT64_MAX);
    allocator->is_trimming = false;
    pthread_mutex_unlock(&allocator->lock);
}

void allocator_free(struct allocator *allocator) {
    if (allocator)
        allocator_expire(allocator, INT64_MAX);
    free(allocator);
}

uint64_t allocator_pooled_bytes(struct allocator *allocator) {
    pthread_mutex_lock(&allocator->lock);
    uint64_t bytes = allocator->pooled_bytes;
    pthread_mutex_unlock(&allocator->lock);
    return bytes;
}

uint64_t allocator_spare_bytes(struct allocator *allocator) {
    pthread_mutex_lock(&allocator->lock);
    uint64_t used = allocator->total_bytes - allocator->pooled_bytes;
    pthread_mutex_unlock(&allocator->lock);
    uint64_t limit = allocator_limit(allocator);
    return used < limit ? limit - used : 0;
}

bool allocator_admits(struct allocator *allocator, uint64_t bytes, struct gpufuse_error *error) {
    uint64_t largest = allocator->device->target.max_buffer_bytes;
    if (bytes > largest)
        return error_set(error, GPUFUSE_ERROR_MEMORY,
                         "%" PRIu64 " bytes do not fit the device's largest buffer, of %" PRIu64,
                         bytes, largest);
    if (bytes > allocator_limit(allocator))
        return error_set(error, GPUFUSE_ERROR_MEMORY,
                         "out of device memory: %" PRIu64 " bytes are wanted, of %" PRIu64
                         " in all",
                         bytes, allocator_limit(allocator));
    return true;
}

static struct memory *allocator_reuse(struct allocator *allocator, uint64_t bytes) {
    struct list *class = allocator_class(allocator, bytes);
    struct memory *memory = NULL;
    pthread_mutex_lock(&allocator->lock);
    if (!list_is_empty(class))
        memory = CONTAINER_OF(class->previous, struct memory, by_class);
    if (memory && memory->bytes >= bytes)
        memory_leave_pool(memory);
    else
        memory = NULL;
    pthread_mutex_unlock(&allocator->lock);
    return memory;
}

/* Counts `bytes` into the total, giving up the pool and then weights to make room. */
static bool allocator_reserve(struct allocator *allocator, uint64_t bytes) {
    for (;;) {
        uint64_t limit = allocator_limit(allocator);
        pthread_mutex_lock(&allocator->lock);
        while (allocator->total_bytes + bytes > limit &&
               allocator_free_oldest(allocator, INT64_MAX))
            continue;
        bool fits = allocator->total_bytes + bytes <= limit;
        allocator->total_bytes += fits ? bytes : 0;
        pthread_mutex_unlock(&allocator->lock);
        if (fits || !allocator->reclaim(allocator->reclaim_context, bytes))
            return fits;
    }
}

static void CL_CALLBACK free_pages(cl_mem buffer, void *pages) {
    (void)buffer;
    free(pages);
}

/* A large buffer of a CPU lies in huge pages, where the system has them. In small ones, a kernel
 * that crosses many rows can take twice as long. NULL leaves the buffer to the driver. */
static cl_mem create_in_huge_pages(const struct device *device, uint64_t bytes) {
    void *pages;
    if (!device->shares_memory || bytes < 2 * HUGE_PAGE_BYTES ||
        posix_memalign(&pages, HUGE_PAGE_BYTES, bytes) != 0)
        return NULL;
    madvise(pages, bytes, MADV_HUGEPAGE);
    cl_mem buffer = clCreateBuffer(device->context, CL_MEM_READ_WRITE | CL_MEM_USE_HOST_PTR, bytes,
                                   pages, NULL);
    if (buffer && clSetMemObjectDestructorCallback(buffer, free_pages, pages) == CL_SUCCESS)
        return buffer;
    if (buffer)
        clReleaseMemObject(buffer);
    free(pages);
    return NULL;
}

static struct memory *memory_create(struct allocator *allocator, void *host, uint64_t bytes,
                                    struct gpufuse_error *error) {
    struct memory *memory = allocate(1, sizeof *memory, error);
    if (!memory)
        return NULL;
    cl_int status = CL_SUCCESS;
    cl_mem_flags flags = CL_MEM_READ_WRITE | (host ? CL_MEM_USE_HOST_PTR : 0);
    memory->handle = host ? NULL : create_in_huge_pages(allocator->device, bytes);
    if (!memory->handle)
        memory->handle = clCreateBuffer(allocator->device->context, flags, bytes, host, &status);
    if (!driver_check(status, "allocating device memory", error)) {
        free(memory);
        return NULL;
    }
    memory->references = 1;
    memory->allocator = host ? NULL : allocator;
    memory->bytes = bytes;
    memory->serial = ++allocator->last_serial;
    return memory;
}

/* `bytes` have been counted into the total. */
static struct memory *allocator_fill(struct allocator *allocator, uint64_t bytes,
                                     struct gpufuse_error *error) {
    struct memory *memory = memory_create(allocator, NULL, bytes, error);
    if (!memory) {
        pthread_mutex_lock(&allocator->lock);
        allocator->total_bytes -= bytes;
        pthread_mutex_unlock(&allocator->lock);
    }
    return memory;
}

static struct memory *allocator_grow(struct allocator *allocator, uint64_t bytes,
                                     struct gpufuse_error *error) {
    if (!allocator_reserve(allocator, bytes)) {
        error_set(error, GPUFUSE_ERROR_MEMORY,
                  "out of device memory: %" PRIu64 " bytes are wanted, and %" PRIu64 " are free",
                  bytes, allocator_spare_bytes(allocator));
        return NULL;
    }
    return allocator_fill(allocator, bytes, error);
}

static struct memory *memory_obtain(struct allocator *allocator, struct quota *quota,
                                    uint64_t bytes, bool may_grow, struct gpufuse_error *error) {
    struct receipt receipt;
    if (!quota_charge(quota, RESOURCE_DEVICE_MEMORY, bytes, &receipt, error))
        return NULL;
    struct memory *memory = NULL;
    if (allocator_admits(allocator, bytes, error)) {
        uint64_t rounded = allocator_round(allocator, bytes);
        memory = allocator_reuse(allocator, rounded);
        if (!memory && may_grow)
            memory = allocator_grow(allocator, rounded, error);
    }
    if (!memory) {
        receipt_refund(&receipt);
        return NULL;
    }
    memory->references = 1;
    memory->receipt = receipt;
    return memory;
}

struct memory *memory_allocate(struct allocator *allocator, struct quota *quota, uint64_t bytes,
                               struct gpufuse_error *error) {
    return memory_obtain(allocator, quota, bytes, true, error);
}

struct memory *memory_from_pool(struct allocator *allocator, struct quota *quota, uint64_t bytes) {
    return memory_obtain(allocator, quota, bytes, false, NULL);
}

struct memory *memory_if_spare(struct allocator *allocator, struct quota *quota, uint64_t bytes) {
    struct memory *memory = memory_from_pool(allocator, quota, bytes);
    struct receipt receipt;
    if (memory || !allocator_admits(allocator, bytes, NULL) ||
        !quota_charge(quota, RESOURCE_DEVICE_MEMORY, bytes, &receipt, NULL))
        return memory;
    uint64_t rounded = allocator_round(allocator, bytes);
    pthread_mutex_lock(&allocator->lock);
    bool fits = allocator->total_bytes + rounded <= allocator_limit(allocator);
    allocator->total_bytes += fits ? rounded : 0;
    pthread_mutex_unlock(&allocator->lock);
    if (fits && (memory = allocator_fill(allocator, rounded, NULL)))
        memory->receipt = receipt;
    else
        receipt_refund(&receipt);
    return memory;
}

struct memory *memory_wrap(struct allocator *allocator, void *host, uint64_t bytes,
                           struct gpufuse_error *error) {
    return memory_create(allocator, host, bytes, error);
}

struct memory *memory_retain(struct memory *memory) {
    if (memory)
        memory->references++;
    return memory;
}

void memory_release(struct memory *memory) {
    if (!memory || --memory->references > 0)
        return;
    struct allocator *allocator = memory->allocator;
    if (!allocator) {
        memory_destroy(memory);
        return;
    }
    receipt_refund(&memory->receipt);
    memory->pooled_at = clock_now();
    pthread_mutex_lock(&allocator->lock);
    list_append(allocator_class(allocator, memory->bytes), &memory->by_class);
    list_append(&allocator->by_age, &memory->by_age);
    allocator->pooled_bytes += memory->bytes;
    if (allocator->pooled_bytes > allocator_pool_limit(allocator) && !allocator->is_trimming) {
        allocator->is_trimming = true;
        workers_post(allocator->errands, &allocator->trimming, allocator_trim);
    }
    pthread_mutex_unlock(&allocator->lock);
}
