/* Runs of a half type on their way to the tensor cores, as the words that those take. Where they
 * lie in memory as they are, they are never widened. Weights of 4 or 8 bits become f16 two at a
 * time, with the bits that their nodes would give. Anything else is computed and rounded. */
#pragma once

#include "daemon/kernels/writer/evaluate.h"

#define HALVES_EACH 8 /* in a uint4 */

/* Adds the type `halves` to the source, for a run that has been asked of memory. Between the asking
 * and the use, nothing waits for it. */
void halves_add_type(struct code *code);

/* Whether the lanes of `position` are codes that lie together and have one scale. Only such runs
 * may be longer than HALVES_EACH. */
bool halves_are_codes(struct code *code, const struct node *node, const struct index *position);
/* Names a function from an address to the uint4 there, as a family's `load_once` does. */
typedef const char *loader(struct code *code);

/* Fills a variable. `load` may be NULL, for an ordinary one. */
void halves_fetch(struct code *code, const char *variable, const struct node *node,
                  const struct index *position, loader *load);
/* Its uint4 number `part`; zeros unless `inside`, which may have no text. */
struct value halves_part(struct code *code, const char *variable, const struct node *node,
                         const struct index *position, int part, struct value inside);

/* Codes of 4 bits take fewer instructions to widen in the order 0 4 1 5 2 6 3 7. The last function
 * puts a uint4 of the other factor in that order. */
bool halves_are_nibbles(struct code *code, const struct node *node, const struct index *position);
struct value halves_part_shuffled(struct code *code, const char *variable, const struct node *node,
                                  const struct index *position, int part, struct value inside);
struct value halves_shuffle(struct code *code, struct value words);
