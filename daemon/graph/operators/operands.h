/* What a lowering reads: the operands and attributes of the operation at hand. Their types were
 * checked when the graph was loaded. Their values and shapes are checked here, for each job. */
#pragma once

#include "daemon/graph/primitives/formula.h"

#include <inttypes.h>

/* Refuses the operation unless the condition holds. */
#define REQUIRE(builder, condition, ...)                                                           \
    ((condition) ? (void)0 : arena_refuse((builder)->arena, __VA_ARGS__))
#define SHAPE_TEXT(tensor) shape_text((tensor).node->builder->arena, tensor_shape(tensor))

bool attribute_is_given(const struct builder *builder, const char *name);
/* An integer, or the place of a choice among its like. */
int64_t attribute_integer(const struct builder *builder, const char *name);
double attribute_real(const struct builder *builder, const char *name);
const char *attribute_text(const struct builder *builder, const char *name);
struct shape attribute_list(struct builder *builder, const char *name, struct shape otherwise);
/* A list with as many entries as `otherwise` has. */
struct shape attribute_tuple(struct builder *builder, const char *name, struct shape otherwise);
/* The attribute "axis", from 0 to rank - 1. */
int attribute_axis(struct builder *builder, int rank);

/* `what` is the operand's name in errors. An operand that is left out gives `otherwise`. */
struct tensor operand_scalar(struct tensor x, const char *what);
struct tensor operand_vector(struct tensor x, const char *what, struct size length);
struct tensor operand_shaped(struct tensor x, const char *what, struct shape shape);
/* These two pin the element, where operand_size keeps its formula. */
union element operand_element(struct tensor x, const char *what, int64_t position);
double operand_real(struct tensor x, const char *what, int64_t position);
struct size operand_size(struct tensor x, const char *what, int64_t position);
struct shape operand_list(struct tensor x, const char *what, struct shape otherwise);
/* A list of sizes, none of them negative. */
struct shape operand_shape(struct tensor x, const char *what);
void operand_require_rank(struct tensor x, const char *what, int least, int most);
/* `x` in a type that arithmetic can mix with `other`. */
struct tensor operand_like(struct tensor x, struct tensor other);
/* [batch, head, token, depth], from that or from [batch, token, head * depth]. */
struct tensor operand_heads(struct tensor x, const char *what, int64_t heads);
/* As Gather: the axes of `indices` take the place of `axis`. One out of range fails the job. */
struct tensor operand_pick(struct tensor x, int axis, struct tensor indices);
/* The indices as i64, if they are within `length`; else the job fails. */
struct tensor operand_below(struct tensor indices, struct size length);

/* Negative axes count from the end. Refuses those out of range, and repeats. */
int axis_resolve(struct builder *builder, int64_t axis, int rank);
struct axes axes_resolve(struct builder *builder, struct shape axes, int rank);
/* Here an axis may be listed twice. */
axis_set axes_as_set(struct builder *builder, struct shape axes, int rank);
struct shape shape_without(struct shape shape, axis_set axes);
/* A place between 0 and `length`, where a negative one counts from the end. */
struct size position_resolve(struct size position, struct size length);

/* The type that the workload gives to the operation's first result, or that holds it if it is
 * packed. */
enum gpufuse_dtype result_dtype(const struct builder *builder);
/* A cast to that type. As with wider ones, reals saturate at the ends of 4 bits, and integers wrap.
 */
struct tensor result_cast(struct tensor x);
bool result_is_wanted(const struct builder *builder, size_t output);
