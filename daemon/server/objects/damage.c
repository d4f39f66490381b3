#include "daemon/server/objects/damage.h"

#include "daemon/base/key.h"
#include "daemon/server/objects/geometry.h"
#include "proto/dtype.h"

#include <stdio.h>
#include <string.h>

#define SAMPLES 256

static struct damaged_part part_spanning(uint64_t begin, uint64_t end) {
    return (struct damaged_part){{GPUFUSE_U8, {1, {(int64_t)(end - begin)}}, .offset = begin},
                                 {begin, end}};
}

void damage_add(struct damage *damage, const struct view *view, struct extent extent,
                enum gpufuse_code code, const char *cause) {
    if (extent.begin == extent.end)
        return;
    damage_mend(damage, view, extent);
    if (damage->count == 0) {
        size_t length = strnlen(cause, sizeof damage->cause - 1);
        while (length > 0 && (cause[length] & 0xc0) == 0x80)
            length--;
        snprintf(damage->cause, sizeof damage->cause, "%.*s", (int)length, cause);
        damage->code = code;
    }
    if (damage->count < MAX_DAMAGED_PARTS) {
        damage->parts[damage->count++] = (struct damaged_part){*view, extent};
        return;
    }
    for (const struct damaged_part *part = damage->parts; damage->count > 0; damage->count--) {
        extent.begin = part->extent.begin < extent.begin ? part->extent.begin : extent.begin;
        extent.end = part->extent.end > extent.end ? part->extent.end : extent.end;
        part++;
    }
    damage->parts[damage->count++] = part_spanning(extent.begin, extent.end);
}

void damage_mend(struct damage *damage, const struct view *view, struct extent extent) {
    for (size_t i = damage->count; i-- > 0;) {
        struct damaged_part *part = &damage->parts[i];
        struct extent old = part->extent;
        bool solid = view_fills(view, extent);
        bool has_start = extent.begin <= old.begin, has_end = extent.end >= old.end;
        if (views_equal(view, &part->view) || (solid && has_start && has_end)) {
            *part = damage->parts[--damage->count];
            continue;
        }
        if (!solid || !view_fills(&part->view, old) || extent.end <= old.begin ||
            extent.begin >= old.end)
            continue;
        if (has_start) {
            *part = part_spanning(extent.end, old.end);
        } else if (has_end || damage->count < MAX_DAMAGED_PARTS) {
            *part = part_spanning(old.begin, extent.begin);
            if (!has_end)
                damage->parts[damage->count++] = part_spanning(extent.end, old.end);
        }
    }
}

bool damage_touches(const struct damage *damage, const struct view *view) {
    for (size_t i = 0; i < damage->count; i++)
        if (views_overlap(&damage->parts[i].view, view))
            return true;
    return false;
}

static uint64_t damage_fingerprint(const struct damage *damage, const char *host) {
    struct hasher hasher;
    hasher_start(&hasher, "damage");
    for (const struct damaged_part *part = damage->parts; part < damage->parts + damage->count;
         part++) {
        size_t size = dtype_size(part->view.dtype);
        uint64_t count = view_element_count(&part->view), gap = count / SAMPLES | 1;
        for (uint64_t i = 0; i < count; i += gap)
            hasher_add(&hasher, host + view_element_offset(&part->view, i), size);
    }
    uint64_t fingerprint;
    struct key key = hasher_finish(&hasher);
    memcpy(&fingerprint, key.bytes, sizeof fingerprint);
    return fingerprint;
}

void damage_remember(struct damage *damage, const char *host) {
    if (damage->count > 0)
        damage->fingerprint = damage_fingerprint(damage, host);
}

void damage_review(struct damage *damage, const char *host) {
    if (damage->count > 0 && damage->fingerprint != damage_fingerprint(damage, host))
        damage->count = 0;
}
