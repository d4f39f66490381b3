/* The workload builder. Each list of the workload, and of the operator under way, is a writer that
 * stays open until it is spliced into its parent, so calls may come in any order. Judging the
 * workload is left to the daemon, which has the operator table. */
#include "proto/error.h"
#include "proto/view.h"

#include <gpufuse/builder.h>
#include <stdlib.h>
#include <string.h>

enum part { INPUTS, CONSTANTS, OPERATORS, OUTPUTS, OPERANDS, RESULTS, ATTRIBUTES, PART_COUNT };

static const char *const part_keys[PART_COUNT] = {"inputs", "constants", "ops",  "outputs",
                                                  "in",     "out",       "attrs"};

struct gpufuse_builder {
    struct writer parts[PART_COUNT];
    bool in_operator;
    char *precision;
    bool fuse, reproducible;
    struct gpufuse_error mistake;
};

static bool is_sound(const struct gpufuse_builder *builder) {
    return builder && builder->mistake.code == GPUFUSE_OK;
}

static void begin_part(struct gpufuse_builder *builder, enum part part) {
    writer_reset(&builder->parts[part]);
    (part == ATTRIBUTES ? writer_map : writer_array)(&builder->parts[part], NULL);
}

/* Copies a part into `parent`, and leaves it open for more. */
static void splice_part(struct gpufuse_builder *builder, enum part part, struct writer *parent) {
    struct writer closed = builder->parts[part];
    parent->failed |= !writer_finish(&closed, NULL);
    writer_encoded(parent, part_keys[part], closed.bytes.data, closed.bytes.size);
}

static void end_operator(struct gpufuse_builder *builder) {
    if (!builder->in_operator)
        return;
    for (enum part part = OPERANDS; part <= ATTRIBUTES; part++)
        splice_part(builder, part, &builder->parts[OPERATORS]);
    writer_end(&builder->parts[OPERATORS]);
    builder->in_operator = false;
}

struct gpufuse_builder *gpufuse_builder_new(void) {
    struct gpufuse_builder *builder = calloc(1, sizeof *builder);
    if (!builder)
        return NULL;
    for (enum part part = INPUTS; part <= OUTPUTS; part++)
        begin_part(builder, part);
    builder->fuse = true;
    return builder;
}

void gpufuse_builder_free(struct gpufuse_builder *builder) {
    if (!builder)
        return;
    for (enum part part = INPUTS; part < PART_COUNT; part++)
        writer_free(&builder->parts[part]);
    free(builder->precision);
    free(builder);
}

static void declare(struct gpufuse_builder *builder, enum part part, const char *name,
                    enum gpufuse_dtype dtype, const struct gpufuse_shape *shape,
                    const char *const *symbols) {
    if (!is_sound(builder))
        return;
    struct gpufuse_shape known = *shape;
    for (int axis = 0; symbols && axis < known.rank && axis < GPUFUSE_MAX_RANK; axis++)
        known.dims[axis] = symbols[axis] ? 1 : known.dims[axis];
    uint64_t bytes;
    if (!view_dense_bytes(dtype, &known, &bytes, &builder->mistake)) {
        error_prefix(&builder->mistake, "tensor \"%s\"", name);
        return;
    }
    struct writer *list = &builder->parts[part];
    writer_map(list, NULL);
    writer_text(list, "name", name);
    writer_dtype(list, "dtype", dtype);
    writer_shape(list, "shape", shape, symbols);
    writer_end(list);
}

void gpufuse_builder_input(struct gpufuse_builder *builder, const char *name,
                           enum gpufuse_dtype dtype, const struct gpufuse_shape *shape,
                           const char *const *symbols) {
    declare(builder, INPUTS, name, dtype, shape, symbols);
}

void gpufuse_builder_constant(struct gpufuse_builder *builder, const char *name,
                              enum gpufuse_dtype dtype, const struct gpufuse_shape *shape) {
    declare(builder, CONSTANTS, name, dtype, shape, NULL);
}

void gpufuse_builder_output(struct gpufuse_builder *builder, const char *name) {
    if (is_sound(builder))
        writer_text(&builder->parts[OUTPUTS], NULL, name);
}

void gpufuse_builder_op(struct gpufuse_builder *builder, const char *type, const char *result,
                        ...) {
    if (!is_sound(builder))
        return;
    end_operator(builder);
    builder->in_operator = true;
    for (enum part part = OPERANDS; part <= ATTRIBUTES; part++)
        begin_part(builder, part);
    writer_map(&builder->parts[OPERATORS], NULL);
    writer_text(&builder->parts[OPERATORS], "op", type);
    gpufuse_builder_result(builder, result);

    va_list operands;
    va_start(operands, result);
    for (const char *name; (name = va_arg(operands, const char *));)
        gpufuse_builder_operand(builder, name);
    va_end(operands);
}

