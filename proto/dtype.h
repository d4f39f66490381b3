/* Element types: their names, sizes and bit patterns on the host. */
#pragma once

#include <gpufuse/types.h>
#include <stdbool.h>
#include <stddef.h>

/* A view has one of the first types. The packed ones after them are known only within workloads. */
#define DTYPE_COUNT (GPUFUSE_F64 + 1)
#define DTYPE_COUNT_WITH_PACKED (GPUFUSE_I4 + 1)

const char *dtype_name(enum gpufuse_dtype dtype);
bool dtype_parse(const char *name, size_t length, enum gpufuse_dtype *dtype);
bool dtype_parse_with_packed(const char *name, size_t length, enum gpufuse_dtype *dtype);
size_t dtype_size(enum gpufuse_dtype dtype); /* rounded up */
size_t dtype_bytes(enum gpufuse_dtype dtype, size_t count);
bool dtype_is_packed(enum gpufuse_dtype dtype);
/* The byte that holds an element of a packed type; any other type is its own. */
enum gpufuse_dtype dtype_unpacked(enum gpufuse_dtype dtype);
bool dtype_is_float(enum gpufuse_dtype dtype);
bool dtype_is_half(enum gpufuse_dtype dtype);   /* f16 or bf16 */
bool dtype_is_signed(enum gpufuse_dtype dtype); /* a signed integer */

/* One element on the host: `real` for the floating types, `integer` for the others. A u64 above
 * INT64_MAX keeps its bits. */
union element {
    double real;
    int64_t integer;
};

/* `data` needs no alignment. Stores round to nearest even, and wrap integers. Packed elements are
 * stored in their order. */
union element element_load(enum gpufuse_dtype dtype, const void *data, size_t index);
void element_store(enum gpufuse_dtype dtype, void *data, size_t index, union element value);
