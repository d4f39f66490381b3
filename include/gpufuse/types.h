/* The vocabulary that clients and the daemon share: element types, shapes and errors.
 * The numbers in these enumerations are part of the ABI; new ones are only ever appended. */
#ifndef GPUFUSE_TYPES_H
#define GPUFUSE_TYPES_H

#include <stdint.h>

#ifndef GPUFUSE_API
#define GPUFUSE_API __attribute__((visibility("default")))
#endif

#define GPUFUSE_MAX_RANK 8

enum gpufuse_dtype {
    GPUFUSE_BOOL,
    GPUFUSE_U8,
    GPUFUSE_I8,
    GPUFUSE_U16,
    GPUFUSE_I16,
    GPUFUSE_U32,
    GPUFUSE_I32,
    GPUFUSE_U64,
    GPUFUSE_I64,
    GPUFUSE_F16,
    GPUFUSE_BF16,
    GPUFUSE_F32,
    GPUFUSE_F64,
    /* Types of a workload's tensors, two to a byte, the first in its low half. Memory is bound to
     * them as the GPUFUSE_U8 vector of those bytes. */
    GPUFUSE_U4,
    GPUFUSE_I4
};

/* Row-major. A rank of 0 is a single element. */
struct gpufuse_shape {
    int rank;
    int64_t dims[GPUFUSE_MAX_RANK];
};

enum gpufuse_code {
    GPUFUSE_OK,
    GPUFUSE_ERROR_INVALID,     /* a malformed request, workload, file or binding */
    GPUFUSE_ERROR_UNSUPPORTED, /* well formed, but beyond this version or this device */
    GPUFUSE_ERROR_LIMIT,       /* past a stated limit or quota */
    GPUFUSE_ERROR_MEMORY,      /* host or device memory ran out */
    GPUFUSE_ERROR_INDEX,       /* a job met an index outside its tensor */
    GPUFUSE_ERROR_DEVICE,      /* the driver failed to build or run a kernel */
    GPUFUSE_ERROR_CONNECTION,  /* no daemon answers, or the connection to it was lost */
    GPUFUSE_ERROR_STALE,       /* a handle that was released, or is from an earlier connection */
    GPUFUSE_ERROR_NOT_FOUND,   /* no such published name, ticket or cache entry */
    GPUFUSE_ERROR_DENIED,      /* this user may not do that */
    GPUFUSE_ERROR_TIMEOUT,     /* a wait ran out; the job itself goes on */
    GPUFUSE_ERROR_CANCELLED,   /* the job was cancelled */
    GPUFUSE_ERROR_DEADLINE,    /* the job had not started by its deadline */
    GPUFUSE_ERROR_SYSTEM       /* the operating system or the cache's disk failed */
};

struct gpufuse_error {
    enum gpufuse_code code;
    char message[1020]; /* a sentence that names the cause */
};

#endif
