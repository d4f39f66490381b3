/* Index arithmetic. An index is a sum of atoms times factors, plus a constant, and it knows its
 * range. That lets most of the divisions that views call for cancel before any text is written, and
 * shows whether the lanes of a vector are neighbours in memory, and how they are aligned.
 *
 * Factors and ranges are sizes, and only what is sure of them is used. So the text is right for a
 * whole class of jobs, and shows nothing of the one at hand.
 *
 * Indices are interned: equal ones are the same pointer. */
#pragma once

#include "daemon/kernels/writer/code.h"

enum atom_kind { ATOM_VARIABLE, ATOM_LANE, ATOM_RUN, ATOM_QUOTIENT, ATOM_REMAINDER, ATOM_CLAMP };

struct atom {
    int64_t kind;
    struct size low, high;
    int64_t lanes;
    const char *name;           /* of a variable */
    const struct index *source; /* of the last four; a run's is its start (run.h) */
    struct size divisor, floor, ceiling;
    const struct index *complement; /* of a variable, or NULL: their sum is a multiple of `grain` */
    int64_t grain, serial;
};

struct term {
    const struct atom *atom;
    struct size factor;
};

struct index {
    struct size low, high, constant;
    int64_t lanes, term_count;
    struct term terms[];
};

/* Of a count that is 0, in code that then never runs, this is no bound. */
struct size last_below(struct size count);

const struct index *index_of_atom(struct code *code, struct atom atom);
const struct index *index_constant(struct code *code, struct size constant);
/* A variable of the kernel, with values from 0 to count - 1. */
const struct index *index_variable(struct code *code, const char *name, struct size count,
                                   int lanes);
/* The same, where adding `complement` always gives a multiple of `grain`. */
const struct index *index_completing(struct code *code, const char *name, struct size count,
                                     const struct index *complement, int grain);
/* The positions of the lanes of vector number `vector`. */
const struct index *index_lanes(struct code *code, const struct index *vector, int lanes);

/* a * factor + b */
const struct index *index_scale_add(struct code *code, const struct index *a, struct size factor,
                                    const struct index *b);
const struct index *index_offset(struct code *code, const struct index *a, struct size offset);

struct division {
    const struct index *quotient, *remainder;
};

struct division index_divide(struct code *code, const struct index *a, struct size divisor);

const struct index *index_clamp(struct code *code, const struct index *a, struct size floor,
                                struct size ceiling);

/* `result` is a - start where that is from 0 to count - 1, and elsewhere some value in that range.
 * The former holds where `tested` equals `limited`; they are one pointer if it always does. */
struct confinement {
    const struct index *result, *tested, *limited;
};

struct confinement index_confine(struct code *code, const struct index *a, struct size start,
                                 struct size count);

const struct index *index_locate(struct code *code, const struct layout *layout,
                                 const struct index *position);

/* Of lanes that are evenly spaced; else `first` is NULL. */
struct progression {
    const struct index *first;
    struct size step;
};

struct progression index_progression(struct code *code, const struct index *a);
/* The index of the first lane if the others follow it one by one; else NULL. */
const struct index *index_first_lane(struct code *code, const struct index *a);
/* The greatest power of two, up to `limit`, that always divides it. */
int index_alignment(struct code *code, const struct index *a, int limit);

/* In index_text.c: writes what is needed to compute the index, and returns its name. */
const char *index_text(struct code *code, const struct index *a);
struct value index_value(struct code *code, const struct index *a);
/* Declares a variable with the value of `text`. */
const struct index *index_declare(struct code *code, const char *stem, struct size count,
                                  const char *text);

/* These take plain integers too. */
#define index_constant(code, constant) index_constant(code, SIZE(constant))
#define index_variable(code, name, count, lanes) index_variable(code, name, SIZE(count), lanes)
#define index_scale_add(code, a, factor, b) index_scale_add(code, a, SIZE(factor), b)
#define index_offset(code, a, offset) index_offset(code, a, SIZE(offset))
#define index_declare(code, stem, count, text) index_declare(code, stem, SIZE(count), text)
