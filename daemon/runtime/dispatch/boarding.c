#include "daemon/runtime/dispatch/boarding.h"

#include "daemon/runtime/dispatch/account.h"

/* Copying a parcel of more through the likeness takes longer than a call of the driver. */
#define LARGE_BYTES (32 * KIB)
#define BRIEF_BYTES (128 * KIB) /* of a brief job's parcels */
#define MOST_HOLD_BYTES (512 * MIB)
#define BRIEF_BATCH_TIME (1 * MILLISECOND)    /* for which the device thread may wait */
#define NEXT_REGULAR_TIME (200 * MICROSECOND) /* while those with states keep coming */
#define TRAILER_TIME (100 * MICROSECOND)
#define STACKED_GAIN 32 /* a row that is stacked on another's takes so many times less */

/* A batch takes no more jobs once it would last so long, and twice as long as its first. */
static int64_t batch_time(const struct device *device) {
    return device_uses_host_cores(device) ? 400 * MILLISECOND : 2 * MILLISECOND;
}

bool routine_is_worth_batching(const struct routine *routine, const int64_t *figures,
                               const struct device *device) {
    double work = 0,
           most_each = device_uses_host_cores(device) ? 5 * MILLISECOND : 25 * MICROSECOND;
    for (size_t i = 0; i < routine->launch_count; i++)
        work += (launch_guess(routine->launches[i], device, figures) - COMMAND_OVERHEAD) /
                (routine->launches[i]->unit->can_stack ? STACKED_GAIN : 1);
    return work < most_each * (double)routine->launch_count && work < (double)batch_time(device);
}

/* Who may board */

static bool job_is_fresh(const struct job *job) {
    const struct stream *stream = job->stream;
    return stream->kind == STREAM_CLIENT && stream->weight == 0 && job->state == JOB_WAITING &&
           !job->timed && job->routine && job->routine->launch_count > 0 &&
           job->error.code == GPUFUSE_OK && stream->packet_count == 0 &&
           !(stream->abandoned && *stream->abandoned);
}

static bool jobs_can_share_launches(const struct job *first, const struct job *second) {
    const struct batch_form *a = &first->batched, *b = &second->batched;
    if (!a->routine || a->routine != b->routine || first->stream->share != second->stream->share ||
        first->stream->priority != second->stream->priority)
        return false;
    for (size_t i = 0; i < form_operand_count(a); i++) {
        const struct parcel *one = &a->operands[i], *other = &b->operands[i];
        if ((one->stays || other->stays) &&
            (one->memory != other->memory || one->stays != other->stays))
            return false;
    }
    return true;
}

static bool job_is_proven(const struct job *job) {
    for (size_t i = 0; i < job->routine->launch_count; i++)
        if (command_is_unproven(
                &(struct command){.launch = job->routine->launches[i], .figures = job->figures}))
            return false;
    return true;
}

static int64_t job_own_estimate(struct job *job, const struct device *device) {
    if (job->estimate == 0)
        job->estimate = 1 + (int64_t)job_estimate(job, device);
    return job->estimate;
}

/* A small map's counts are trusted over its timings, which a busy host can stretch. */
static bool job_is_brief(struct job *job, const struct dispatch_context *context) {
    if (!job_is_fresh(job) || !job_suits_holds(job) || context->trace->active ||
        !job_is_proven(job))
        return false;
    struct room room = {0};
    room_add_job(&room, &(struct hold){0}, job);
    return room_in_all(&room) <= BRIEF_BYTES &&
           (job_own_estimate(job, context->device) < BRIEF_TIME ||
            (job_suits_hatch(job) && job_guess(job, context->device) < BRIEF_TIME));
}

static bool job_may_trail(struct job *job, const struct dispatch_context *context) {
    return !job->is_independent && !job->batched.routine && job_is_fresh(job) &&
           job_command_count(job) <= TRAILER_TIME / COMMAND_OVERHEAD && job_is_proven(job) &&
           job_guess(job, context->device) < TRAILER_TIME;
}

/* What the batch has yet to deliver, a trailer might read or overwrite. */
struct stream *boarding_find_trailer(struct batches *batches, struct device_queue **queue) {
    for (struct batch *batch = batches->all; batch < batches->all + MAX_BATCHES; batch++) {
        if (batch->state != BATCH_SENT || !batch->carrier.enqueued ||
            batch->hold.delivery_count > 0 || batch->carrier.error.code != GPUFUSE_OK)
            continue;
        *queue = batch->stream.queue;
        for (size_t i = 0; i < batch->count; i++) {
            struct job *next = batch->jobs[i]->stream->next;
            if (next && next->link.previous == &batch->jobs[i]->link &&
                next->routine != batch->jobs[i]->routine && job_may_trail(next, batches->context))
                return next->stream;
        }
    }
    return NULL;
}

