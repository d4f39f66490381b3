#include "daemon/kernels/kinds/kind.h"

#include <ctype.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const struct {
    const char *name;
    size_t offset;
} fields[] = {{.name = "group", .offset = offsetof(struct schedule, work_group)},
#define FIELD(field) {.name = #field, .offset = offsetof(struct schedule, field)},
              FIELD(lanes) FIELD(repeat) FIELD(team) FIELD(parts) //
              FIELD(tile_m) FIELD(tile_n) FIELD(tile_k) FIELD(stages) FIELD(columns)
#undef FIELD
};

#define FIELD_COUNT (sizeof fields / sizeof *fields)

static const struct kind *portable_kind_of(const struct group *group) {
    switch (group->kind) {
    case UNIT_REDUCE:
        return &reduce_kind;
    case UNIT_SCAN:
        return &scan_kind;
    case UNIT_SORT:
        return &sort_kind;
    case UNIT_TALLY:
        return &tally_kind;
    case UNIT_FOURIER:
        return &fourier_kind;
    case UNIT_RECURRENCE:
        return &recurrence_kind;
    case UNIT_CONTRACTION:
        return node_is_thin_product(group->anchor) ? &thin_kind : &product_kind;
    case UNIT_ATTENTION:
        return &attention_kind;
    default:
        return &map_kind;
    }
}

const struct kind *kind_of(const struct subject *subject) {
    const struct kind *portable = portable_kind_of(subject->group);
    return subject->family->choose_kind ? subject->family->choose_kind(subject, portable)
                                        : portable;
}

struct subject subject_of(const struct plan *plan, const struct unit *unit) {
    return (struct subject){.plan = plan,
                            .target =
                                unit_is_batched(plan, unit) ? &plan->job_target : &plan->target,
                            .family = plan->target.family,
                            .unit = unit,
                            .group = unit->group};
}

int subject_lanes(const struct subject *subject) {
    if (subject->family->vector_lanes)
        return subject->family->vector_lanes;
    int64_t most = 0;
    size_t narrowest = sizeof(uint64_t);
    const struct unit *unit = subject->unit;
    for (size_t i = 0; i < unit->access_count; i++)
        most = MAX(most, size_estimate(subject->plan->buffers[unit->accesses[i].buffer].count));
    for (size_t i = 0; i < unit->access_count; i++) {
        const struct plan_buffer *buffer = &subject->plan->buffers[unit->accesses[i].buffer];
        if (size_estimate(buffer->count) >= most / 4)
            narrowest = MIN(narrowest, dtype_size(buffer->dtype));
    }
    return (int)MIN(ACCESS_BYTES / narrowest, 8);
}

int subject_work_group(const struct subject *subject, int wanted) {
    while (wanted > subject->target->max_work_group)
        wanted /= 2;
    return wanted;
}

int parts_for_work(double work, double most, struct size results) {
    int64_t room = MIN(MAX_SCRATCH_BYTES / 8 / size_estimate(results), MAX_FIELD);
    return (int)fmax(fmin(ceil(work / most), (double)room), 1);
}

static struct schedule bounded(const struct subject *subject, const struct kind *kind,
                               struct schedule schedule) {
    if (kind->bound)
        kind->bound(subject, &schedule);
    return schedule;
}

static struct schedule guess(const struct subject *subject, const struct kind *kind) {
    const struct family *family = subject->family;
    return bounded(subject, kind,
                   family->guess ? family->guess(subject, kind) : kind->guess(subject));
}

struct schedule schedule_default(const struct plan *plan, const struct unit *unit) {
    struct subject subject = subject_of(plan, unit);
    return guess(&subject, kind_of(&subject));
}

