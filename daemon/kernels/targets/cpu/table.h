/* Long pointwise work on one byte has only 256 results, or so many for each channel of a picture. A
 * work-group that has many elements computes those once, with the same code, and looks them up. */
#pragma once

#include "daemon/kernels/kinds/kind.h"

/* Whether the group has such work. */
bool table_pays(const struct group *group);
/* If so, fills the table, and has evaluate.c use it from here on. */
void table_fill(struct code *code);
