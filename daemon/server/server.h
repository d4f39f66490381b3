/* The server is the event loop, and what its clients have in common. The loop never waits for the
 * device, the compiler or the disk: whatever might takes a detour through a pool.
 *
 * Events only mark a client as stirred. At the end of each turn of the loop, the stirred clients
 * start the jobs that can start and send their replies, several at a time. */
#pragma once

#include "daemon/base/table.h"
#include "daemon/runtime/runtime.h"
#include "daemon/server/loop/mailbox.h"
#include "daemon/server/objects/plans.h"
#include "daemon/server/setup/configuration.h"
#include "daemon/server/setup/listener.h"
#include "proto/writer.h"

struct server_options {
    struct sockaddr_un address;
    const char *configuration_path; /* may be NULL */
    const char *tune;               /* if not NULL, it overrides the file */
    struct runtime_options runtime;
};

/* Users are told apart by SO_PEERCRED, and are remembered until the daemon stops. */
struct user {
    struct account account;
    struct gate errands, planning, tuning, upkeep;
    struct list publications;
};

enum { ELEMENT_SIZE_COUNT = 4 };

struct server {
    const struct server_options *options;
    struct settings settings;
    struct runtime runtime;
    struct listener listener;
    int signals; /* a signalfd */
    int64_t started_at;
    bool stopping;

    uv_loop_t loop;
    uv_poll_t listener_poll, signal_poll;
    uv_timer_t housekeeping, deadlines, heartbeat;
    struct mailbox mailbox;
    int64_t last_activity, next_deadline, next_expiry;
    bool is_busy; /* housekeeping comes each second */
    struct detour expiry;

    struct quota *quota;
    struct list users, clients, stirred;
    struct user *own_user;
    uint64_t last_handle, last_client, jobs, failed_jobs;

    struct table workloads, tickets;
    struct plans plans;
    struct workload *copiers[ELEMENT_SIZE_COUNT][GPUFUSE_MAX_RANK + 1];
    struct list publications; /* for every user */
    struct list publishers, parked_opens, traces;

    /* Kept from one request to the next, so that a job allocates nothing. */
    msgpack_zone zone;
    struct writer reply;
    struct list spare_submissions;
    size_t spare_count;
};

/* Serves until a signal stops it. If the device is lost, the process exits from within. */
bool server_run(const struct server_options *options, struct gpufuse_error *error);

struct user *server_user(struct server *server, uid_t uid, struct gpufuse_error *error);

/* Says that there is work, which the watchdog should keep an eye on. */
void server_note_activity(struct server *server);

/* Has the queues look for late jobs at `time`, if not before. */
void server_expect_deadline(struct server *server, int64_t time);
