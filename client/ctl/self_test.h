/* gpufusectl doctor --self-test: puts the questions of known_answers.h to the daemon, as any client
 * would, and compares every element that comes back. */
#pragma once

#include "client/ctl/session.h"

/* Calls `report` with a sentence for each question and type. It ends early if the daemon does. */
void self_test_run(struct session *session,
                   void (*report)(void *context, bool passed, const char *finding), void *context);
