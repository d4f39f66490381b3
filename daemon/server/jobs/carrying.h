/* What a submission has to do with a state (objects/state.h).
 *
 * The state is whatever the connection's earlier jobs leave, so the submission waits for the end of
 * those that use it, and only then are its operands bound and arranged. The state's outputs are
 * unbound ones that go to the state in place of the client, or else lie in place (homes.h). Reading
 * and setting are jobs of a copier, with one side in the state. */
#pragma once

#include "daemon/server/objects/state.h"

struct submission;

enum state_use { STATE_UNCHANGED, STATE_RUN, STATE_READ, STATE_SET, STATE_CUT };

/* All zeros is none. */
struct carrying {
    struct client_state *state; /* a reference */
    enum state_use use;
    struct state_member *member; /* that is read or set */
    const char *dimension;       /* that is cut, to `length` */
    uint64_t length;
    bool is_prepared;
};

static inline bool carrying_changes_state(const struct carrying *carrying) {
    return carrying->use != STATE_UNCHANGED && carrying->use != STATE_READ;
}

bool carrying_must_wait(const struct submission *submission);
/* Once it need not wait. It may send the submission away, and is then to be called again. */
void carrying_prepare(struct submission *submission);
/* Whether the state can take the outputs, once they have been made. If not, the job has failed. */
bool carrying_check(struct submission *submission);
/* When the job has run: checks those of a script, and keeps them out of the reply. */
bool carrying_claim(struct submission *submission);
/* Gives the state its outputs, or else the failure. */
void carrying_conclude(struct submission *submission, struct failure *failure);
