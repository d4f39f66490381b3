/* Users are told apart by SO_PEERCRED, and are remembered until the daemon stops. Each has its own
 * gates to the pools, so that one user's requests cannot take every thread. */
#pragma once

#include "daemon/runtime/dispatch/account.h"
#include "daemon/server/loop/mailbox.h"
#include "daemon/server/objects/storage.h"

struct user {
    struct account account;
    bool is_operator; /* the daemon's own user, or root */
    struct gate errands, planning, tuning, upkeep;
    struct list publications;
    struct storages storages;
};

struct users {
    const struct settings *settings;
    struct mailbox *mailbox;
    struct workers *errands, *planners, *tuner;

    struct list all;
    struct quota *quota; /* above every user's */
    struct user *own;
};

/* The fields up to `all` must be set. Close them even if opening fails. */
bool users_open(struct users *users, struct gpufuse_error *error);
void users_close(struct users *users);

/* Makes the user if it is new. */
struct user *users_find(struct users *users, uid_t uid, struct gpufuse_error *error);
