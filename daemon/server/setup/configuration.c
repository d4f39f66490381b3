#include "daemon/server/setup/configuration.h"

#include "daemon/base/allocate.h"

#include <ctype.h>
#include <ini.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>

#define LARGEST_NUMBER (UINT64_C(1) << 62)
#define LONGEST_TIME UINT64_C(1000000000) /* in nanoseconds, it still fits */

enum setting_form { FORM_COUNT, FORM_BYTES, FORM_TIME, FORM_TUNE };

#define AT(member) offsetof(struct settings, member)
#define QUOTA(key, resource, form, for_user, for_connection)                                       \
    {"user", key, AT(user[resource]), form, for_user}, {                                           \
        "connection", key, AT(connection[resource]), form, for_connection                          \
    }

static const struct setting_row {
    const char *section, *key;
    size_t offset;
    enum setting_form form;
    uint64_t initial;
} known_settings[] = {
    QUOTA("device_memory", RESOURCE_DEVICE_MEMORY, FORM_BYTES, UNLIMITED, UNLIMITED),
    QUOTA("pinned_memory", RESOURCE_PINNED_MEMORY, FORM_BYTES, 64 * GIB, 64 * GIB),
    QUOTA("descriptors", RESOURCE_DESCRIPTORS, FORM_COUNT, 16384, 8192),
    QUOTA("handles", RESOURCE_HANDLES, FORM_COUNT, 262144, 65536),
    QUOTA("queued_jobs", RESOURCE_JOBS, FORM_COUNT, 131072, 32768),
    QUOTA("pending_builds", RESOURCE_BUILDS, FORM_COUNT, 2048, 256),
    {"user", "connections", AT(user[RESOURCE_CONNECTIONS]), FORM_COUNT, 1024},
    {"daemon", "device_memory", AT(device_memory), FORM_BYTES, UNLIMITED},
    {"daemon", "message_size", AT(message_size), FORM_BYTES, 64 * MIB},
    {"daemon", "nesting", AT(nesting), FORM_COUNT, 32},
    {"daemon", "operators", AT(operators), FORM_COUNT, 100000},
    {"daemon", "loop_turns", AT(loop_turns), FORM_COUNT, 1000000},
    {"daemon", "computed_elements", AT(computed_elements), FORM_COUNT, UINT64_C(1) << 34},
    {"daemon", "cache_size", AT(cache_size), FORM_BYTES, GIB},
    {"daemon", "plans", AT(plans), FORM_COUNT, 512},
    {"daemon", "programs", AT(programs), FORM_COUNT, 512},
    {"daemon", "assistants", AT(assistants), FORM_COUNT, 8},
    {"daemon", "pool_size", AT(pool_size), FORM_BYTES, 8 * GIB},
    {"daemon", "host_weights", AT(host_weights), FORM_BYTES, UNLIMITED},
    {"daemon", "idle_weights", AT(idle_weights), FORM_BYTES, 4 * GIB},
    {"daemon", "idle_seconds", AT(idle_seconds), FORM_TIME, 300},
    {"daemon", "hang_seconds", AT(hang_seconds), FORM_TIME, 60},
    {"daemon", "build_seconds", AT(build_seconds), FORM_TIME, 600},
    {"daemon", "spin_microseconds", AT(spin_microseconds), FORM_TIME, 1000},
    {"daemon", "tune", AT(tune), FORM_TUNE, TUNE_NORMAL},
    {"daemon", "hot_jobs", AT(hot_jobs), FORM_COUNT, 8},
    {"daemon", "batch_jobs", AT(batch_jobs), FORM_COUNT, 64},
};

#define SETTING_COUNT (sizeof known_settings / sizeof *known_settings)

static const char *const tune_names[] = {"off", "rapid", "normal", "exhaustive"};

const char *tune_mode_name(enum tune_mode mode) {
    return tune_names[mode];
}

bool tune_mode_parse(const char *name, enum tune_mode *mode) {
    for (*mode = TUNE_OFF; *mode <= TUNE_EXHAUSTIVE; (*mode)++)
        if (strcmp(name, tune_names[*mode]) == 0)
            return true;
    return false;
}

static _Atomic uint64_t *setting_in(const struct settings *settings,
                                    const struct setting_row *setting) {
    return (_Atomic uint64_t *)((const char *)settings + setting->offset);
}

static bool number_parse(const char *text, enum setting_form form, uint64_t *value) {
    static const char *const units[] = {"", "K", "M", "G", "T", "B", "KiB", "MiB", "GiB", "TiB"};
    if (form != FORM_TIME && strcmp(text, "unlimited") == 0) {
        *value = UNLIMITED;
        return true;
    }
    char *unit;
    uint64_t number = strtoull(text, &unit, 10);
    uint64_t most = form == FORM_TIME ? LONGEST_TIME : LARGEST_NUMBER;
    unit += strspn(unit, " \t");
    for (size_t i = 0; i < (form == FORM_BYTES ? sizeof units / sizeof *units : 1); i++) {
        size_t shift = 10 * (i % 5);
        *value = number << shift;
        if (strcasecmp(unit, units[i]) == 0)
            return isdigit((unsigned char)*text) && number <= most >> shift;
    }
    return false;
}

