#include "client/ctl/text.h"

#include "proto/dtype.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdbool.h>
#include <string.h>
#include <time.h>

enum { MAX_COLUMNS = 12 };

__attribute__((format(printf, 2, 3))) static void phrase_add(struct phrase *phrase,
                                                             const char *format, ...) {
    size_t length = strlen(phrase->text);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(phrase->text + length, sizeof phrase->text - length, format, arguments);
    va_end(arguments);
}

struct phrase phrase_bytes(double bytes) {
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB"};
    int unit = 0;
    for (; bytes >= 1024 && unit < 4; unit++)
        bytes /= 1024;
    struct phrase phrase = {""};
    phrase_add(&phrase, "%.*f %s", unit > 0, bytes, units[unit]);
    return phrase;
}

struct phrase phrase_duration(double microseconds) {
    static const struct {
        const char *name;
        double next;
    } units[] = {{"us", 1000}, {"ms", 1000}, {"s", 60}, {"min", 60}, {"h", 24}, {"days", 0}};
    if (microseconds == 0)
        return (struct phrase){"0 s"};
    double value = microseconds;
    int unit = 0;
    for (; units[unit].next > 0 && value >= units[unit].next; unit++)
        value /= units[unit].next;
    struct phrase phrase = {""};
    phrase_add(&phrase, "%.*f %s", (value < 100) + (value < 10), value, units[unit].name);
    return phrase;
}

struct phrase phrase_tensor(enum gpufuse_dtype dtype, const struct gpufuse_shape *shape,
                            const char *const *symbols) {
    struct phrase phrase = {""};
    phrase_add(&phrase, "%s [", dtype_name(dtype));
    for (int axis = 0; axis < shape->rank; axis++) {
        if (symbols && symbols[axis])
            phrase_add(&phrase, "%s%s", axis ? ", " : "", symbols[axis]);
        else
            phrase_add(&phrase, "%s%" PRId64, axis ? ", " : "", shape->dims[axis]);
    }
    phrase_add(&phrase, "]");
    return phrase;
}

struct phrase phrase_count(double count, const char *noun) {
    struct phrase phrase = {""};
    phrase_add(&phrase, "%.0f %s%s", count, noun, count == 1 ? "" : "s");
    return phrase;
}

static struct phrase phrase_date(double unix_seconds) {
    struct phrase phrase = {""};
    struct tm date;
    if (localtime_r(&(time_t){(time_t)unix_seconds}, &date))
        strftime(phrase.text, sizeof phrase.text, "%F %R", &date);
    return phrase;
}

int text_write(FILE *file, const char *text) {
    int width = 0;
    for (const unsigned char *at = (const unsigned char *)text; *at; at++) {
        bool upper_control = at[0] == 0xc2 && at[1] >= 0x80 && at[1] < 0xa0; /* U+0080 to U+009F */
        at += upper_control;
        bool control = upper_control || *at < 0x20 || *at == 0x7f;
        width += control ? 4 : (*at & 0xc0) != 0x80;
        if (file)
            fprintf(file, control ? "\\x%02x" : "%c", *at);
    }
    return width;
}

void text_print_value(const json_t *value) {
    if (json_is_string(value))
        text_write(stdout, json_string_value(value));
    else if (!json_is_array(value))
        json_dumpf(value, stdout, JSON_ENCODE_ANY | JSON_REAL_PRECISION(6));
    for (size_t i = 0; i < json_array_size(value); i++) {
        fputs(i ? ", " : "", stdout);
        text_print_value(json_array_get(value, i));
    }
}

const char *field_text(const json_t *object, const char *key) {
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

double field_number(const json_t *object, const char *key) {
    return json_number_value(json_object_get(object, key));
}

static struct phrase phrase_cell(const json_t *row, const struct column *column) {
    struct phrase phrase = {""};
    double number = field_number(row, column->key);
    switch (column->format) {
    case CELL_TEXT:
    case CELL_KEY:
        phrase_add(&phrase, column->format == CELL_KEY ? "%.12s" : "%s",
                   field_text(row, column->key));
        break;
    case CELL_DATE:
        return phrase_date(number);
    case CELL_INTEGER:
    case CELL_DECIMAL:
        phrase_add(&phrase, "%.*f", column->format == CELL_DECIMAL ? 2 : 0, number);
        break;
    case CELL_BYTES:
        return phrase_bytes(number);
    case CELL_MICROSECONDS:
        return phrase_duration(number);
    case CELL_MILLISECONDS:
        return phrase_duration(number * 1000);
    }
    return phrase;
}

/* With a NULL `row`, the titles. */
static void print_row(const json_t *row, const struct column *columns, const int *widths) {
    for (int i = 0; columns[i].title; i++) {
        struct phrase cell = phrase_cell(row, &columns[i]);
        const char *text = row ? cell.text : columns[i].title;
        int padding = widths[i] - text_write(NULL, text);
        bool right = columns[i].format >= CELL_INTEGER;
        printf("%*s", right ? padding : 0, "");
        text_write(stdout, text);
        if (columns[i + 1].title)
            printf("%*s", 2 + (right ? 0 : padding), "");
    }
    putchar('\n');
}

void text_print_table(const json_t *rows, const struct column *columns) {
    int widths[MAX_COLUMNS] = {0};
    for (int i = 0; columns[i].title; i++) {
        widths[i] = (int)strlen(columns[i].title);
        for (size_t row = 0; row < json_array_size(rows); row++) {
            int width = text_write(NULL, phrase_cell(json_array_get(rows, row), &columns[i]).text);
            widths[i] = width > widths[i] ? width : widths[i];
        }
    }
    print_row(NULL, columns, widths);
    for (size_t row = 0; row < json_array_size(rows); row++)
        print_row(json_array_get(rows, row), columns, widths);
}

static bool cut_suffix(struct phrase *label, const char *suffix) {
    size_t length = strlen(label->text), cut = strlen(suffix);
    if (length < cut || strcmp(label->text + length - cut, suffix) != 0)
        return false;
    label->text[length - cut] = '\0';
    return true;
}

static void print_field(const char *key, const json_t *value) {
    struct phrase label = {""}, amount = {""};
    phrase_add(&label, "%s", key);
    if (cut_suffix(&label, "bytes")) {
        amount = phrase_bytes(json_number_value(value));
        phrase_add(&label, "%s", *label.text ? "memory" : "size");
    } else if (cut_suffix(&label, "_s")) {
        amount = phrase_duration(json_number_value(value) * 1e6);
    } else if (cut_suffix(&label, "_ms")) {
        amount = phrase_duration(json_number_value(value) * 1e3);
    } else if (strcmp(key, "created") == 0 || strcmp(key, "last_used") == 0) {
        amount = phrase_date(json_number_value(value));
    }
    for (char *gap = label.text; (gap = strchr(gap, '_'));)
        *gap = ' ';
    printf("%-21s %s", label.text, amount.text);
    if (!*amount.text)
        text_print_value(value);
    putchar('\n');
}

void text_print_fields(const json_t *object) {
    const char *key;
    json_t *value;
    json_object_foreach((json_t *)object, key, value) {
        const json_t *first = json_is_array(value) ? json_array_get(value, 0) : value;
        if (first && !json_is_null(first) && !json_is_object(first))
            print_field(key, value);
    }
}
