/* The tuner takes an executable's run units one by one: it searches for the unit's best specialised
 * kernel, records that in the cache, and swaps it in. Equal units, of which a model has many, are
 * searched once. */
#pragma once

#include "daemon/runtime/models/executable.h"
#include "proto/writer.h"

struct tune_request {
    struct executable *executable;
    struct stream *stream; /* with no other work, and with `abandoned` set */
    struct quota *quota;
    enum effort effort;
    void (*progress)(void *context, size_t done, size_t total);
    void *context;
};

/* Blocks. Tunes afresh, and adds a map for each unit to the open list `report`. */
bool tuner_run(const struct tune_request *request, struct writer *report,
               struct gpufuse_error *error);

struct background_tuner {
    struct workers *thread;
    atomic_bool stopping;
};

/* Returns at once. The units that no one has tuned yet are tuned while the device is idle. If too
 * many wait for that already, the executable is not marked as promoted, and may ask again. */
void tuner_promote(struct background_tuner *tuner, struct executable *executable,
                   enum effort effort);
