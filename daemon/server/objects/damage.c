#include "daemon/server/objects/damage.h"

#include "daemon/server/objects/geometry.h"

#include <sys/param.h>

struct damaged_run {
    uint64_t begin, end;
    struct failure *failure;
};

static struct view extent_view(uint64_t begin, uint64_t end) {
    return (struct view){.dtype = GPUFUSE_U8,
                         .shape = {.rank = 1, .dims = {(int64_t)(end - begin)}},
                         .offset = begin};
}

static struct failure *failure_later(struct failure *old, struct failure *new) {
    return old && old->serial > new->serial ? old : new;
}

/* The first run that ends after `offset`, or `count`. */
static size_t damage_seek(const struct damage *damage, uint64_t offset) {
    size_t low = 0, high = damage->count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (damage->runs[middle].end > offset)
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

static void damage_set_runs(struct damage *damage, struct damaged_run *runs, size_t count) {
    for (size_t i = 0; i < count; i++)
        failure_retain(runs[i].failure);
    for (size_t i = 0; i < damage->count; i++)
        failure_release(damage->runs[i].failure);
    free(damage->runs);
    *damage->total += count - damage->count;
    damage->runs = runs;
    damage->count = count;
}

/* Lays `pieces` over the runs, with `failure` or as mended. `into` has room for twice them all. */
static size_t runs_overlay(const struct damage *damage, const struct extent *pieces,
                           size_t piece_count, struct failure *failure, struct damaged_run *into) {
    static const struct damaged_run no_run = {.begin = UINT64_MAX, .end = UINT64_MAX};
    static const struct extent no_piece = {.begin = UINT64_MAX, .end = UINT64_MAX};
    size_t count = 0;
    for (uint64_t i = 0, j = 0, end = 0; i < damage->count || j < piece_count;) {
        struct damaged_run run = i < damage->count ? damage->runs[i] : no_run;
        struct extent piece = j < piece_count ? pieces[j] : no_piece;
        uint64_t first = MIN(run.begin, piece.begin), begin = MAX(end, first);
        bool in_run = run.begin <= begin, in_piece = piece.begin <= begin;
        uint64_t run_edge = in_run ? run.end : run.begin,
                 piece_edge = in_piece ? piece.end : piece.begin;
        end = MIN(run_edge, piece_edge);
        i += run.end == end;
        j += piece.end == end;
        struct failure *here = in_run ? run.failure : NULL;
        if (in_piece)
            here = failure ? failure_later(here, failure) : NULL;
        if (count > 0 && into[count - 1].end == begin && into[count - 1].failure == here)
            into[count - 1].end = end;
        else if (here)
            into[count++] = (struct damaged_run){.begin = begin, .end = end, .failure = here};
    }
    return count;
}

/* False, with nothing changed, if there is no room. */
static bool damage_overlay(struct damage *damage, const struct view *view,
                           struct failure *failure) {
    size_t piece_count;
    struct extent *pieces = view_pieces(view, MAX_DAMAGED_RUNS, &piece_count);
    struct damaged_run *runs =
        pieces ? malloc(2 * (damage->count + piece_count) * sizeof *runs) : NULL;
    size_t count = runs ? runs_overlay(damage, pieces, piece_count, failure, runs) : 0;
    free(pieces);
    if (!runs || *damage->total - damage->count + count > MAX_DAMAGED_RUNS) {
        free(runs);
        return false;
    }
    struct damaged_run *fitted = realloc(runs, (count + 1) * sizeof *runs);
    damage_set_runs(damage, fitted ? fitted : runs, count);
    return true;
}

void damage_add(struct damage *damage, const struct view *view, struct extent extent,
                struct failure *failure) {
    if (extent.begin == extent.end || damage_overlay(damage, view, failure))
        return;
    struct failure *old = damage->rest.failure;
    if (old && !views_equal(view, &damage->rest.view)) {
        extent.begin = MIN(extent.begin, damage->rest.extent.begin);
        extent.end = MAX(extent.end, damage->rest.extent.end);
        damage->rest.view = extent_view(extent.begin, extent.end);
    } else {
        damage->rest.view = *view;
    }
    damage->rest.extent = extent;
    damage->rest.failure = failure_retain(failure_later(old, failure));
    failure_release(old);
}

static void damage_clear_rest(struct damage *damage) {
    failure_release(damage->rest.failure);
    damage->rest.failure = NULL;
}

static bool view_covers(const struct view *view, struct extent extent, uint64_t begin,
                        uint64_t end) {
    return view_fills(view, extent) && extent.begin <= begin && extent.end >= end;
}

void damage_mend(struct damage *damage, const struct view *view, struct extent extent) {
    if (views_equal(view, &damage->rest.view) ||
        view_covers(view, extent, damage->rest.extent.begin, damage->rest.extent.end))
        damage_clear_rest(damage);
    size_t first = damage_seek(damage, extent.begin);
    if (extent.begin == extent.end || first == damage->count ||
        damage->runs[first].begin >= extent.end)
        return;
    if (view_covers(view, extent, damage->runs[0].begin, damage->runs[damage->count - 1].end))
        damage_set_runs(damage, NULL, 0);
    else
        damage_overlay(damage, view, NULL);
}

void damage_clear(struct damage *damage) {
    damage_clear_rest(damage);
    damage_set_runs(damage, NULL, 0);
}

const struct failure *damage_find(const struct damage *damage, const struct view *view,
                                  struct extent extent, uint64_t moment) {
    for (size_t i = damage_seek(damage, extent.begin);
         i < damage->count && damage->runs[i].begin < extent.end; i++) {
        const struct damaged_run *run = &damage->runs[i];
        struct view bytes = extent_view(run->begin, run->end);
        if (moment < run->failure->known_at && views_overlap(&bytes, view))
            return run->failure;
    }
    const struct failure *rest = damage->rest.failure;
    return rest && moment < rest->known_at && views_overlap(&damage->rest.view, view) ? rest : NULL;
}
