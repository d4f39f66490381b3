/* The tuner takes the run units of a plan of its own one by one: it searches for the unit's best
 * kernel, and records that in the cache. Equal units, of which a model has many, are searched once.
 * It only reads its model, so it can finish what a client that has left made hot. */
#pragma once

#include "daemon/runtime/models/executable.h"
#include "proto/writer.h"

enum thoroughness {
    TUNE_AFRESH,
    TUNE_WHAT_IS_NEW, /* takes the cache's word for the rest */
    TUNE_NOTHING,     /* and only looks in the cache */
};

struct tune_request {
    const struct model *model;
    const struct plan_request *job; /* its scope is what is tuned for */
    struct stream *stream;          /* with no other work, and with `abandoned` set */
    struct quota *quota;
    enum effort effort;
    enum thoroughness thoroughness;
    void (*progress)(void *context, size_t done, size_t total);
    void *context;
};

/* All zeros, but for `request`, to begin with. */
struct tuner {
    struct tune_request request;
    struct choice *choices; /* so far, for an executable of the same job */
    bool has_news;          /* in them, from the last advance */
    bool is_done;

    /* Private. */
    struct plan *plan;
    struct outcome *outcomes;
    size_t next;
};

/* Blocks. Goes on until a search has gained something, or to the end. */
bool tuner_advance(struct tuner *tuner, struct gpufuse_error *error);

/* Adds a map for each run unit to an open list. */
void tuner_report(const struct tuner *tuner, struct writer *report);

/* Not for the event loop. */
void tuner_clear(struct tuner *tuner);
