/* A size is a whole number that may depend on the dimensions of a job.
 *
 * The compiler works on one job, whose numbers are *at hand*, yet makes a plan for a class of jobs.
 * So a size has a value at hand and a formula, and the compiler may learn of it only by asking:
 *
 *   - what is *sure* follows from the formulas, and so holds for every job. "No" may mean unknown.
 *   - what is *tested* is answered at hand, and leaves a guard: the plan serves only jobs that
 *     would have given the same answer.
 *   - an *estimate* steers a choice between ways that are all right.
 *
 * A size with no formula is a constant, as all are in a plan for one shape, and a zeroed one is 0.
 * Equal formulas are one pointer, so sizes can be compared and interned as bytes. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/param.h> /* MIN and MAX */

#define CLAMP(value, low, high) MAX(low, MIN(value, high))

static inline int64_t divide_up(int64_t dividend, int64_t divisor) {
    return (dividend + divisor - 1) / divisor;
}

static inline int64_t power_of_two_from(int64_t number) {
    return number <= 1 ? 1 : INT64_C(2) << (63 - __builtin_clzll((uint64_t)number - 1));
}

struct size {
    int64_t at_hand; /* for messages, and for guesses that may be wrong; it leaves no guard */
    struct polynomial *formula;
};

static inline struct size size_constant(int64_t number) {
    return (struct size){.at_hand = number};
}

static inline struct size size_itself(struct size size) {
    return size;
}

/* The macros below take sizes and plain integers alike. */
#define SIZE(x) _Generic((x), struct size : size_itself, default : size_constant)(x)

/* Arithmetic (size.c). Quotients are rounded down, or up, and their divisors are positive. */

#define PLUS(a, b) size_add(SIZE(a), 1, SIZE(b))
#define MINUS(a, b) size_add(SIZE(a), -1, SIZE(b))
#define TIMES(a, b) size_multiply(SIZE(a), SIZE(b))
#define OVER(a, b) size_divide(SIZE(a), SIZE(b))
#define OVER_UP(a, b) size_divide_up(SIZE(a), SIZE(b))
#define MODULO(a, b) size_remainder(SIZE(a), SIZE(b))
#define LESSER(a, b) size_min(SIZE(a), SIZE(b))
#define GREATER(a, b) size_max(SIZE(a), SIZE(b))

struct size size_add(struct size a, int64_t times, struct size b);
struct size size_multiply(struct size a, struct size b);
struct size size_divide(struct size a, struct size b);
struct size size_divide_up(struct size a, struct size b);
struct size size_remainder(struct size a, struct size b);
struct size size_min(struct size a, struct size b);
struct size size_max(struct size a, struct size b);

/* Any other function. It is called for jobs that fail the guards too, so it must take any number.
 */
typedef int64_t size_function(int64_t a, int64_t b);
struct size size_apply(size_function *function, struct size a, struct size b);

/* What is sure (size.c) */

#define SAME(a, b) size_same(SIZE(a), SIZE(b))
#define SURELY_AT_MOST(a, b) size_surely_at_most(SIZE(a), SIZE(b))
#define SURELY_DIVIDES(divisor, a) size_surely_divides(SIZE(divisor), SIZE(a))

static inline bool size_same(struct size a, struct size b) {
    return a.at_hand == b.at_hand && a.formula == b.formula;
}

bool size_surely_at_most(struct size a, struct size b);
bool size_surely_divides(struct size divisor, struct size a);
/* The greatest power of two up to `limit`, which is one itself, that surely divides it. */
int size_alignment(struct size a, int limit);
/* A size that surely divides both of these positive ones, and is as great as can be told. */
struct size size_common_divisor(struct size a, struct size b);

/* What is tested (guard.c) */

#define IS_EQUAL(a, b) size_is_equal(SIZE(a), SIZE(b))
#define IS_LESS(a, b) size_is_less(SIZE(a), SIZE(b))
#define IS_MULTIPLE(a, divisor) IS_EQUAL(MODULO(a, divisor), 0)
#define AT_MOST_AT_HAND(a, b) size_at_most_at_hand(SIZE(a), SIZE(b))
#define CAN_ASSUME_AT_MOST(a, b) size_can_assume_at_most(SIZE(a), SIZE(b))

bool size_is_equal(struct size a, struct size b);
bool size_is_less(struct size a, struct size b);
/* For a shortcut: what the caller does after "no" must be right in either case. */
bool size_can_assume_at_most(struct size a, struct size b);
/* For a choice that is right, or is tested again, whatever the answer. */
bool size_at_most_at_hand(struct size a, struct size b);
struct size size_magnitude(struct size a);
/* The value at hand, which the plan then requires. It is the way out for code that needs a plain
 * number, and costs a plan for each value. */
int64_t size_pin(struct size a);

/* The value for the job that stands for the class, and so the same whichever job is at hand. */
int64_t size_estimate(struct size a);
