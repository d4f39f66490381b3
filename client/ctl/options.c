#include "client/ctl/options.h"

#include "client/import/files.h"

#include <ctype.h>
#include <errno.h>
#include <getopt.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const struct {
    const char *spelling, *argument, *help;
} rows[OPTION_END] = {
    [OPTION_INPUT] = {"-i", "NAME=FILE",
                      "bind an input or constant to NPY, NPZ, safetensors, PNG or JPEG"},
    [OPTION_DESTINATION] = {"-o", "PATH", "where to write"},
    [OPTION_OUTPUT] = {"--output", "NAME=FILE", "write one output, as NPY, NPZ or PNG"},
    [OPTION_DIM] = {"--dim", "NAME=N", "the size of a symbolic dimension"},
    [OPTION_RANGE] = {"--range", "NAME=N..M", "build ahead for these sizes of a dimension"},
    [OPTION_PRECISION] = {"--precision", "TYPE", "let contractions round operands to tf32 or f16"},
    [OPTION_SEED] = {"--seed", "N", "draw the same random numbers each time"},
    [OPTION_TARGET] = {"--target", "TARGET",
                       "plan with no daemon: portable, cpu, nvidia-sm80 or nvidia-sm90"},
    [OPTION_SOURCE] = {"--source", NULL, "show the OpenCL source too"},
    [OPTION_PASSES] = {"--passes", NULL, "show the graph after each pass of the compiler"},
    [OPTION_TIMES] = {"--times", NULL, "build and time each kernel"},
    [OPTION_DOT] = {"--dot", NULL, "draw the graph and its kernels, for Graphviz"},
    [OPTION_LEVEL] = {"--level", "LEVEL", "how hard to search: rapid, normal or exhaustive"},
    [OPTION_SECONDS] = {"--seconds", "S", "how long to measure"},
    [OPTION_COUNT] = {"--count", "N", "stop after N reports"},
    [OPTION_PROMETHEUS] = {"--prometheus", NULL, "print metrics in Prometheus's text format"},
    [OPTION_MAX_SIZE] = {"--max-size", "SIZE", "keep no more than this, such as 500M"},
    [OPTION_UNUSED_DAYS] = {"--unused-days", "N", "remove what has not been used for N days"},
    [OPTION_SELF_TEST] = {"--self-test", NULL, "run each kind of kernel against known answers"},
    [OPTION_JSON] = {"--json", NULL, "print one JSON object"},
    [OPTION_SOCKET] = {"--socket", "PATH", "the daemon's socket; else $GPUFUSE_SOCKET"},
    [OPTION_INSTANCE] = {"--instance", "NAME", "the daemon's instance; else $GPUFUSE_INSTANCE"},
    [OPTION_PRIVATE] = {"--private", NULL, "start a daemon for this one command"},
    [OPTION_DEVICE] = {"--device", "SELECTOR", "the private daemon's device"},
    [OPTION_HELP] = {"--help", NULL, "show this help"},
    [OPTION_VERSION] = {"--version", NULL, "show the version"},
};

enum { FIRST_LONG_OPTION = 256 };

void usage_fail(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fputs("gpufusectl: ", stderr);
    vfprintf(stderr, format, arguments);
    fputs("\nTry `gpufusectl --help`.\n", stderr);
    va_end(arguments);
    _Exit(2);
}

static void options_assign(struct options *options, enum option_id option, char *text) {
    char *equals = strchr(text, '=');
    if (!equals && option == OPTION_INPUT && path_has_suffix(text, ".npz")) {
        if (options->archive)
            usage_fail("only one -i may be without a name");
        options->archive = text;
        return;
    }
    if (!equals || !equals[1])
        usage_fail("%s takes %s, not \"%s\"", rows[option].spelling, rows[option].argument, text);
    *equals = '\0';
    if (options_find(options, option, text))
        usage_fail("%s is given twice for \"%s\"", rows[option].spelling, text);
    if (option == OPTION_DIM)
        options_integer(option, equals + 1);
    options->assignments[options->assignment_count++] =
        (struct assignment){.option = option, .name = text, .value = equals + 1};
}

static enum option_id option_from_code(int code, const char *word) {
    switch (code) {
    case 'i':
        return OPTION_INPUT;
    case 'o':
        return OPTION_DESTINATION;
    case 'h':
        return OPTION_HELP;
    case ':':
        usage_fail("%s needs a value", word);
    case '?':
        if (optopt > 0 && optopt < FIRST_LONG_OPTION)
            usage_fail("unknown option -%c", optopt);
        usage_fail("unknown option %s", word);
    default:
        return code - FIRST_LONG_OPTION;
    }
}

