/* The requests about states. Those that touch a state's contents join the connection's queue. */
#pragma once

#include "daemon/server/requests/call.h"

handler handle_state_create, handle_state_copy, handle_state_read, handle_state_set,
    handle_state_cut, handle_state_release;
