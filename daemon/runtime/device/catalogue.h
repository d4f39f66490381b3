/* The devices of every OpenCL platform, numbered as `gpufusectl devices` shows them. */
#pragma once

#include "daemon/runtime/device/device.h"

#include <stdio.h>

/* `selector` is NULL, "gpu", "cpu", an index, a UUID or part of a name. */
bool catalogue_select(const char *selector, cl_platform_id *platform, cl_device_id *device,
                      struct gpufuse_error *error);

/* One JSON object. */
bool catalogue_print(FILE *file);

/* What the driver does not tell reads as 0, "" or false. */
uint64_t device_number(cl_device_id device, cl_device_info what);
void device_text(cl_device_id device, cl_device_info what, char *text, size_t capacity);
bool device_has_extension(cl_device_id device, const char *extension);
