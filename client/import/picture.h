/* Pictures, as arrays of pixels. */
#pragma once

#include "client/import/files.h"

bool picture_recognise(struct bytes file);
bool picture_decode(msgpack_zone *zone, struct bytes file, struct gpufuse_array *array,
                    struct gpufuse_error *error);
bool picture_save(const char *path, const struct gpufuse_array *array, struct gpufuse_error *error);
