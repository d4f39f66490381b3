/* The requests that make and end tensors. */
#pragma once

#include "daemon/server/requests/call.h"

handler handle_tensor_share, handle_tensor_create, handle_tensor_release, handle_tensor_accept;
