/* A kernel whose one work-item does the work of the whole work-group, in a function of its own.
 *
 * A CPU's driver turns a work-group into loops round pieces of the kernel. PoCL cuts even inner
 * loops so, and keeps their variables in memory; and it compiles all that three times. It does
 * neither to a function that is not inlined. */
#pragma once

#include "daemon/kernels/writer/code.h"

/* The text of that function and of the kernel, from the kernel's statements. NULL if they need more
 * of the driver than a work-item's place. */
const char *lone_item_text(struct code *code, const char *name, const char *statements);
