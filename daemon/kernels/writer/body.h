/* A kernel as a function that a convoy calls (kernels/convoy.h). Its work-group is that of a
 * ticket, and its local memory a struct, so that all bodies can have the same. */
#pragma once

#include "daemon/kernels/writer/code.h"

/* What comes before this in a body may read nothing but weights, and write nothing. It must stand
 * under no condition. A body that does not call it waits before all else; a kernel never waits. */
void body_await_turn(struct code *code);

/* NULL if it cannot be one. */
const char *body_text(struct code *code);
