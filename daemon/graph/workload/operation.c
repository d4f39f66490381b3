#include "daemon/graph/workload/operation.h"

#include "proto/error.h"

#include <ctype.h>
#include <string.h>

char operation_input_letter(const struct operation *operation, size_t input) {
    const char *letters = operation->rule->signature;
    return (char)toupper(letters[MIN(input, strcspn(letters, "+>") - 1)]);
}

const struct attribute *operation_attribute(const struct operation *operation, const char *name) {
    for (size_t i = 0; i < operation->attribute_count; i++)
        if (operation->attributes[i].present && strcmp(operation->attributes[i].name, name) == 0)
            return &operation->attributes[i];
    return NULL;
}

int64_t operation_attribute_entry(const struct operation *operation, const char *name,
                                  size_t place) {
    const struct attribute *list = operation_attribute(operation, name);
    return list ? element_load(GPUFUSE_I64, list->tensor.data, place).integer : 0;
}

void operation_blame(const struct operation *operation, struct gpufuse_error *error) {
    const char *name = operation->name;
    if (!operation->rule)
        error_prefix(error, "operator %zu", operation->index);
    else if (name)
        error_prefix(error, "operator %zu (%s '%.200s')", operation->index, operation->rule->name,
                     name);
    else
        error_prefix(error, "operator %zu (%s)", operation->index, operation->rule->name);
}

double decimal_parse(const char **text) {
    bool negative = **text == '-', fraction = false;
    double digits = 0, scale = 1;
    for (*text += negative; isdigit((unsigned char)**text) || **text == '.'; ++*text) {
        if (**text == '.') {
            fraction = true;
        } else {
            digits = 10 * digits + (**text - '0');
            scale *= fraction ? 10 : 1;
        }
    }
    return (negative ? -digits : digits) / scale;
}
