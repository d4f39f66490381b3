#include "client/ctl/session.h"

#include "client/ctl/spawn.h"
#include "client/ctl/text.h"
#include "client/import/document.h"
#include "proto/error.h"
#include "proto/message.h"

#include <errno.h>
#include <time.h>
#include <unistd.h>

void session_exit(struct session *session, int status) {
    if (fflush(stdout) != 0 || ferror(stdout)) {
        fprintf(stderr, "gpufusectl: cannot write to standard output: %s\n", strerror(errno));
        status = 1;
    }
    /* Disconnecting first spares a request for each handle. */
    gpufuse_disconnect(session->connection);
    msgpack_zone_destroy(&session->zone);
    if (session->private_daemon && !spawn_stop(session->private_daemon))
        status = 1;
    options_free(&session->options);
    exit(status);
}

void session_fail(struct session *session, const char *format, ...) {
    struct gpufuse_error failure;
    va_list arguments;
    va_start(arguments, format);
    error_set_list(&failure, GPUFUSE_ERROR_INVALID, format, arguments);
    va_end(arguments);
    session_end_progress(session);
    fflush(stdout);
    fputs("gpufusectl: ", stderr);
    text_write(stderr, failure.message);
    fputc('\n', stderr);
    session_exit(session, 1);
}

void *session_own(struct session *session, void (*release)(void *), void *object) {
    session_check(session, object != NULL);
    if (msgpack_zone_push_finalizer(&session->zone, release, object))
        return object;
    release(object);
    session_fail(session, "out of memory");
}

static void *own_memory(struct session *session, void (*release)(void *), void *object) {
    if (!object)
        session_fail(session, "out of memory");
    return session_own(session, release, object);
}

static void release_json(void *value) {
    json_decref(value);
}

json_t *session_own_json(struct session *session, json_t *value) {
    return own_memory(session, release_json, value);
}

void *session_allocate(struct session *session, size_t count, size_t size) {
    return own_memory(session, free, calloc(count ? count : 1, size));
}

char *session_format(struct session *session, const char *format, ...) {
    char *text;
    va_list arguments;
    va_start(arguments, format);
    int length = vasprintf(&text, format, arguments);
    va_end(arguments);
    return own_memory(session, free, length < 0 ? NULL : text);
}

struct gpufuse_connection *session_try_connect(struct session *session) {
    struct gpufuse_connect_options options = {.size = sizeof options,
                                              .socket = session_option(session, OPTION_SOCKET),
                                              .instance = session_option(session, OPTION_INSTANCE),
                                              .timeout_ms = session->timeout_ms};
    if (!session->connection)
        session->connection = session_option(session, OPTION_PRIVATE)
                                  ? spawn_private(session)
                                  : gpufuse_connect(&options, &session->error);
    return session->connection;
}

struct gpufuse_connection *session_connect(struct session *session) {
    if (session_try_connect(session))
        return session->connection;
    bool absent = session->error.code == GPUFUSE_ERROR_CONNECTION && !session->private_daemon;
    session_fail(session, "%s%s", session->error.message,
                 absent ? "; start it, or try --private or `gpufusectl doctor`" : "");
}

static bool encode_fields(json_t *fields, msgpack_zone *zone, msgpack_sbuffer *bytes,
                          struct gpufuse_error *error) {
    msgpack_object map;
    msgpack_packer packer;
    msgpack_packer_init(&packer, bytes, msgpack_sbuffer_write);
    return !fields || (document_to_object(zone, fields, &map, error) &&
                       (msgpack_pack_object(&packer, map) == 0 || error_out_of_memory(error)));
}

json_t *session_try_request(struct session *session, const char *type, json_t *fields,
                            const struct gpufuse_request_options *extras) {
    struct gpufuse_error *error = &session->error;
    struct gpufuse_request_options options = extras ? *extras : (struct gpufuse_request_options){0};
    msgpack_sbuffer request = {0};
    msgpack_zone *zone = msgpack_zone_new(MSGPACK_ZONE_CHUNK_SIZE);
    bool encoded = zone ? encode_fields(fields, zone, &request, error) : error_out_of_memory(error);
    json_decref(fields);
    options.size = sizeof options;
    options.timeout_ms = session->timeout_ms;
    options.fields = request.data;
    options.fields_size = request.size;

    size_t size;
    void *bytes =
        encoded ? gpufuse_request(session_connect(session), type, &options, &size, error) : NULL;
    msgpack_object map;
    json_t *reply = NULL;
    if (bytes && message_parse(bytes, size, zone, &map, error) &&
        !(reply = document_from_object(&map))) {
        tree_mask_bad_text(&map);
        if (!(reply = document_from_object(&map)))
            error_set(error, GPUFUSE_ERROR_INVALID, "the daemon's reply has no form in JSON");
    }
    json_object_del(reply, "id");
    free(bytes);
    msgpack_sbuffer_destroy(&request);
    msgpack_zone_free(zone);
    return reply;
}

json_t *session_request(struct session *session, const char *type, json_t *fields,
                        const struct gpufuse_request_options *extras) {
    return session_own(session, release_json, session_try_request(session, type, fields, extras));
}

bool session_print_json(struct session *session, const json_t *report) {
    if (!session_option(session, OPTION_JSON))
        return false;
    json_dumpf(report, stdout, JSON_INDENT(2));
    putchar('\n');
    return true;
}

void session_progress(struct session *session, const char *label, double done, double total) {
    static const char bar[] = "##############################";
    enum { WIDTH = sizeof bar - 1 };
    if (done >= total || !isatty(STDERR_FILENO)) {
        session_end_progress(session);
        return;
    }
    session->showing_progress = true;
    fprintf(stderr, "\r%s [%-*.*s] %2d%%\033[K", label, WIDTH, (int)(WIDTH * done / total), bar,
            (int)(100 * done / total));
}

void session_end_progress(struct session *session) {
    if (session->showing_progress)
        fputs("\r\033[K", stderr);
    session->showing_progress = false;
}

double clock_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}
