/* The watchdog notices a hung slice or build, and remembers which kernel hung or crashed the
 * daemon.
 *
 * Whatever hands work to the driver starts a watch. A watch names a kernel only while that kernel
 * alone can be at fault: during its build, and during its first run at a size, which has a queue to
 * itself. On a crash, a hang or a lost device, a key goes into the quarantine file, and later
 * daemons refuse what it names: the kernel, if it could not be built or crashed before it had ever
 * run, and else the kernel at that size. A daemon that is merely killed blames nothing. */
#pragma once

#include "daemon/base/key.h"
#include "daemon/base/settings.h"

#include <gpufuse/types.h>

enum watch_kind { WATCH_SLICE, WATCH_BUILD };

#define MAX_WATCHES 64

/* A process has one at most, since it handles the signals of a crash. `alarm` is called, on any
 * thread, once the daemon cannot go on. */
struct watchdog *watchdog_create(const char *cache_path, const struct settings *settings,
                                 void (*alarm)(void *), void *context, struct gpufuse_error *error);
void watchdog_free(struct watchdog *watchdog);

/* False, with an error, for a kernel in quarantine. */
bool watchdog_allows(const struct watchdog *watchdog, const struct key *kernel,
                     struct gpufuse_error *error);

/* To be called each second while there is work. Counting calls, rather than reading the clock,
 * means that a suspended machine does not wake to find a hang. */
void watchdog_tick(struct watchdog *watchdog);

void watchdog_report_loss(struct watchdog *watchdog, const struct gpufuse_error *cause);

/* Why the daemon cannot go on; NULL while it can. */
const struct gpufuse_error *watchdog_verdict(struct watchdog *watchdog);

/* No more than MAX_WATCHES may be claimed at a time. */
struct watch *watch_claim(struct watchdog *watchdog, enum watch_kind kind);
void watch_return(struct watch *watch);

/* Starts counting from zero. `suspect` may be NULL, and is borrowed until the next start or stop.
 */
void watch_start(struct watch *watch, const struct key *suspect);

/* The same for a launch, which `at_size` names, of a kernel that may be NULL if it has run before.
 * Some drivers compile at a first launch, so it is timed as a build until it is seen to run. */
void watch_start_first_run(struct watch *watch, const struct key *kernel,
                           const struct key *at_size);
void watch_see_running(struct watch *watch);

void watch_stop(struct watch *watch);
