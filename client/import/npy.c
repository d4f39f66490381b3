/* NumPy's NPY format: a signature, a version, the length of a header, the header (a Python
 * dictionary with the keys descr, fortran_order and shape), then the elements.
 *
 * NPY has no bf16. ml_dtypes saves it as two opaque bytes, "<V2", and so do we. */
#include "client/import/npy.h"

#include "proto/dtype.h"
#include "proto/error.h"

#include <ctype.h>
#include <inttypes.h>

static const char signature[] = "\x93NUMPY";
enum { SIGNATURE_SIZE = 6, LENGTH_OFFSET = 8, SHORTEST_FILE = 12, HEADER_ALIGNMENT = 64 };

static const char *const descriptors[DTYPE_COUNT] = {
    [GPUFUSE_BOOL] = "b1", [GPUFUSE_U8] = "u1",  [GPUFUSE_I8] = "i1",   [GPUFUSE_U16] = "u2",
    [GPUFUSE_I16] = "i2",  [GPUFUSE_U32] = "u4", [GPUFUSE_I32] = "i4",  [GPUFUSE_U64] = "u8",
    [GPUFUSE_I64] = "i8",  [GPUFUSE_F16] = "f2", [GPUFUSE_BF16] = "V2", [GPUFUSE_F32] = "f4",
    [GPUFUSE_F64] = "f8",
};

struct element_order {
    bool big_endian, column_major;
};

bool npy_recognise(struct bytes file) {
    return file.size >= SHORTEST_FILE && memcmp(file.data, signature, SIGNATURE_SIZE) == 0;
}

static bool header_malformed(struct gpufuse_error *error, const char *key) {
    return error_set(error, GPUFUSE_ERROR_INVALID, "its NPY header has no valid '%s'", key);
}

/* The text of the value of `key`, or "" if there is none. */
static const char *header_value(const char *header, const char *key) {
    const char *found = strstr(header, key);
    return found ? found + strlen(key) + strspn(found + strlen(key), "'\": ") : "";
}

static bool header_parse_type(const char *header, struct gpufuse_array *array,
                              struct element_order *order, struct gpufuse_error *error) {
    const char *text = header_value(header, "descr");
    order->big_endian = text[0] == '>';
    text += strspn(text, "<>|=");
    size_t length = strcspn(text, "'\"");
    for (int dtype = 0; dtype < DTYPE_COUNT; dtype++) {
        if (length == 2 && memcmp(text, descriptors[dtype], length) == 0) {
            array->dtype = (enum gpufuse_dtype)dtype;
            return true;
        }
    }
    return error_set(error, GPUFUSE_ERROR_UNSUPPORTED,
                     "its elements have the type '%.*s'; expected booleans, integers or floats",
                     (int)length, text);
}

static bool header_parse_shape(const char *header, struct gpufuse_array *array,
                               struct gpufuse_error *error) {
    const char *text = header_value(header, "shape");
    if (*text != '(')
        return header_malformed(error, "shape");
    text += 1 + strspn(text + 1, " ");
    while (isdigit((unsigned char)*text)) {
        char *end;
        if (!array_add_axis(array, strtoll(text, &end, 10), error))
            return false;
        text = end + strspn(end, "L, "); /* Python 2 wrote 3L */
    }
    return *text == ')' ? array_measure(array, error) : header_malformed(error, "shape");
}

static bool header_parse(const char *header, struct gpufuse_array *array,
                         struct element_order *order, struct gpufuse_error *error) {
    const char *fortran = header_value(header, "fortran_order");
    order->column_major = strncmp(fortran, "True", 4) == 0;
    if (!order->column_major && strncmp(fortran, "False", 5) != 0)
        return header_malformed(error, "fortran_order");
    return header_parse_type(header, array, order, error) &&
           header_parse_shape(header, array, error);
}

static void elements_swap_bytes(char *data, size_t size, size_t width) {
    for (char *element = data; element < data + size; element += width) {
        for (size_t low = 0, high = width - 1; low < high; low++, high--) {
            char byte = element[low];
            element[low] = element[high];
            element[high] = byte;
        }
    }
}

