#include "daemon/runtime/device/catalogue.h"

#include "daemon/runtime/device/drivers.h"
#include "proto/advice.h"
#include "proto/error.h"

#include <CL/cl_ext.h>
#include <jansson.h>
#include <stdlib.h>
#include <string.h>

#define MAX_PLATFORMS 16
#define MAX_DEVICES 128

struct entry {
    cl_platform_id platform;
    cl_device_id id;
    const char *type;
    char name[256];
    char uuid[37]; /* empty if the driver gives none */
};

struct catalogue {
    struct entry entries[MAX_DEVICES];
    size_t count;
};

uint64_t device_number(cl_device_id device, cl_device_info what) {
    union {
        cl_uint narrow;
        cl_ulong wide;
    } value;
    size_t size;
    if (clGetDeviceInfo(device, what, sizeof value, &value, &size) != CL_SUCCESS)
        return 0;
    return size == sizeof value.narrow ? value.narrow : value.wide;
}

void device_text(cl_device_id device, cl_device_info what, char *text, size_t capacity) {
    if (clGetDeviceInfo(device, what, capacity, text, NULL) != CL_SUCCESS)
        text[0] = '\0';
}

bool device_has_extension(cl_device_id device, const char *extension) {
    char all[16384], *rest;
    device_text(device, CL_DEVICE_EXTENSIONS, all, sizeof all);
    for (char *word = strtok_r(all, " ", &rest); word; word = strtok_r(NULL, " ", &rest))
        if (strcmp(word, extension) == 0)
            return true;
    return false;
}

static void entry_read(struct entry *entry, cl_platform_id platform, cl_device_id id) {
    uint64_t type = device_number(id, CL_DEVICE_TYPE);
    *entry = (struct entry){.platform = platform, .id = id};
    entry->type = type & CL_DEVICE_TYPE_GPU ? "gpu" : type & CL_DEVICE_TYPE_CPU ? "cpu" : "other";
    device_text(id, CL_DEVICE_NAME, entry->name, sizeof entry->name);
    unsigned char uuid[CL_UUID_SIZE_KHR];
    if (!device_has_extension(id, "cl_khr_device_uuid") ||
        clGetDeviceInfo(id, CL_DEVICE_UUID_KHR, sizeof uuid, uuid, NULL) != CL_SUCCESS)
        return;
    char *end = entry->uuid;
    for (int i = 0; i < CL_UUID_SIZE_KHR; i++)
        end += sprintf(end, "%s%02x", i >= 4 && i <= 10 && i % 2 == 0 ? "-" : "", uuid[i]);
}

static void catalogue_read(struct catalogue *catalogue) {
    cl_platform_id platforms[MAX_PLATFORMS];
    cl_uint platform_count;
    catalogue->count = 0;
    drivers_load();
    if (clGetPlatformIDs(MAX_PLATFORMS, platforms, &platform_count) != CL_SUCCESS)
        return;
    for (cl_uint p = 0; p < platform_count && p < MAX_PLATFORMS; p++) {
        cl_device_id ids[MAX_DEVICES];
        cl_uint count;
        if (clGetDeviceIDs(platforms[p], CL_DEVICE_TYPE_ALL, MAX_DEVICES, ids, &count) !=
            CL_SUCCESS)
            continue;
        for (cl_uint i = 0; i < count && catalogue->count < MAX_DEVICES; i++)
            entry_read(&catalogue->entries[catalogue->count++], platforms[p], ids[i]);
    }
}

static bool entry_matches(const struct entry *entry, size_t index, const char *selector) {
    if (strcasecmp(selector, "gpu") == 0 || strcasecmp(selector, "cpu") == 0)
        return strcasecmp(entry->type, selector) == 0;
    /* A longer number is part of a name, as in "4090". */
    if (*selector && strlen(selector) <= 2 && !selector[strspn(selector, "0123456789")])
        return strtoul(selector, NULL, 10) == index;
    const char *uuid = strncmp(selector, "GPU-", 4) == 0 ? selector + 4 : selector;
    return (*uuid && strcasecmp(entry->uuid, uuid) == 0) || strcasestr(entry->name, selector);
}

static const struct entry *catalogue_find(const struct catalogue *catalogue, const char *selector) {
    for (size_t i = 0; i < catalogue->count; i++)
        if (entry_matches(&catalogue->entries[i], i, selector))
            return &catalogue->entries[i];
    return NULL;
}

static const struct entry *catalogue_default(const struct catalogue *catalogue) {
    const struct entry *entry = catalogue_find(catalogue, "gpu");
    entry = entry ? entry : catalogue_find(catalogue, "cpu");
    return entry ? entry : catalogue_find(catalogue, "0");
}

bool catalogue_select(const char *selector, cl_platform_id *platform, cl_device_id *device,
                      struct gpufuse_error *error) {
    struct catalogue catalogue;
    catalogue_read(&catalogue);
    if (catalogue.count == 0)
        return error_set(error, GPUFUSE_ERROR_DEVICE, ADVICE_NO_DEVICE);
    const struct entry *entry =
        selector ? catalogue_find(&catalogue, selector) : catalogue_default(&catalogue);
    if (!entry)
        return error_set(error, GPUFUSE_ERROR_NOT_FOUND,
                         "no device matches \"%s\"; `gpufusectl devices` lists them", selector);
    *platform = entry->platform;
    *device = entry->id;
    return true;
}

static json_t *entry_describe(const struct entry *entry, size_t index, bool is_default) {
    char vendor[256], driver[256], platform[256] = "";
    device_text(entry->id, CL_DEVICE_VENDOR, vendor, sizeof vendor);
    device_text(entry->id, CL_DRIVER_VERSION, driver, sizeof driver);
    clGetPlatformInfo(entry->platform, CL_PLATFORM_NAME, sizeof platform, platform, NULL);
    json_int_t memory = (json_int_t)device_number(entry->id, CL_DEVICE_GLOBAL_MEM_SIZE);
    int units = (int)device_number(entry->id, CL_DEVICE_MAX_COMPUTE_UNITS);
    return json_pack("{si ss ss ss ss ss ss? sI si sb}", "index", (int)index, "name", entry->name,
                     "type", entry->type, "vendor", vendor, "platform", platform, "driver", driver,
                     "uuid", entry->uuid[0] ? entry->uuid : NULL, "memory_bytes", memory,
                     "compute_units", units, "default", is_default);
}

bool catalogue_print(FILE *file) {
    struct catalogue catalogue;
    struct pocl *pocl = pocl_prepare(false, NULL);
    catalogue_read(&catalogue);
    pocl_free(pocl);
    const struct entry *chosen = catalogue_default(&catalogue);
    json_t *devices = json_array();
    for (size_t i = 0; i < catalogue.count; i++) {
        const struct entry *entry = &catalogue.entries[i];
        json_array_append_new(devices, entry_describe(entry, i, entry == chosen));
    }
    json_t *report = json_pack("{so}", "devices", devices);
    bool printed = json_dumpf(report, file, 0) == 0 && fputc('\n', file) != EOF;
    json_decref(report);
    return printed;
}
