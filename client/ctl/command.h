/* A subcommand: its help, what it takes, and the function that does it. Each has its own file. */
#pragma once

#include "client/ctl/session.h"

struct subcommand {
    const char *name;     /* one word or two */
    const char *operands; /* a word for each; NULL if there are none */
    const char *summary, *details, *example;
    unsigned options;
    bool is_impatient; /* it asks how the daemon is, so silence is an answer */
    void (*run)(struct session *session, char *const *operands);
};

extern const struct subcommand command_submit, command_explain, command_bench, command_tune,
    command_import, command_publish, command_unpublish, command_status, command_top, command_trace,
    command_devices, command_doctor, command_cache_ls, command_cache_show, command_cache_verify,
    command_cache_prune, command_cache_export, command_cache_import;