/* Walks the source in its own order, first axis fastest, and keeps the row-major place in step. */
static void elements_to_row_major(const struct gpufuse_array *array, const char *source,
                                  char *target) {
    const struct gpufuse_shape *shape = &array->shape;
    size_t width = dtype_size(array->dtype);
    size_t strides[GPUFUSE_MAX_RANK] = {0};
    size_t stride = width;
    for (int axis = shape->rank - 1; axis >= 0; axis--) {
        strides[axis] = stride;
        stride *= (size_t)shape->dims[axis];
    }
    int64_t index[GPUFUSE_MAX_RANK] = {0};
    size_t place = 0;
    for (size_t read = 0; read < array->size; read += width) {
        memcpy(target + place, source + read, width);
        for (int axis = 0; axis < shape->rank; axis++) {
            place += strides[axis];
            if (++index[axis] < shape->dims[axis])
                break;
            place -= strides[axis] * (size_t)index[axis];
            index[axis] = 0;
        }
    }
}

static bool elements_arrange(msgpack_zone *zone, struct bytes file, size_t start,
                             struct element_order order, struct gpufuse_array *array,
                             struct gpufuse_error *error) {
    size_t width = dtype_size(array->dtype);
    char *data = file.data + start;
    if (start % width != 0)
        data = memmove(file.data, data, array->size);
    if (order.big_endian)
        elements_swap_bytes(data, array->size, width);
    array->data = data;
    if (order.column_major) {
        char *rows = zone_allocate(zone, array->size, error);
        if (!rows)
            return false;
        elements_to_row_major(array, data, rows);
        array->data = rows;
    }
    return true;
}

bool npy_decode(msgpack_zone *zone, struct bytes file, struct gpufuse_array *array,
                struct gpufuse_error *error) {
    int version = (unsigned char)file.data[SIGNATURE_SIZE];
    if (version < 1 || version > 3)
        return error_set(error, GPUFUSE_ERROR_UNSUPPORTED,
                         "it is NPY version %d; expected 1, 2 or 3", version);
    enum gpufuse_dtype length_type = version == 1 ? GPUFUSE_U16 : GPUFUSE_U32;
    size_t length = (size_t)element_load(length_type, file.data + LENGTH_OFFSET, 0).integer;
    size_t header_start = LENGTH_OFFSET + dtype_size(length_type);
    size_t start = header_start + length;
    if (start > file.size)
        return error_set(error, GPUFUSE_ERROR_INVALID, "it ends inside its NPY header");

    const char *header = zone_copy_text(zone, file.data + header_start, length, error);
    struct element_order order = {0};
    if (!header || !header_parse(header, array, &order, error))
        return false;
    if (file.size - start != array->size)
        return error_set(error, GPUFUSE_ERROR_INVALID,
                         "it has %zu bytes of elements, but its type and shape need %zu",
                         file.size - start, array->size);
    return elements_arrange(zone, file, start, order, array, error);
}

size_t npy_header(char header[NPY_HEADER_CAPACITY], const struct gpufuse_array *array) {
    char *text = header + LENGTH_OFFSET + 2, *end = text;
    end += sprintf(end, "{'descr': '%c%s', 'fortran_order': False, 'shape': (",
                   dtype_size(array->dtype) == 1 ? '|' : '<', descriptors[array->dtype]);
    for (int axis = 0; axis < array->shape.rank; axis++)
        end += sprintf(end, "%" PRId64 ", ", array->shape.dims[axis]);
    end = stpcpy(end, ")}");
    while ((end + 1 - header) % HEADER_ALIGNMENT != 0)
        *end++ = ' ';
    *end++ = '\n';

    const char version[] = {1, 0};
    memcpy(mempcpy(header, signature, SIGNATURE_SIZE), version, sizeof version);
    element_store(GPUFUSE_U16, header + LENGTH_OFFSET, 0, (union element){.integer = end - text});
    return (size_t)(end - header);
}

void npy_write(FILE *stream, const struct gpufuse_array *array) {
    char header[NPY_HEADER_CAPACITY];
    (void)fwrite(header, 1, npy_header(header, array), stream);
    (void)fwrite(array->data, 1, array->size, stream);
}
