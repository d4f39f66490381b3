/* A job as the driver sees it: a list of commands, each with a guess at its time. For the device
 * thread alone. */
#pragma once

#include "daemon/runtime/dispatch/job.h"

/* One of a job's commands, in order: clearing the fault word, the transfers before, the uploads,
 * the launches, the downloads, the transfers after, and reading the fault word. */
struct command {
    struct launch *launch; /* NULL for a transfer */
    const int64_t *figures;
    const struct shared_launch *shared; /* NULL unless jobs share the launch */
    size_t rows;
    struct transfer transfer;
    bool reads_fault;
};

size_t job_command_count(const struct job *job);
struct command job_command(const struct job *job, size_t index);
bool job_is_empty(const struct job *job);
/* The sums over its commands. */
double job_guess(const struct job *job, const struct device *device);
double job_estimate(const struct job *job, const struct device *device);
/* Tells the launches among some of its commands that they took `seen` times their guess. */
void job_learn(const struct job *job, size_t first, size_t last, double seen);

/* In work-groups or bytes. */
uint64_t command_size(const struct command *command);
/* In nanoseconds. A guess comes of counts alone; an estimate is the guess times the pace. */
double command_guess(const struct command *command, const struct device *device);
double command_pace(const struct command *command);
double command_estimate(const struct command *command, const struct device *device);
/* These two are for launches. */
int64_t command_bytes_moved(const struct command *command);
bool command_is_unproven(const struct command *command);

/* Adds it to the launches in `status`, if it is one of a client's. */
void command_count(const struct command *command, const struct stream *stream,
                   struct dispatch_counts *counts);

/* A guess can be a hundred times too low. So a long launch that has never run is probed: its slices
 * start small and grow, and show its pace before much is at stake. */
bool command_needs_probe(const struct command *command, const struct device *device);

/* How much of the command, from `done` on, to enqueue at once. */
uint64_t command_piece(const struct command *command, const struct device *device, uint64_t done,
                       int64_t slice, bool probes);
/* `counters` are the queue's, for convoys. */
cl_int command_enqueue(const struct command *command, cl_command_queue queue, cl_mem counters,
                       const struct place *places, uint64_t done, uint64_t piece, cl_event *event);