/* Followers */

static bool stream_can_join(const struct stream *stream, void *first) {
    return jobs_can_share_launches(first, stream->next) && job_is_fresh(stream->next);
}

static size_t batches_count_followers(struct batches *batches) {
    size_t under_way = 0;
    for (struct batch *batch = batches->all; batch < batches->all + MAX_BATCHES; batch++) {
        batch->followers = 0;
        under_way += batch->state == BATCH_SENT;
        if (batch->state != BATCH_SENT || !batch->jobs[0]->batched.routine)
            continue;
        LIST_EACH(link, &batches->shares->streams) {
            const struct stream *stream = CONTAINER_OF(link, struct stream, link);
            batch->followers += stream_is_ready(stream) && stream_can_join(stream, batch->jobs[0]);
        }
    }
    return under_way;
}

struct held_back {
    const struct job *leaders[MAX_BATCHES]; /* of the batches whose followers should wait */
    size_t count;
    const struct routine *awaited[MAX_BATCHES]; /* whose regulars are not all back; may be NULL */
};

static bool stream_may_go(const struct stream *stream, void *context) {
    const struct held_back *held = context;
    for (size_t i = 0; i < MAX_BATCHES; i++)
        if (held->awaited[i] && held->awaited[i] == stream->next->batched.routine &&
            job_is_fresh(stream->next))
            return false;
    for (size_t i = 0; i < held->count; i++)
        if (stream_can_join(stream, (void *)held->leaders[i]))
            return false;
    return true;
}

/* The first to come back would otherwise go alone, and the rest wait for all of its launches. */
static bool regulars_are_awaited(struct regulars *regulars, const struct fair_shares *shares,
                                 int64_t now) {
    if (now >= regulars->awaited_until)
        return false;
    size_t back = 0;
    LIST_EACH(link, &shares->streams) {
        const struct stream *stream = CONTAINER_OF(link, struct stream, link);
        back += stream_is_ready(stream) && stream->next->batched.routine == regulars->routine;
    }
    if (back > regulars->back && regulars->have_states)
        regulars->awaited_until = later(regulars->awaited_until, now + NEXT_REGULAR_TIME);
    if (back >= regulars->count)
        regulars->awaited_until = 0;
    regulars->back = back;
    return back < regulars->count;
}

bool boarding_awaits_regulars(const struct batches *batches, int64_t now) {
    for (size_t i = 0; i < MAX_BATCHES; i++)
        if (now < batches->regulars[i].awaited_until)
            return true;
    return false;
}

/* On a GPU a second batch hides the first one's copies and gaps, if it is not much the smaller. But
 * jobs with states would stay in two halves, which read the weights twice unless they fill a stack.
 */
static size_t followers_for_second(const struct batch *batch) {
    const struct batch_form *form = &batch->jobs[0]->batched;
    return MAX((batch->count + 1) / 2, form->home ? (size_t)form->routine->stacked_jobs : 0);
}

struct stream *boarding_choose(struct batches *batches, int64_t now) {
    struct held_back held = {.count = 0};
    for (size_t i = 0; i < MAX_BATCHES; i++)
        if (regulars_are_awaited(&batches->regulars[i], batches->shares, now))
            held.awaited[i] = batches->regulars[i].routine;
    bool overlaps =
        batches_count_followers(batches) == 1 && !device_uses_host_cores(batches->context->device);
    for (struct batch *batch = batches->all; batch < batches->all + MAX_BATCHES; batch++)
        if (batch->followers > 0 && !(overlaps && batch->followers >= followers_for_second(batch)))
            held.leaders[held.count++] = batch->jobs[0];
    struct stream *best;
    return fair_shares_shortlist(batches->shares, stream_may_go, &held, &best, 1) ? best : NULL;
}

/* Filling a batch */

static void batch_clear(struct batch *batch, uint64_t large_bytes) {
    batch->count = 0;
    batch->estimate = 0;
    batch->shares_launches = false;
    batch->room = (struct room){0};
    batch->hold.large_bytes = large_bytes;
}

static void batch_add(struct batch *batch, struct job *job, const struct room *room,
                      int64_t estimate) {
    batch->room = *room;
    batch->jobs[batch->count] = job;
    batch->estimates[batch->count++] = estimate;
    batch->estimate += estimate;
}

static bool batch_has_room(struct batch *batch, const struct room *room) {
    return room_in_likeness(room) <= LIKENESS_BYTES && hold_reserve(&batch->hold, room);
}

