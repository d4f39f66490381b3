/* The constants that come with `load`, in a memfd that is sealed against writing: what is hashed is
 * then what is uploaded. All zeros is none. */
#pragma once

#include "daemon/server/requests/call.h"
#include "proto/view.h"

struct constants {
    struct constant {
        char *name;
        struct view view;
        bool is_bound;
    } * list; /* sorted by name */
    size_t count;
    uint64_t size;
    char *mapping;
};

/* Checks the call's list against its memfd. Free them even on failure. */
bool constants_read(struct constants *constants, const struct call *call,
                    struct gpufuse_error *error);

/* The rest are for any thread. */
bool constants_map(struct constants *constants, int descriptor, struct gpufuse_error *error);

/* The elements of each of the graph's constants, in a list for the caller to free. */
const void **constants_bind(struct constants *constants, const struct graph *graph,
                            struct gpufuse_error *error);
void constants_free(struct constants *constants);