/* A part of the operator under way; NULL after a mistake. */
static struct writer *operator_part(struct gpufuse_builder *builder, enum part part) {
    if (is_sound(builder) && !builder->in_operator)
        error_set(&builder->mistake, GPUFUSE_ERROR_INVALID,
                  "an operand, result or attribute was given outside an operator");
    return is_sound(builder) ? &builder->parts[part] : NULL;
}

static struct writer *value_part(struct gpufuse_builder *builder, const char *attribute) {
    return operator_part(builder, attribute ? ATTRIBUTES : OPERANDS);
}

void gpufuse_builder_operand(struct gpufuse_builder *builder, const char *name) {
    struct writer *part = operator_part(builder, OPERANDS);
    if (part)
        writer_text(part, NULL, name);
}

void gpufuse_builder_result(struct gpufuse_builder *builder, const char *name) {
    struct writer *part = operator_part(builder, RESULTS);
    if (part)
        writer_text(part, NULL, name);
}

void gpufuse_builder_integer(struct gpufuse_builder *builder, const char *attribute,
                             int64_t value) {
    struct writer *part = value_part(builder, attribute);
    if (part)
        writer_signed(part, attribute, value);
}

void gpufuse_builder_real(struct gpufuse_builder *builder, const char *attribute, double value) {
    struct writer *part = value_part(builder, attribute);
    if (part)
        writer_real(part, attribute, value);
}

void gpufuse_builder_integers(struct gpufuse_builder *builder, const char *attribute,
                              const int64_t *values, size_t count) {
    struct writer *part = value_part(builder, attribute);
    if (part)
        writer_integers(part, attribute, values, count);
}

void gpufuse_builder_reals(struct gpufuse_builder *builder, const char *attribute,
                           const double *values, size_t count) {
    struct writer *part = value_part(builder, attribute);
    if (!part)
        return;
    writer_array(part, attribute);
    for (size_t i = 0; i < count; i++)
        writer_real(part, NULL, values[i]);
    writer_end(part);
}

void gpufuse_builder_tensor(struct gpufuse_builder *builder, const char *attribute,
                            enum gpufuse_dtype dtype, const struct gpufuse_shape *shape,
                            const void *data) {
    struct writer *part = value_part(builder, attribute);
    uint64_t bytes;
    if (!part || !view_dense_bytes(dtype, shape, &bytes, &builder->mistake))
        return;
    writer_map(part, attribute);
    writer_dtype(part, "dtype", dtype);
    writer_shape(part, "shape", shape, NULL);
    writer_binary(part, "data", data, bytes);
    writer_end(part);
}

void gpufuse_builder_text(struct gpufuse_builder *builder, const char *attribute,
                          const char *value) {
    struct writer *part = value_part(builder, attribute);
    if (part && !attribute)
        error_set(&builder->mistake, GPUFUSE_ERROR_INVALID, "the text \"%s\" cannot be an operand",
                  value);
    else if (part)
        writer_text(part, attribute, value);
}

void gpufuse_builder_precision(struct gpufuse_builder *builder, const char *precision) {
    if (!is_sound(builder))
        return;
    free(builder->precision);
    if (!(builder->precision = strdup(precision)))
        error_out_of_memory(&builder->mistake);
}

void gpufuse_builder_flag(struct gpufuse_builder *builder, const char *name, bool value) {
    if (!is_sound(builder))
        return;
    if (strcmp(name, "fuse") == 0)
        builder->fuse = value;
    else if (strcmp(name, "reproducible") == 0)
        builder->reproducible = value;
    else
        error_set(&builder->mistake, GPUFUSE_ERROR_INVALID,
                  "unknown flag \"%s\"; there are \"fuse\" and \"reproducible\"", name);
}

void *gpufuse_builder_encode(struct gpufuse_builder *builder, size_t *size,
                             struct gpufuse_error *error) {
    *size = 0;
    if (!is_sound(builder)) {
        if (builder)
            error_set(error, builder->mistake.code, "%s", builder->mistake.message);
        else
            error_out_of_memory(error);
        return NULL;
    }
    end_operator(builder);
    struct writer workload = {0};
    writer_map(&workload, NULL);
    writer_unsigned(&workload, "version", 1);
    for (enum part part = INPUTS; part <= OUTPUTS; part++)
        splice_part(builder, part, &workload);
    if (builder->precision)
        writer_text(&workload, "precision", builder->precision);
    writer_bool(&workload, "fuse", builder->fuse);
    writer_bool(&workload, "reproducible", builder->reproducible);
    if (!writer_finish(&workload, error))
        writer_free(&workload);
    *size = workload.bytes.size;
    return workload.bytes.data;
}

struct gpufuse_workload *gpufuse_builder_load(struct gpufuse_builder *builder,
                                              struct gpufuse_connection *connection,
                                              const struct gpufuse_constant *constants,
                                              size_t constant_count, struct gpufuse_error *error) {
    if (!connection)
        return NULL;
    size_t size;
    void *encoded = gpufuse_builder_encode(builder, &size, error);
    struct gpufuse_workload *workload =
        gpufuse_workload_load(connection, encoded, size, constants, constant_count, error);
    free(encoded);
    return workload;
}
