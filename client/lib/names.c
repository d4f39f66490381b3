/* The names and sizes that programs and bindings would otherwise have to copy. */
#include "proto/dtype.h"
#include "proto/error.h"

#include <gpufuse/gpufuse.h>

const char *gpufuse_version(void) {
    return GPUFUSE_VERSION;
}

const char *gpufuse_code_name(enum gpufuse_code code) {
    return error_code_name(code);
}

const char *gpufuse_dtype_name(enum gpufuse_dtype dtype) {
    return (unsigned)dtype < DTYPE_COUNT_WITH_PACKED ? dtype_name(dtype) : NULL;
}

size_t gpufuse_dtype_size(enum gpufuse_dtype dtype) {
    return (unsigned)dtype < DTYPE_COUNT ? dtype_size(dtype) : 0;
}