void options_parse(struct options *options, int count, char **arguments) {
    struct option known[OPTION_END + 1] = {{0}}, *next = known;
    for (int i = 0; i < OPTION_END; i++)
        if (rows[i].spelling[1] == '-')
            *next++ = (struct option){.name = rows[i].spelling + 2,
                                      .has_arg = rows[i].argument != NULL,
                                      .val = FIRST_LONG_OPTION + i};
    *options = (struct options){.assignments = calloc(count, sizeof *options->assignments)};
    if (!options->assignments)
        usage_fail("there are too many arguments");
    for (int code; (code = getopt_long(count, arguments, ":i:o:h", known, NULL)) != -1;) {
        enum option_id option = option_from_code(code, arguments[optind - 1]);
        options->values[option] = rows[option].argument ? optarg : "";
        if (rows[option].argument && strchr(rows[option].argument, '='))
            options_assign(options, option, optarg);
    }
    options->operands = arguments + optind;
    options->operand_count = count - optind;
}

void options_free(struct options *options) {
    free(options->assignments);
}

void options_check(const struct options *options, const char *command, unsigned taken) {
    static const enum option_id exclusive[][2] = {
        {OPTION_JSON, OPTION_DOT},      {OPTION_JSON, OPTION_PROMETHEUS},
        {OPTION_SOURCE, OPTION_DOT},    {OPTION_PASSES, OPTION_DOT},
        {OPTION_TIMES, OPTION_DOT},     {OPTION_TIMES, OPTION_TARGET},
        {OPTION_PRIVATE, OPTION_SOCKET}};
    for (int i = 0; i < OPTION_END; i++)
        if (options->values[i] && !(taken & 1U << i))
            usage_fail("`%s` does not take %s", command, rows[i].spelling);
    for (size_t i = 0; i < sizeof exclusive / sizeof *exclusive; i++)
        if (options->values[exclusive[i][0]] && options->values[exclusive[i][1]])
            usage_fail("%s and %s cannot be used together", rows[exclusive[i][0]].spelling,
                       rows[exclusive[i][1]].spelling);
    if (options->values[OPTION_DEVICE] && !options->values[OPTION_PRIVATE])
        usage_fail("--device needs --private: a running daemon has chosen its device");
}

void options_print_help(unsigned taken) {
    for (int i = 0; i < OPTION_END; i++)
        if (taken & 1U << i)
            printf("  %s %-*s %s\n", rows[i].spelling, 19 - (int)strlen(rows[i].spelling),
                   rows[i].argument ? rows[i].argument : "", rows[i].help);
}

const char *options_find(const struct options *options, enum option_id option, const char *name) {
    for (size_t i = 0; i < options->assignment_count; i++) {
        const struct assignment *each = &options->assignments[i];
        if (each->option == option && strcmp(each->name, name) == 0)
            return each->value;
    }
    return NULL;
}

static uint64_t read_whole(enum option_id option, const char *text, uint64_t most) {
    char *end;
    errno = 0;
    uint64_t value = strtoull(text, &end, 10);
    if (!isdigit((unsigned char)*text) || *end || errno || value > most)
        usage_fail("%s needs a whole number, not \"%s\"", rows[option].spelling, text);
    return value;
}

int64_t options_integer(enum option_id option, const char *text) {
    return (int64_t)read_whole(option, text, INT64_MAX);
}

uint64_t options_unsigned(enum option_id option, const char *text) {
    return read_whole(option, text, UINT64_MAX);
}

double options_real(const struct options *options, enum option_id option, double otherwise) {
    const char *text = options->values[option];
    if (!text)
        return otherwise;
    char *end;
    double value = strtod(text, &end);
    if (end == text || *end || !(value >= 0 && value <= 1e6))
        usage_fail("%s needs a number from 0 to 1000000, not \"%s\"", rows[option].spelling, text);
    return value;
}

int64_t options_size(enum option_id option, const char *text) {
    static const char units[] = "KMGT";
    char *end;
    double value = strtod(text, &end);
    const char *unit = *end ? strchr(units, toupper((unsigned char)*end)) : NULL;
    if (unit) {
        value *= (double)(1LL << 10 * (unit - units + 1));
        end++;
    }
    bool ends_well = !*end || strcasecmp(end, "B") == 0 || (unit && strcasecmp(end, "iB") == 0);
    if (!isdigit((unsigned char)*text) || !ends_well || value >= 0x1p63)
        usage_fail("%s needs a size such as 500M, not \"%s\"", rows[option].spelling, text);
    return (int64_t)value;
}
