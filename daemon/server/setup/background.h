/* Starting on demand. A program that finds no daemon runs `gpufused --background`, which ends once
 * one answers, so that the program has only to wait for it and connect again.
 *
 * Starters take turns at a lock beside the socket: the first forks the daemon, and the others find
 * it answering. The daemon keeps nothing of its starter's but the environment: no descriptor,
 * terminal or working folder. It logs beside the socket too. */
#pragma once

#include <gpufuse/types.h>
#include <stdbool.h>
#include <sys/un.h>

/* Returns true in the daemon alone. The starter exits: with 0 once a daemon answers at `address`,
 * or with 1 after printing what the daemon said as it failed. Call it before any thread starts. */
bool background_enter(const struct sockaddr_un *address, struct gpufuse_error *error);
