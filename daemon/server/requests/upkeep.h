/* The requests behind `gpufusectl cache`. Bundles travel in memfds: the daemon opens no file that a
 * client names. */
#pragma once

#include "daemon/server/requests/call.h"

handler handle_cache_list, handle_cache_show, handle_cache_verify, handle_cache_prune,
    handle_cache_export, handle_cache_import;
