/* The WORKLOAD of a command, and the tensors that -i and --dim give it. */
#pragma once

#include "client/ctl/session.h"

#include <gpufuse/import.h>

/* What becomes of an input or constant that no -i binds. */
enum unbound { UNBOUND_REFUSED, UNBOUND_ZEROS, UNBOUND_RANDOM };

struct named_workload {
    const char *path;
    enum unbound unbound;
    struct gpufuse_import *import; /* NULL for a published workload */
    struct gpufuse_constant *constants;
    size_t constant_count;
    json_t *bindable; /* the set of names that -i may bind */

    struct gpufuse_workload *handle; /* after workload_load */
    struct gpufuse_port *ports;      /* of the inputs */
    size_t input_count, output_count;

    /* After workload_bind. An input that is left to the command to fill has NULL data. */
    struct gpufuse_array *inputs;
    json_t *dimensions;
};

/* Reads a file, and applies --precision. */
struct gpufuse_import *workload_import(struct session *session, const char *path);
/* Imports `path` unless it is an @name, and gathers the constants. It needs no daemon. */
struct named_workload workload_read(struct session *session, const char *path,
                                    enum unbound unbound);
/* Reads the workload, and has the daemon load or open it. */
struct named_workload workload_load(struct session *session, const char *path,
                                    enum unbound unbound);

/* Refuses any use of a NAME=VALUE option whose name is not a key of `known`. */
void assignments_check(struct session *session, enum option_id option, const char *noun,
                       json_t *known);

/* Reads each input's file, and gives every input its shape. */
void workload_bind(struct session *session, struct named_workload *workload);
/* Shared tensors that hold the bound inputs, and shared tensors for the outputs that they give. */
struct gpufuse_tensor **workload_share_inputs(struct session *session,
                                              const struct named_workload *workload);
struct gpufuse_tensor **workload_share_outputs(struct session *session,
                                               const struct named_workload *workload,
                                               struct gpufuse_tensor *const *inputs);
/* Runs one job, and returns its outputs as shared tensors. */
struct gpufuse_tensor **workload_run(struct session *session, const struct named_workload *workload,
                                     struct gpufuse_tensor *const *inputs,
                                     const struct gpufuse_job_options *options);

/* An "explain" or "tune" request at the bound shapes. Takes `fields`. */
json_t *workload_request(struct session *session, const struct named_workload *workload,
                         const char *type, json_t *fields, struct gpufuse_request_options extras);

/* For workload.c and inputs.c: the file that -i gives `name`, or NULL; and the array in `path`,
 * which must suit `port`. */
const char *port_path(struct session *session, const char *name);
const struct gpufuse_array *port_read(struct session *session, const struct gpufuse_port *port,
                                      const char *noun, const char *path);
/* Small values from a fixed seed. Wide integers are 0 or 1, which suit indices and masks. */
void elements_draw(enum gpufuse_dtype dtype, void *data, size_t size);
