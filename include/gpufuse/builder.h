/* Writes a workload, one declaration or operator at a time:
 *
 *     gpufuse_builder_op(builder, "Mul", "scaled", "x", NULL);      scaled = Mul(x,
 *     gpufuse_builder_real(builder, GPUFUSE_OPERAND, 0.125);                     0.125)
 *     gpufuse_builder_op(builder, "Softmax", "y", "scaled", NULL);  y = Softmax(scaled,
 *     gpufuse_builder_integer(builder, "axis", -1);                             axis=-1)
 *
 * A builder copies what it is given and serves one thread at a time. It remembers its first
 * mistake, which gpufuse_builder_load or gpufuse_builder_encode reports. */
#ifndef GPUFUSE_BUILDER_H
#define GPUFUSE_BUILDER_H

#include <gpufuse/gpufuse.h>

#ifdef __cplusplus
extern "C" {
#endif

struct gpufuse_builder;

/* NULL if memory ran out, which the other calls accept and report like any mistake. */
GPUFUSE_API struct gpufuse_builder *gpufuse_builder_new(void);
GPUFUSE_API void gpufuse_builder_free(struct gpufuse_builder *builder);

/* `symbols` is NULL, or has for each axis NULL or the name of a dimension that each job sets. */
GPUFUSE_API void gpufuse_builder_input(struct gpufuse_builder *builder, const char *name,
                                       enum gpufuse_dtype dtype, const struct gpufuse_shape *shape,
                                       const char *const *symbols);
/* Declares a constant. Its elements are bound by name, at load. */
GPUFUSE_API void gpufuse_builder_constant(struct gpufuse_builder *builder, const char *name,
                                          enum gpufuse_dtype dtype,
                                          const struct gpufuse_shape *shape);
GPUFUSE_API void gpufuse_builder_output(struct gpufuse_builder *builder, const char *name);

/* Begins an operator, with the name of its first result and those of its first operands, up to a
 * NULL. The calls below add to the operator that was begun last. */
GPUFUSE_API void gpufuse_builder_op(struct gpufuse_builder *builder, const char *type,
                                    const char *result, ...) __attribute__((sentinel));
/* The next operand, or the next result. NULL skips an optional one. */
GPUFUSE_API void gpufuse_builder_operand(struct gpufuse_builder *builder, const char *name);
GPUFUSE_API void gpufuse_builder_result(struct gpufuse_builder *builder, const char *name);

/* A value for the named attribute or, with GPUFUSE_OPERAND, for the next operand. */
#define GPUFUSE_OPERAND NULL
GPUFUSE_API void gpufuse_builder_integer(struct gpufuse_builder *builder, const char *attribute,
                                         int64_t value);
GPUFUSE_API void gpufuse_builder_real(struct gpufuse_builder *builder, const char *attribute,
                                      double value);
GPUFUSE_API void gpufuse_builder_integers(struct gpufuse_builder *builder, const char *attribute,
                                          const int64_t *values, size_t count);
GPUFUSE_API void gpufuse_builder_reals(struct gpufuse_builder *builder, const char *attribute,
                                       const double *values, size_t count);
GPUFUSE_API void gpufuse_builder_tensor(struct gpufuse_builder *builder, const char *attribute,
                                        enum gpufuse_dtype dtype, const struct gpufuse_shape *shape,
                                        const void *data);
/* Attributes only. Types, such as the `to` of Cast, go by name. */
GPUFUSE_API void gpufuse_builder_text(struct gpufuse_builder *builder, const char *attribute,
                                      const char *value);

/* What the operands of contractions may be rounded to: "tf32" or "f16". */
GPUFUSE_API void gpufuse_builder_precision(struct gpufuse_builder *builder, const char *precision);
/* "fuse" or "reproducible". */
GPUFUSE_API void gpufuse_builder_flag(struct gpufuse_builder *builder, const char *name,
                                      bool value);

/* The workload in msgpack, `*size` bytes, for the caller to free(). */
GPUFUSE_API void *gpufuse_builder_encode(struct gpufuse_builder *builder, size_t *size,
                                         struct gpufuse_error *error);
/* Encodes, and calls gpufuse_workload_load. */
GPUFUSE_API struct gpufuse_workload *gpufuse_builder_load(struct gpufuse_builder *builder,
                                                          struct gpufuse_connection *connection,
                                                          const struct gpufuse_constant *constants,
                                                          size_t constant_count,
                                                          struct gpufuse_error *error);

#ifdef __cplusplus
}
#endif
#endif
