/* A kind of kernel: the schedules that it can follow, and how it is written. */
#pragma once

#include "daemon/kernels/writer/evaluate.h"

#define MAX_FIELD (1 << 20) /* of a schedule */
#define MAX_SCRATCH_BYTES (1 << 28)

/* The unit being scheduled. */
struct subject {
    const struct plan *plan;
    const struct target *target;
    const struct family *family; /* the target's */
    const struct unit *unit;
    const struct group *group;
};

struct candidates {
    const struct subject *subject;
    struct schedule first; /* the default, which is left out */
    struct schedule *schedules;
    size_t count, limit;
};

/* What a kind's writer reports of one kernel. */
struct outline {
    struct size work_groups;
    bool more; /* another kernel of the same unit follows */
    struct size scratch_bytes;
    int slice_grain; /* as in a kernel */
};

struct kind {
    /* Within the limits of the subject's target, down to one work-item and 1 KB of local memory. */
    struct schedule (*guess)(const struct subject *subject);
    /* The same for a leg of a convoy, whose work-groups have `items`; zeros if there is none.
     * NULL if it is never a leg. */
    struct schedule (*guess_leg)(const struct subject *subject, int items);
    bool has_tiles; /* so its legs want small work-groups */
    /* The work-group size has been checked against the device's, and lanes is a power of two. */
    bool (*fits)(const struct subject *subject, const struct schedule *schedule);
    void (*propose)(struct candidates *candidates);
    /* A launch is sliced between work-groups, so none may have unbounded work. If one could, this
     * raises `parts` as far as needed. It is applied to every schedule that fits otherwise. */
    void (*bound)(const struct subject *subject, struct schedule *schedule);
    /* Writes one kernel of the unit; `phase` counts them. */
    struct outline (*write)(struct code *code, int phase);
};

/* The portable kinds. A target may have others. */
extern const struct kind map_kind, reduce_kind, scan_kind, product_kind, thin_kind, attention_kind,
    sort_kind, tally_kind, fourier_kind, recurrence_kind;

struct subject subject_of(const struct plan *plan, const struct unit *unit);
const struct kind *kind_of(const struct subject *subject);

/* Fills a set that has only its arena with bodies for a convoy (writer/body.h). */
void kernel_set_write_bodies(struct kernel_set *set, const struct plan *plan,
                             const struct unit *unit, const struct schedule *schedule);

/* Adds a candidate, if it fits and is new. */
void offer(struct candidates *candidates, struct schedule schedule);

/* Into how many parts `work` must be cut, for none to exceed `most`; but no more than the scratch
 * memory has room for, if each leaves so many results there. */
int parts_for_work(double work, double most, struct size results);

/* The lanes that make the narrowest accesses to its large buffers 16 bytes wide. */
int subject_lanes(const struct subject *subject);
/* The largest power of two up to `wanted` that the device runs as a work-group. */
int subject_work_group(const struct subject *subject, int wanted);

/* Declares `group`, the number of this work-group in the launch, and `item`, this work-item's in
 * the work-group. */
void emit_work_item(struct code *code);

/* Declares `begin` and `end`, the bounds of share number `part` of an axis. Each has a whole number
 * of rounds of `grain`, but for the axis's end, and none is empty. */
void emit_part_bounds(struct code *code, struct size length, const char *length_name, int grain);

/* The text of `spaced(at)`, which leaves a gap after every 16 elements of local memory. That keeps
 * work-items that write short runs out of each other's banks. */
extern const char spaced_function[];

static inline bool is_power_of_two(int64_t number) {
    return number > 0 && (number & (number - 1)) == 0;
}
