#include "daemon/server/objects/user.h"

#include "daemon/base/allocate.h"

#include <unistd.h>

/* How many of a pool's threads one user can have. */
#define USER_ERRANDS 4
#define USER_PLANNERS 16

struct user *users_find(struct users *users, uid_t uid, struct gpufuse_error *error) {
    LIST_EACH(link, &users->all)
    if (CONTAINER_OF(link, struct account, link)->user == uid)
        return CONTAINER_OF(link, struct user, account.link);
    struct user *user = allocate(1, sizeof *user, error);
    struct quota *quota =
        user ? quota_create(users->quota, "user", users->settings->user, error) : NULL;
    if (!quota) {
        free(user);
        return NULL;
    }
    user->account = (struct account){.user = uid, .quota = quota};
    user->is_operator = uid == geteuid() || uid == 0;
    user->account.chores = (struct stream){.kind = STREAM_CHORES,
                                           .priority = PRIORITY_HIGH,
                                           .share = &user->account.share,
                                           .origin.user = uid};
    gate_init(&user->errands, users->errands, users->mailbox, USER_ERRANDS);
    gate_init(&user->planning, users->planners, users->mailbox, USER_PLANNERS);
    gate_init(&user->tuning, users->tuner, users->mailbox, 1);
    gate_init(&user->upkeep, users->planners, users->mailbox, 1);
    list_init(&user->publications);
    list_append(&users->all, &user->account.link);
    return user;
}

bool users_open(struct users *users, struct gpufuse_error *error) {
    return (users->quota = quota_create(NULL, "daemon", NULL, error)) &&
           (users->own = users_find(users, geteuid(), error));
}

void users_close(struct users *users) {
    for (struct list *link; (link = list_take(&users->all));) {
        struct user *user = CONTAINER_OF(link, struct user, account.link);
        quota_release(user->account.quota);
        table_free(&user->storages.memfds);
        free(user);
    }
    quota_release(users->quota);
}
