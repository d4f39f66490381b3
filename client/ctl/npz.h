/* NumPy's NPZ format: a zip archive in which each array is an NPY file, NAME.npy.
 *
 * It is here and not in libgpufuse-import, so that the client libraries need no libzip. */
#pragma once

#include "client/ctl/session.h"
#include "client/import/arrays.h"

/* By its first bytes. A pipe is never one, and is left unread. */
bool npz_recognise(const char *path);
bool npz_holds(struct session *session, const char *path, const char *name);

/* The array called `name`, or else the only one if savez named it. NULL with the session's error.
 */
struct gpufuse_array *npz_read(struct session *session, const char *path, const char *name);

/* Not compressed, as by savez. A failure leaves an earlier file as it was. */
void npz_write(struct session *session, const char *path, const struct named_array *arrays,
               size_t count);
