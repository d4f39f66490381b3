#include "daemon/base/log.h"

#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

/* systemd.exec(5): the variable is inherited, so it counts only if it names our own stream. */
static bool goes_to_journal(void) {
    const char *stream = getenv("JOURNAL_STREAM");
    struct stat status;
    if (!stream || fstat(fileno(stderr), &status) != 0)
        return false;
    char ours[48];
    snprintf(ours, sizeof ours, "%llu:%llu", (unsigned long long)status.st_dev,
             (unsigned long long)status.st_ino);
    return strcmp(stream, ours) == 0;
}

void log_write(int priority, const char *format, ...) {
    if (!(setlogmask(0) & LOG_MASK(priority)))
        return;
    char line[1400];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    for (unsigned char *at = (unsigned char *)line; *at; at++) {
        if (at[0] == 0xc2 && at[1] >= 0x80 && at[1] < 0xa0)
            at[0] = at[1] = '?';
        else if (*at < ' ' || *at == 0x7f)
            *at = '?';
    }
    const char *label = priority == LOG_ERR       ? "error: "
                        : priority == LOG_WARNING ? "warning: "
                                                  : "";
    if (goes_to_journal())
        fprintf(stderr, "<%d>%s\n", priority, line);
    else
        fprintf(stderr, "gpufused: %s%s\n", label, line);
}

void log_lines(int priority, const char *text) {
    while (*text) {
        size_t length = strcspn(text, "\n");
        if (length > 0)
            log_write(priority, "  %.*s", (int)length, text);
        text += length + (text[length] == '\n');
    }
}