static bool setting_parse(const struct setting_row *setting, const char *text, uint64_t *value,
                          struct gpufuse_error *error) {
    static const char *const expected[] = {
        [FORM_COUNT] = "a whole number or \"unlimited\"",
        [FORM_BYTES] = "a size such as 512M or 2G, or \"unlimited\"",
        [FORM_TIME] = "a whole number",
        [FORM_TUNE] = "off, rapid, normal or exhaustive",
    };
    enum tune_mode mode = TUNE_OFF;
    bool parsed = setting->form == FORM_TUNE ? tune_mode_parse(text, &mode)
                                             : number_parse(text, setting->form, value);
    if (setting->form == FORM_TUNE)
        *value = mode;
    return parsed || error_set(error, GPUFUSE_ERROR_INVALID, "%s must be %s, not \"%s\"",
                               setting->key, expected[setting->form], text);
}

struct reading {
    struct configuration *configuration;
    const char *path;
    FILE *file;
    char *line;
    size_t capacity;
    int line_number;
    bool seen[SETTING_COUNT];
    struct gpufuse_error *error;
};

static bool reading_publish(struct reading *reading, const char *name, const char *path) {
    struct buffer *published = &reading->configuration->published;
    const char *slash = strrchr(reading->path, '/');
    size_t folder = *path != '/' && slash ? (size_t)(slash + 1 - reading->path) : 0;
    return (buffer_append(published, name, strlen(name) + 1) &&
            buffer_append(published, reading->path, folder) &&
            buffer_append(published, path, strlen(path) + 1)) ||
           error_out_of_memory(reading->error);
}

static bool is_ascii(const char *text) {
    while (*text && isascii(*text))
        text++;
    return !*text;
}

static int reading_take(void *context, const char *section, const char *key, const char *text) {
    struct reading *reading = context;
    if (strcmp(section, "publish") == 0)
        return reading_publish(reading, key, text);
    if (!is_ascii(key) || !is_ascii(text))
        return error_set(reading->error, GPUFUSE_ERROR_INVALID,
                         "it has a character beyond ASCII, which may be an invisible one");
    for (size_t i = 0; i < SETTING_COUNT; i++) {
        const struct setting_row *setting = &known_settings[i];
        uint64_t value = 0;
        if (strcmp(section, setting->section) != 0 || strcmp(key, setting->key) != 0)
            continue;
        if (reading->seen[i])
            return error_set(reading->error, GPUFUSE_ERROR_INVALID, "%s is set twice", key);
        if (!setting_parse(setting, text, &value, reading->error))
            return false;
        *setting_in(&reading->configuration->settings, setting) = value;
        return reading->seen[i] = true;
    }
    return error_set(reading->error, GPUFUSE_ERROR_INVALID,
                     "there is no setting \"%s\" in the section [%s]", key, section);
}

/* Left to itself, inih would cut a long line in two, stop at a NUL, and join an indented line to
 * the one before. */
static char *reading_next_line(char *line, int capacity, void *context) {
    struct reading *reading = context;
    if (reading->error->code != GPUFUSE_OK)
        return NULL;
    ssize_t length = getline(&reading->line, &reading->capacity, reading->file);
    reading->line_number++;
    if (length < 0) {
        if (!feof(reading->file))
            error_from_errno(reading->error, "cannot read it");
        return NULL;
    }
    const char *text = reading->line + strspn(reading->line, " \t");
    const char *return_mark = strchr(text, '\r');
    if (strlen(reading->line) != (size_t)length)
        error_set(reading->error, GPUFUSE_ERROR_INVALID, "it is not UTF-8 text");
    else if (return_mark && return_mark[strspn(return_mark, "\r\n")])
        error_set(reading->error, GPUFUSE_ERROR_INVALID, "lines must end with LF or CRLF, not CR");
    else if (*text == '#' || *text == ';')
        text = "\n";
    else if (strlen(text) >= (size_t)capacity)
        error_set(reading->error, GPUFUSE_ERROR_INVALID, "it is over %d bytes long", capacity - 2);
    snprintf(line, (size_t)capacity, "%s", text);
    for (char *mark = line; (mark = strchr(mark, '#')); mark++)
        if (mark > line && isblank((unsigned char)mark[-1]))
            *mark = ';'; /* inih's only mark for a comment after a value */
    return reading->error->code == GPUFUSE_OK ? line : NULL;
}

bool configuration_read(struct configuration *configuration, const char *path,
                        struct gpufuse_error *error) {
    *configuration = (struct configuration){0};
    for (const struct setting_row *each = known_settings; each < known_settings + SETTING_COUNT;
         each++)
        *setting_in(&configuration->settings, each) = each->initial;
    if (!path)
        return true;
    struct reading reading = {
        .configuration = configuration, .path = path, .file = fopen(path, "re"), .error = error};
    if (!reading.file)
        return error_from_errno(error, "cannot open %s", path);
    error->code = GPUFUSE_OK;
    int bad_line = ini_parse_stream(reading_next_line, &reading, reading_take, &reading);
    fclose(reading.file);
    free(reading.line);
    if (error->code != GPUFUSE_OK)
        return error_prefix(error, "%s, line %d", path, reading.line_number);
    return bad_line == 0 ||
           error_set(error, GPUFUSE_ERROR_INVALID,
                     "%s, line %d: expected \"[section]\" or \"key = value\"", path, bad_line);
}

void configuration_free(struct configuration *configuration) {
    buffer_free(&configuration->published);
}

void configuration_apply(const struct configuration *configuration, struct settings *settings) {
    for (const struct setting_row *each = known_settings; each < known_settings + SETTING_COUNT;
         each++)
        *setting_in(settings, each) = *setting_in(&configuration->settings, each);
}
