/* The parts of a tensor that failed jobs were to have written. They are invalid until they are
 * wholly rewritten, and remember the first cause. Recording damage never fails: when there are too
 * many parts, they merge into one that spans them. */
#pragma once

#include "proto/view.h"

#define MAX_DAMAGED_PARTS 4

/* All zeros is none. */
struct damage {
    size_t count;
    struct damaged_part {
        struct view view;
        struct extent extent;
    } parts[MAX_DAMAGED_PARTS];
    enum gpufuse_code code;
    char cause[256];
    uint64_t fingerprint;
};

void damage_add(struct damage *damage, const struct view *view, struct extent extent,
                enum gpufuse_code code, const char *cause);
void damage_mend(struct damage *damage, const struct view *view, struct extent extent);
bool damage_touches(const struct damage *damage, const struct view *view);

/* A client rewrites a shared tensor without telling us. So the damaged parts are sampled when the
 * tensor goes back to it, and count as rewritten if they have changed when it is next bound. */
void damage_remember(struct damage *damage, const char *host);
void damage_review(struct damage *damage, const char *host);
