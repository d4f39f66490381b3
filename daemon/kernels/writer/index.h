/* Index arithmetic. An index is a sum of atoms times factors, plus a constant, and it knows its
 * range. That lets most of the divisions that views call for cancel before any text is written, and
 * shows whether the lanes of a vector are neighbours in memory, and how they are aligned.
 *
 * Indices are interned: equal ones are the same pointer. */
#pragma once

#include "daemon/kernels/writer/code.h"

enum atom_kind { ATOM_VARIABLE, ATOM_LANE, ATOM_QUOTIENT, ATOM_REMAINDER, ATOM_CLAMP };

struct atom {
    int64_t kind;
    int64_t low, high;
    int64_t lanes;
    const char *name;           /* of a variable */
    const struct index *source; /* of the last three */
    int64_t divisor, floor, ceiling;
    int64_t serial;
};

struct term {
    const struct atom *atom;
    int64_t factor;
};

struct index {
    int64_t low, high, lanes;
    int64_t constant, term_count;
    struct term terms[];
};

const struct index *index_constant(struct code *code, int64_t constant);
/* A variable of the kernel, with values from 0 to count - 1. */
const struct index *index_variable(struct code *code, const char *name, int64_t count, int lanes);
/* The positions of the lanes of vector number `vector`. */
const struct index *index_lanes(struct code *code, const struct index *vector, int lanes);

/* a * factor + b */
const struct index *index_scale_add(struct code *code, const struct index *a, int64_t factor,
                                    const struct index *b);
const struct index *index_offset(struct code *code, const struct index *a, int64_t offset);

struct division {
    const struct index *quotient, *remainder;
};

struct division index_divide(struct code *code, const struct index *a, int64_t divisor);

const struct index *index_clamp(struct code *code, const struct index *a, int64_t floor,
                                int64_t ceiling);

/* `result` is a - start where that is from 0 to count - 1, and elsewhere some value in that range.
 * The former holds where `tested` equals `limited`; they are one pointer if it always does. */
struct confinement {
    const struct index *result, *tested, *limited;
};

struct confinement index_confine(struct code *code, const struct index *a, int64_t start,
                                 int64_t count);

const struct index *index_locate(struct code *code, const struct layout *layout,
                                 const struct index *position);

/* The index of the first lane if the others follow it one by one; else NULL. */
const struct index *index_first_lane(struct code *code, const struct index *a);
/* The greatest power of two, up to `limit`, that always divides it. */
int index_alignment(const struct index *a, int limit);

/* In index_text.c: writes what is needed to compute the index, and returns its name. */
const char *index_text(struct code *code, const struct index *a);
struct value index_value(struct code *code, const struct index *a);
/* Declares a variable with the value of `text`. */
const struct index *index_declare(struct code *code, const char *stem, int64_t count,
                                  const char *text);
