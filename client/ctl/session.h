/* One run of gpufusectl: its options, its connection, and everything that it has acquired.
 *
 * A command has nothing to do after a failure but report it. So the session owns each object from
 * the moment it is made, and a failure prints its sentence, releases them all and exits with
 * status 1. Commands therefore read as straight lines. */
#pragma once

#include "client/ctl/options.h"

#include <gpufuse/gpufuse.h>
#include <jansson.h>
#include <msgpack.h>
#include <sys/types.h>

struct session {
    struct options options;
    struct gpufuse_error error;
    msgpack_zone zone;                     /* memory, and a finalizer for each owned object */
    struct gpufuse_connection *connection; /* NULL until it is first needed */
    pid_t private_daemon;                  /* 0 if there is none */
    uint64_t timeout_ms; /* for the greeting and each reply; 0 leaves it to the library */
    bool showing_progress;
};

/* Releases everything and exits; with 1 if standard output or the private daemon has failed. */
noreturn void session_exit(struct session *session, int status);
noreturn void session_fail(struct session *session, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* Fails with the session's error unless `done`. */
static inline void session_check(struct session *session, bool done) {
    if (!done)
        session_fail(session, "%s", session->error.message);
}

/* Takes the result of a call that was given the session's error, and fails if it is NULL. */
#define OWN(session, release, object) session_own(session, (void (*)(void *))(release), object)
void *session_own(struct session *session, void (*release)(void *), void *object);
json_t *session_own_json(struct session *session, json_t *value);
/* Zeroed. */
void *session_allocate(struct session *session, size_t count, size_t size);
char *session_format(struct session *session, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

static inline const char *session_option(const struct session *session, enum option_id option) {
    return session->options.values[option];
}

/* NULL, with the session's error, if no daemon answers. */
struct gpufuse_connection *session_try_connect(struct session *session);
struct gpufuse_connection *session_connect(struct session *session);

/* A new reference to the reply, or NULL with the session's error. Takes `fields`; that and `extras`
 * may be NULL. */
json_t *session_try_request(struct session *session, const char *type, json_t *fields,
                            const struct gpufuse_request_options *extras);
/* The same, but the session owns the reply, and fails if there is none. */
json_t *session_request(struct session *session, const char *type, json_t *fields,
                        const struct gpufuse_request_options *extras);

/* With --json, prints `report` and returns true. */
bool session_print_json(struct session *session, const json_t *report);

/* Draws a bar if standard error is a terminal. It is erased once `done` reaches `total`. */
void session_progress(struct session *session, const char *label, double done, double total);
void session_end_progress(struct session *session);

/* Monotonic. */
double clock_seconds(void);