/* Holds come in few sizes, so that the pool has them. */
static bool batch_find_memory(struct batch *batch, const struct room *room, const struct job *job) {
    uint64_t bytes = room_in_all(room);
    if (bytes <= (batch->memory ? batch->memory->bytes : 0))
        return true;
    struct quota *quota = CONTAINER_OF(job->stream->share, struct account, share)->quota;
    struct memory *memory =
        bytes <= MOST_HOLD_BYTES
            ? memory_if_spare(batch->batches->context->allocator, quota,
                              power_of_two_from((int64_t)MAX(bytes, LARGE_BYTES)))
            : NULL;
    if (!memory)
        return false;
    memory_release(batch->memory);
    batch->memory = memory;
    return true;
}

/* A batch of few jobs leaves up to half of the device to the next. */
static uint64_t mean_crew(uint64_t work_groups, size_t jobs) {
    return MAX(work_groups / MAX(jobs, MIN(2 * jobs, (size_t)USUAL_BATCH)), 1);
}

/* Adds its launches to those that are shared, and returns what that adds to the batch's time. */
static int64_t batch_share_launches(struct batch *batch, const struct batch_form *form) {
    const struct device *device = batch->batches->context->device;
    struct shared_launch *shared = (struct shared_launch *)batch->shared_launches.data;
    double estimate = 1;
    for (size_t i = 0; i < form->routine->launch_count; i++, shared++) {
        const struct launch *launch = form->routine->launches[i];
        double work = launch_guess(launch, device, form->figures) - COMMAND_OVERHEAD;
        uint64_t work_groups = (uint64_t)size_in(launch->work_groups, form->figures);
        if (batch->count % launch->stacked_jobs != 0)
            work /= STACKED_GAIN;
        if (batch->count == 0)
            *shared = (struct shared_launch){.guess = COMMAND_OVERHEAD};
        shared->work_groups = launch->has_crews ? mean_crew(work_groups, batch->count + 1)
                                                : MAX(shared->work_groups, work_groups);
        shared->bytes_moved += size_in(launch->unit->bytes_moved, form->figures);
        shared->guess += work;
        estimate += work * launch->pace;
    }
    for (size_t i = 0; i < form_operand_count(form); i++)
        estimate += form->operands[i].stays ? 0 : (double)form->operands[i].bytes / 50;
    return (int64_t)estimate;
}

/* `is_first` of its stream in this batch. */
typedef bool batch_taker(struct batch *batch, struct job *job, bool is_first);

static bool batch_take_sharer(struct batch *batch, struct job *job, bool is_first) {
    size_t homes = batch->count > 0 ? batch->jobs[0]->batched.plan->home_count : 0;
    int64_t first = batch->count > 0 ? batch->estimates[0] : 0;
    if (batch->estimate >= MAX(batch_time(batch->batches->context->device), 2 * first) ||
        (homes > 0 && batch->count == homes) ||
        (!is_first && !(job->is_independent && job_is_fresh(job) &&
                        jobs_can_share_launches(batch->jobs[0], job))))
        return false;
    struct room room = batch->room;
    room_add_form(&room, &batch->hold, &job->batched);
    if (!batch_has_room(batch, &room) || !batch_find_memory(batch, &room, job))
        return false;
    batch_add(batch, job, &room, batch_share_launches(batch, &job->batched));
    return true;
}

/* What a stream's later job uploads must not be what an earlier one has yet to download. */
static bool batch_take_brief(struct batch *batch, struct job *job, bool is_first) {
    const struct dispatch_context *context = batch->batches->context;
    if (batch->estimate >= BRIEF_BATCH_TIME || !job_is_brief(job, context) ||
        (!is_first && job->upload_count > 0 && !job->is_independent))
        return false;
    struct room room = batch->room;
    room_add_job(&room, &batch->hold, job);
    if (!batch_has_room(batch, &room))
        return false;
    batch_add(batch, job, &room, job_own_estimate(job, context->device));
    return true;
}

static struct job *job_successor(const struct job *job) {
    struct list *next = job->link.next;
    return next == &job->stream->jobs ? NULL : CONTAINER_OF(next, struct job, link);
}

static size_t batches_job_limit(const struct batches *batches) {
    uint64_t set = batches->context->settings->batch_jobs;
    return CLAMP(set, 1, MAX_BATCH_JOBS);
}

/* Takes a job from each of the streams in turn, and then another. */
static void batch_fill(struct batch *batch, struct stream **streams, size_t count,
                       batch_taker *take) {
    size_t limit = batches_job_limit(batch->batches);
    for (size_t i = 0; i < count && batch->count < limit; i++)
        if (!take(batch, streams[i]->next, true))
            break;
    for (size_t i = 0; i < batch->count && batch->count < limit; i++) {
        struct job *successor = job_successor(batch->jobs[i]);
        if (successor)
            take(batch, successor, false);
    }
}

