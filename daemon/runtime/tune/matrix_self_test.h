/* NVIDIA documents none of the matrix steps for OpenCL, so each is proved before it is used: a
 * small product of f16 matrices, planned for that step, must equal the host's. The cache keeps the
 * outcome for that device, driver and kernel. */
#pragma once

#include "daemon/runtime/models/engine.h"

const char *matrix_step_name(enum matrix_step step);
bool matrix_step_parse(const char *name, enum matrix_step *step);

/* Blocks. Lowers the step of `target`, the device's own, to the highest that passes, along with
 * those before it; and its tiles to the local memory that is reported, if only those pass. Nothing
 * else may be using the engine. */
void matrix_self_test_run(const struct engine *engine, struct target *target);
