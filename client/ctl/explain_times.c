/* The kernels' times, as `explain --times` and `bench` show them. */
#include "client/ctl/explain.h"
#include "client/ctl/text.h"

#define MOST_ROWS 20

void explain_print_time(const json_t *kernel) {
    printf("%9s", phrase_duration(field_number(kernel, "us")).text);
    if (json_object_get(kernel, "bandwidth_share"))
        printf("  %3.0f%% of bandwidth", 100 * field_number(kernel, "bandwidth_share"));
    if (json_object_get(kernel, "arithmetic_share"))
        printf("  %3.0f%% of arithmetic", 100 * field_number(kernel, "arithmetic_share"));
}

static int slowest_first(const void *left, const void *right) {
    double a = field_number(*(json_t *const *)left, "us");
    double b = field_number(*(json_t *const *)right, "us");
    return (a < b) - (a > b);
}

json_t *explain_times(struct session *session, const json_t *plan) {
    const json_t *kernels = json_object_get(plan, "kernels");
    json_t **timed = session_allocate(session, json_array_size(kernels) + 1, sizeof *timed),
           *kernel;
    size_t count = 0, index;
    json_array_foreach(kernels, index, kernel) {
        json_object_set_new(kernel, "number", json_integer((json_int_t)index + 1));
        if (json_object_get(kernel, "us"))
            timed[count++] = kernel;
    }
    qsort(timed, count, sizeof *timed, slowest_first);
    json_t *list = session_own_json(session, json_array());
    for (size_t i = 0; i < count; i++)
        json_array_append(list, timed[i]);
    return list;
}

void explain_print_times(const json_t *times) {
    size_t count = json_array_size(times);
    for (size_t i = 0; i < count && i < MOST_ROWS; i++) {
        const json_t *kernel = json_array_get(times, i);
        printf("  kernel %-4.0f ", field_number(kernel, "number"));
        explain_print_time(kernel);
        fputs("  ", stdout);
        text_write(stdout, field_text(kernel, "kind"));
        putchar('\n');
    }
    if (count > MOST_ROWS)
        printf("  and %zu faster ones, which `explain --times` shows\n", count - MOST_ROWS);
}
