/* The sending half of a connection. A request is written straight into the connection's one writer
 * and sent at once; the job that stands for it is ended by receive.c.
 *
 * After request_begin succeeds, write the fields, and then call exactly one of request_drop,
 * request_send, request_post and request_call. */
#pragma once

#include "client/lib/connection.h"

struct writer *request_begin(struct gpufuse_connection *connection, const char *type,
                             struct gpufuse_error *error);
void request_drop(struct gpufuse_connection *connection);
struct gpufuse_job *request_send(struct gpufuse_connection *connection, int descriptor,
                                 struct buffer *reply_bytes, struct gpufuse_error *error);
/* Sends a request whose outcome does not matter. */
void request_post(struct gpufuse_connection *connection);
/* Sends and waits. `reply` may be NULL; after a success, it is the caller's to free. */
bool request_call(struct gpufuse_connection *connection, int descriptor, struct reply *reply,
                  struct gpufuse_error *error);
bool request_call_until(struct gpufuse_connection *connection, int descriptor, struct reply *reply,
                        int64_t deadline, struct gpufuse_error *error);
/* Whether `handle` may go into the request that is being written. */
bool remote_check(const struct gpufuse_connection *connection, struct remote handle,
                  const char *noun, struct gpufuse_error *error);
/* Sends the request `type`, with the handle as its one field, unless the handle is stale. */
void remote_release(struct gpufuse_connection *connection, const char *type, const char *key,
                    const struct remote *handle);