/* The kind is that of the plan's own target, which will write the kernel. */
bool schedule_shrink(const struct plan *plan, const struct unit *unit, int most,
                     struct schedule *schedule) {
    struct subject subject = subject_of(plan, unit);
    const struct kind *kind = kind_of(&subject);
    struct target smaller = *subject.target;
    smaller.max_work_group = MAX(MIN(most, smaller.max_work_group), 1);
    subject.target = &smaller;
    *schedule = guess(&subject, kind);
    return schedule->work_group <= most;
}

static bool kind_takes(const struct subject *subject, const struct schedule *schedule) {
    return schedule->work_group > 0 && schedule->work_group <= subject->target->max_work_group &&
           is_power_of_two(schedule->lanes) && schedule->lanes <= MAX_LANES &&
           kind_of(subject)->fits(subject, schedule);
}

/* No schedule changes the arithmetic of a map or a window. Any other might change its order. */
bool schedule_fits(const struct plan *plan, const struct unit *unit,
                   const struct schedule *schedule) {
    struct subject subject = subject_of(plan, unit);
    struct schedule first = schedule_default(plan, unit);
    if (memcmp(schedule, &first, sizeof first) == 0)
        return true;
    if ((plan->graph->reproducible && unit->group->anchor) || !kind_takes(&subject, schedule))
        return false;
    struct schedule safe = bounded(&subject, kind_of(&subject), *schedule);
    return memcmp(schedule, &safe, sizeof safe) == 0;
}

void offer(struct candidates *candidates, struct schedule schedule) {
    const struct subject *subject = candidates->subject;
    if (!kind_takes(subject, &schedule))
        return;
    schedule = bounded(subject, kind_of(subject), schedule);
    bool known = memcmp(&schedule, &candidates->first, sizeof schedule) == 0;
    for (size_t i = 0; i < candidates->count; i++)
        known |= memcmp(&schedule, &candidates->schedules[i], sizeof schedule) == 0;
    if (!known && candidates->count < candidates->limit &&
        schedule_fits(subject->plan, subject->unit, &schedule))
        candidates->schedules[candidates->count++] = schedule;
}

size_t schedule_candidates(const struct plan *plan, const struct unit *unit, enum effort effort,
                           struct schedule candidates[MAX_CANDIDATES]) {
    static const size_t limits[] = {
        [EFFORT_RAPID] = 4, [EFFORT_NORMAL] = 14, [EFFORT_EXHAUSTIVE] = MAX_CANDIDATES};
    struct subject subject = subject_of(plan, unit);
    struct candidates list = {.subject = &subject,
                              .first = schedule_default(plan, unit),
                              .schedules = candidates,
                              .count = 0,
                              .limit = limits[effort]};
    kind_of(&subject)->propose(&list);
    return list.count;
}

double unit_peak(const struct plan *plan, const struct unit *unit) {
    struct subject subject = subject_of(plan, unit);
    return subject.family->peak ? subject.family->peak(&subject) * plan->target.compute_units : 0;
}

void schedule_format(const struct schedule *schedule, char text[SCHEDULE_TEXT_SIZE]) {
    int length = 0;
    text[0] = '\0';
    for (size_t i = 0; i < FIELD_COUNT; i++) {
        int value = *(const int *)((const char *)schedule + fields[i].offset);
        if (value > 0)
            length += snprintf(text + length, SCHEDULE_TEXT_SIZE - length, "%s%s=%d",
                               length ? " " : "", fields[i].name, MIN(value, MAX_FIELD));
    }
}

bool schedule_parse(const char *text, struct schedule *schedule) {
    *schedule = (struct schedule){0};
    for (size_t i = 0; i < FIELD_COUNT; i++) {
        size_t length = strlen(fields[i].name);
        if (strncmp(text, fields[i].name, length) != 0 || text[length] != '=' ||
            !isdigit((unsigned char)text[length + 1]))
            continue;
        char *end;
        long value = strtol(text + length + 1, &end, 10);
        if (value > MAX_FIELD)
            return false;
        *(int *)((char *)schedule + fields[i].offset) = (int)value;
        text = end + (*end == ' ');
    }
    return *text == '\0';
}