/* Jobs that were withdrawn meanwhile stay behind. False if all were. */
static bool batch_commit(struct batch *batch) {
    size_t count = 0;
    for (size_t i = 0; i < batch->count; i++) {
        struct job *job = batch->jobs[i];
        if (!job_begin(job))
            continue;
        job->enqueued = true;
        job->packet_count++;
        job->stream->boarded_count++;
        batch->estimates[count] = batch->estimates[i];
        batch->jobs[count++] = job;
    }
    batch->count = count;
    for (size_t i = 0; i < count; i++) {
        fair_shares_serve(batch->batches->shares, batch->jobs[i]->stream, 0);
        stream_settle(batch->jobs[i]->stream);
    }
    return count > 0;
}

/* The three ways to go in a batch */

/* Until its own class has convoys, even a job that is alone is faster in those for batches. */
static bool job_gains_convoys(const struct job *job) {
    return job->batched.routine->has_convoys && !job->routine->has_convoys && !job->batched.home;
}

static bool batch_board_sharers(struct batch *batch, struct job *job) {
    const struct batch_form *form = &job->batched;
    struct batches *batches = batch->batches;
    struct stream *streams[MAX_BATCH_JOBS];
    size_t count = fair_shares_shortlist(batches->shares, stream_can_join, job, streams,
                                         batches_job_limit(batches));
    size_t place_bytes =
        (form_place_count(form) + 2 * form_operand_count(form)) * sizeof(struct place);
    size_t least = job_gains_convoys(job) ? 1 : 2;
    if ((count < least && !job_successor(job)) || !buffer_reserve(&batch->places, place_bytes) ||
        !buffer_reserve(&batch->shared_launches,
                        form->routine->launch_count * sizeof(struct shared_launch)))
        return false;
    batch_clear(batch, LARGE_BYTES);
    batch->shares_launches = true;
    batch_fill(batch, streams, count, batch_take_sharer);
    return batch->count >= least && batch_commit(batch);
}

static bool stream_is_any(const struct stream *stream, void *context) {
    (void)stream, (void)context;
    return true;
}

/* It ends before the first stream in turn whose job is not brief. */
static bool batch_board_brief(struct batch *batch) {
    struct batches *batches = batch->batches;
    struct stream *streams[MAX_BATCH_JOBS];
    size_t count = fair_shares_shortlist(batches->shares, stream_is_any, NULL, streams,
                                         batches_job_limit(batches));
    batch_clear(batch, UINT64_MAX);
    batch_fill(batch, streams, count, batch_take_brief);
    return batch_commit(batch);
}

/* A hold may save a lone job some calls, and one that could have had company gathers followers. But
 * the stream's next job would then have to wait for its end, unless it may trail. */
static bool batch_board_alone(struct batch *batch, struct job *job) {
    const struct dispatch_context *context = batch->batches->context;
    struct job *successor = job_successor(job);
    if (!job_suits_holds(job) || context->trace->active ||
        (successor && (job->download_count > 0 || !job_may_trail(successor, context))))
        return false;
    batch_clear(batch, LARGE_BYTES);
    struct room room = {0};
    room_add_job(&room, &batch->hold, job);
    size_t small = 0;
    for (size_t i = 0; i < job->parcel_count; i++)
        small += job->parcels[i].bytes < LARGE_BYTES;
    bool saves_calls = small > 0 && small + 2 * (size_t)job->may_fault > 2 &&
                       room.bytes[HOLD_REST] <= MIB && job_is_proven(job);
    if (!(saves_calls || job->batched.routine) || !batch_has_room(batch, &room) ||
        !batch_find_memory(batch, &room, job))
        return false;
    batch_add(batch, job, &room, 1);
    return batch_commit(batch);
}

static struct batch *batches_find_free(struct batches *batches) {
    for (struct batch *batch = batches->all; batch < batches->all + MAX_BATCHES; batch++)
        if (batch->state == BATCH_FREE)
            return batch;
    return NULL;
}

static void batch_drop_memory(struct batch *batch) {
    memory_release(batch->memory);
    batch->memory = NULL;
}

enum boarding boarding_try(struct batches *batches, struct job *job, enum device_load load,
                           struct batch **batch) {
    if (!job_is_fresh(job))
        return BOARDING_NONE;
    struct batch *vacant = *batch = batches_find_free(batches);
    if (vacant && job->batched.routine) {
        if (batch_board_sharers(vacant, job))
            return BOARDING_CARRIED;
        batch_drop_memory(vacant);
    }
    if (load != DEVICE_BUSY && job_is_brief(job, batches->context)) {
        if (load == DEVICE_NEARLY_IDLE)
            return BOARDING_LATER;
        *batch = &batches->all[MAX_BATCHES];
        return batch_board_brief(*batch) ? BOARDING_BRIEF : BOARDING_NONE;
    }
    if (!vacant)
        return BOARDING_NONE;
    if (batch_board_alone(vacant, job))
        return BOARDING_CARRIED;
    batch_drop_memory(vacant);
    return BOARDING_NONE;
}
