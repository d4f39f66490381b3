/* The requests about states. Those that touch a state's contents join the connection's queue. */
#pragma once

#include "daemon/server/objects/state.h"
#include "daemon/server/requests/call.h"

handler handle_state_create, handle_state_copy, handle_state_read, handle_state_set,
    handle_state_cut, handle_state_release;

/* A new state, of a request's "pairs" and "capacity". */
struct client_state *state_read_fields(struct workload *workload, const msgpack_object *fields,
                                       struct gpufuse_error *error);
