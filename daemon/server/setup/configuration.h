/* The configuration file, which docs/configuration.md describes. */
#pragma once

#include "daemon/base/settings.h"
#include "proto/buffer.h"

#include <gpufuse/types.h>

struct configuration {
    struct settings settings;
    struct buffer published; /* a name and a path for each entry, every one ending in NUL */
};

/* The defaults, changed by the file at `path` unless that is NULL. Free it even on failure. */
bool configuration_read(struct configuration *configuration, const char *path,
                        struct gpufuse_error *error);
void configuration_free(struct configuration *configuration);

/* Copies the settings, one by one, to where other threads are reading them. */
void configuration_apply(const struct configuration *configuration, struct settings *settings);

bool tune_mode_parse(const char *name, enum tune_mode *mode);
const char *tune_mode_name(enum tune_mode mode);
