#include "daemon/server/connections/notices.h"

#include <string.h>

struct read_mark {
    uint64_t position, moment;
};

void notices_free(struct notices *notices) {
    buffer_free(&notices->marks);
}

void notices_add(struct notices *notices, const struct channel *channel, struct failure *failure) {
    failure->reply_end = notices->sent_bytes + channel_unsent_bytes(channel);
    list_append(&notices->untold, &failure_retain(failure)->link);
}

bool notices_mark(struct notices *notices, const struct channel *channel, uint64_t now) {
    struct read_mark mark = {.position = notices->read_bytes + channel_unread_bytes(channel),
                             .moment = now};
    const struct read_mark *marks = (const struct read_mark *)notices->marks.data;
    size_t count = notices->marks.size / sizeof mark;
    if (mark.position == notices->read_bytes ||
        (count > 0 && marks[count - 1].position == mark.position))
        return true;
    return buffer_append(&notices->marks, &mark, sizeof mark);
}

static void notices_tell(struct notices *notices, uint64_t position, uint64_t *now) {
    LIST_EACH(link, &notices->untold) {
        struct failure *failure = CONTAINER_OF(link, struct failure, link);
        if (failure->reply_end > position)
            return;
        failure->known_at = ++*now;
        list_remove(link);
        failure_release(failure);
    }
}

void notices_count_sent(struct notices *notices, uint64_t bytes, uint64_t *now) {
    notices->sent_bytes += bytes;
    notices_tell(notices, notices->sent_bytes, now);
}

void notices_drop(struct notices *notices, uint64_t *now) {
    notices_tell(notices, UINT64_MAX, now);
}

/* A request that was begun before a mark is before it. */
void notices_count_frame(struct notices *notices, const struct frame *frame, uint64_t now) {
    struct read_mark *marks = (struct read_mark *)notices->marks.data;
    size_t count = notices->marks.size / sizeof *marks, next = notices->passed_marks;
    while (next < count && marks[next].position <= notices->read_bytes)
        next++;
    notices->request_moment = next < count ? marks[next].moment : now;
    notices->read_bytes += CHANNEL_HEADER_BYTES + frame->size;
    if (next > count / 2) {
        notices->marks.size -= next * sizeof *marks;
        memmove(marks, marks + next, notices->marks.size);
        next = 0;
    }
    notices->passed_marks = next;
}
