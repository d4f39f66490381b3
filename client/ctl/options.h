/* The command line. Every option is a row of one table, which parsing and help both read, and each
 * command lists the rows that it takes. Wrong usage ends the program with status 2. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdnoreturn.h>

enum option_id {
    OPTION_INPUT,
    OPTION_DESTINATION,
    OPTION_OUTPUT,
    OPTION_DIM,
    OPTION_RANGE,
    OPTION_PRECISION,
    OPTION_SEED,
    OPTION_TARGET,
    OPTION_SOURCE,
    OPTION_PASSES,
    OPTION_TIMES,
    OPTION_DOT,
    OPTION_LEVEL,
    OPTION_SECONDS,
    OPTION_COUNT,
    OPTION_PROMETHEUS,
    OPTION_MAX_SIZE,
    OPTION_UNUSED_DAYS,
    OPTION_SELF_TEST,
    OPTION_JSON,
    OPTION_SOCKET,
    OPTION_INSTANCE,
    OPTION_PRIVATE,
    OPTION_DEVICE,
    OPTION_HELP,
    OPTION_VERSION,
    OPTION_END,
};

#define TAKES(name) (1U << OPTION_##name)
#define TAKES_ADDRESS (TAKES(SOCKET) | TAKES(INSTANCE))
#define TAKES_DAEMON (TAKES_ADDRESS | TAKES(PRIVATE) | TAKES(DEVICE))
#define TAKES_WORKLOAD (TAKES(INPUT) | TAKES(PRECISION))

/* One use of an option of the form NAME=VALUE. */
struct assignment {
    enum option_id option;
    const char *name, *value;
};

struct options {
    const char *values[OPTION_END]; /* NULL if not given; "" for a flag that was */
    struct assignment *assignments;
    size_t assignment_count;
    const char *archive; /* of -i FILE.npz, which binds whatever it has a name for */
    char **operands;
    int operand_count;
};

void options_parse(struct options *options, int count, char **arguments);
void options_free(struct options *options);
/* Refuses the options that `command` does not take, and those that exclude each other. */
void options_check(const struct options *options, const char *command, unsigned taken);
void options_print_help(unsigned taken);

/* The value given for `name`, or NULL. */
const char *options_find(const struct options *options, enum option_id option, const char *name);
/* A whole number from 0 to INT64_MAX. */
int64_t options_integer(enum option_id option, const char *text);
/* The same, up to UINT64_MAX. */
uint64_t options_unsigned(enum option_id option, const char *text);
/* A number from 0 to a million, or `otherwise` if the option was not given. */
double options_real(const struct options *options, enum option_id option, double otherwise);
/* Bytes, with an optional K, M, G or T for a power of 1024. */
int64_t options_size(enum option_id option, const char *text);

noreturn void usage_fail(const char *format, ...) __attribute__((format(printf, 1, 2)));
