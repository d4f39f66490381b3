/* The daemon's log is its standard error, a line for each message. It obeys setlogmask. */
#pragma once

#include <syslog.h>

/* `priority` is LOG_ERR, LOG_WARNING or LOG_INFO. Control characters become question marks, so a
 * client's words can neither forge a line nor drive a terminal. */
void log_write(int priority, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* For a driver's text of many lines. */
void log_lines(int priority, const char *text);
