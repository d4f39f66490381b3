/* Waiting for jobs: with a deadline, until the program interrupts, or in an event loop. */
#pragma once

#include "client/lib/receive.h"

/* False, with GPUFUSE_ERROR_TIMEOUT, past the deadline or if the program interrupts. */
bool wait_goes_on(struct gpufuse_connection *connection, int64_t deadline,
                  struct gpufuse_error *error);
/* With `lock` held, which it lets go of meanwhile. Takes replies for a while, as receive_replies
 * does, and then says whether to go on. */
bool job_await_news(struct gpufuse_job *job, int64_t deadline, struct gpufuse_error *error);
/* Waits for the outcome of a request that the library made for itself. If the wait is given up,
 * nobody hears of that outcome. */
bool job_conclude(struct gpufuse_job *job, int64_t deadline, struct gpufuse_error *error);
