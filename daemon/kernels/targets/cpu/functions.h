/* The CPU's fast functions: see `function` in writer/family.h. */
#pragma once

#include "daemon/kernels/writer/code.h"

const char *cpu_builtin(struct code *code, const char *name, enum gpufuse_dtype dtype, int lanes);
const char *cpu_function(struct code *code, enum scalar scalar, int lanes);
