/* A user, as the runtime sees one. Accounts last as long as the daemon. */
#pragma once

#include "daemon/runtime/dispatch/job.h"

struct account {
    struct list link;
    uid_t user;
    struct quota *quota;
    struct share share;
    struct stream chores;
};
