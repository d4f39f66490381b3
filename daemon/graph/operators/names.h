/* The operators' names alone, for an importer that must say what a model needs and we lack. */
#pragma once

static const char *const operator_names[] = {
#define OPERATOR(name, ...) #name,
#include "daemon/graph/operators/operators.def"
#undef OPERATOR
};

#define OPERATOR_COUNT (sizeof operator_names / sizeof *operator_names)
