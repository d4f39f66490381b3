#include "daemon/graph/workload/document.h"

#include "proto/message.h"

#include <ctype.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>

#define COMPARED_LETTERS 40

/* Levenshtein's distance, blind to case. */
static size_t distance(const char *a, const char *b) {
    size_t a_length = strnlen(a, COMPARED_LETTERS), b_length = strnlen(b, COMPARED_LETTERS);
    size_t row[COMPARED_LETTERS + 1];
    for (size_t j = 0; j <= b_length; j++)
        row[j] = j;
    for (size_t i = 0; i < a_length; i++) {
        size_t diagonal = row[0]++;
        for (size_t j = 0; j < b_length; j++) {
            size_t changed =
                diagonal + (tolower((unsigned char)a[i]) != tolower((unsigned char)b[j]));
            diagonal = row[j + 1];
            row[j + 1] = MIN(changed, MIN(row[j], row[j + 1]) + 1);
        }
    }
    return row[b_length];
}

void document_refuse_unknown(struct arena *arena, const char *kind, const char *word,
                             const char *const *known, size_t count) {
    if (count == 0)
        arena_refuse(arena, "unknown %s '%.200s': there is none to choose from", kind, word);
    size_t nearest = 0, least = SIZE_MAX;
    for (size_t i = 0; i < count; i++) {
        size_t edits = distance(word, known[i]);
        if (edits < least) {
            least = edits;
            nearest = i;
        }
    }
    arena_refuse(arena, "unknown %s '%.200s'; the nearest known one is '%.200s'", kind, word,
                 known[nearest]);
}

static const char *describe(struct arena *arena, const msgpack_object *value) {
    switch (value->type) {
    case MSGPACK_OBJECT_NIL:
        return "null";
    case MSGPACK_OBJECT_BOOLEAN:
        return value->via.boolean ? "true" : "false";
    case MSGPACK_OBJECT_POSITIVE_INTEGER:
        return arena_print(arena, "%" PRIu64, value->via.u64);
    case MSGPACK_OBJECT_NEGATIVE_INTEGER:
        return arena_print(arena, "%" PRId64, value->via.i64);
    case MSGPACK_OBJECT_FLOAT32:
    case MSGPACK_OBJECT_FLOAT64:
        return arena_print(arena, "%.9g", value->via.f64);
    case MSGPACK_OBJECT_STR:
        return arena_print(arena, "'%.*s'", (int)MIN(value->via.str.size, 200), value->via.str.ptr);
    case MSGPACK_OBJECT_ARRAY:
        return "a list";
    case MSGPACK_OBJECT_MAP:
        return "a map";
    default:
        return "raw bytes";
    }
}

static noreturn void refuse(struct arena *arena, const msgpack_object *value, const char *what,
                            const char *expected) {
    arena_refuse(arena, "%s must be %s, not %s", what, expected, describe(arena, value));
}

void document_check_keys(struct arena *arena, const msgpack_object *map, const char *kind,
                         const char *const *known) {
    if (map->type != MSGPACK_OBJECT_MAP)
        arena_refuse(arena, "expected a map of %ss, not %s", kind, describe(arena, map));
    uint64_t seen = 0;
    for (size_t i = 0; i < map->via.map.size; i++) {
        const msgpack_object *key = &map->via.map.ptr[i].key;
        size_t place = 0;
        while (known[place] && !message_text_is(key, known[place]))
            place++;
        if (!known[place])
            document_refuse_unknown(arena, kind, document_text(arena, key, "a key"), known, place);
        if (seen >> place & 1)
            arena_refuse(arena, "the %s '%s' is given twice", kind, known[place]);
        seen |= UINT64_C(1) << place;
    }
}

const msgpack_object *document_require(struct arena *arena, const msgpack_object *map,
                                       const char *key) {
    const msgpack_object *value = message_find(map, key);
    if (!value)
        arena_refuse(arena, "the key '%s' is missing", key);
    return value;
}

msgpack_object_array document_list(struct arena *arena, const msgpack_object *value,
                                   const char *what) {
    if (!value)
        return (msgpack_object_array){0};
    if (value->type != MSGPACK_OBJECT_ARRAY)
        refuse(arena, value, what, "a list");
    return value->via.array;
}

const char *document_text(struct arena *arena, const msgpack_object *value, const char *what) {
    if (value->type != MSGPACK_OBJECT_STR || value->via.str.size == 0)
        refuse(arena, value, what, "a non-empty string");
    msgpack_object_str text = value->via.str;
    if (text.size > MAX_NAME_BYTES)
        arena_fail(arena, GPUFUSE_ERROR_LIMIT, "%s is longer than %d bytes", what, MAX_NAME_BYTES);
    if (memchr(text.ptr, '\0', text.size))
        arena_refuse(arena, "%s holds a NUL character", what);
    return memcpy(NEW_ARRAY(arena, char, text.size + 1), text.ptr, text.size);
}

bool document_flag(struct arena *arena, const msgpack_object *value, const char *what,
                   bool otherwise) {
    if (value && value->type != MSGPACK_OBJECT_BOOLEAN)
        refuse(arena, value, what, "true or false");
    return value ? value->via.boolean : otherwise;
}

int document_choice(struct arena *arena, const msgpack_object *value, const char *what,
                    const char *choices) {
    const char *word = document_text(arena, value, what), *choice = choices;
    for (int place = 0; *choice; place++) {
        size_t length = strcspn(choice, "|");
        if (strlen(word) == length && memcmp(word, choice, length) == 0)
            return place;
        choice += length + (choice[length] == '|');
    }
    refuse(arena, value, what, arena_print(arena, "one of %s", choices));
}

enum gpufuse_dtype document_dtype(struct arena *arena, const msgpack_object *value,
                                  const char *what) {
    enum gpufuse_dtype dtype;
    if (value->type != MSGPACK_OBJECT_STR ||
        !dtype_parse_with_packed(value->via.str.ptr, value->via.str.size, &dtype))
        refuse(arena, value, what,
               "one of bool u8 i8 u16 i16 u32 i32 u64 i64 f16 bf16 f32 f64 u4 i4");
    return dtype;
}

struct gpufuse_shape document_shape(struct arena *arena, const msgpack_object *value,
                                    const char **symbols) {
    msgpack_object_array dims = document_list(arena, value, "the shape");
    if (dims.size > GPUFUSE_MAX_RANK)
        arena_fail(arena, GPUFUSE_ERROR_LIMIT, "the shape has rank %u; the most is %d", dims.size,
                   GPUFUSE_MAX_RANK);
    struct gpufuse_shape shape = {.rank = (int)dims.size};
    for (int i = 0; i < shape.rank; i++) {
        if (symbols && dims.ptr[i].type == MSGPACK_OBJECT_STR) {
            symbols[i] = document_text(arena, &dims.ptr[i], "a dimension's name");
            shape.dims[i] = -1;
            continue;
        }
        shape.dims[i] = document_number(arena, &dims.ptr[i], "a dimension", GPUFUSE_I64).integer;
        if (shape.dims[i] < 0)
            refuse(arena, &dims.ptr[i], "a dimension",
                   symbols ? "0 or more, or a name" : "0 or more");
    }
    if (shape_count(shape_from_public(&shape)).at_hand > MAX_ELEMENTS)
        arena_fail(arena, GPUFUSE_ERROR_LIMIT, "the shape has more than 2^56 elements");
    return shape;
}

static bool read_real(const msgpack_object *value, double *real) {
    if (value->type == MSGPACK_OBJECT_FLOAT32 || value->type == MSGPACK_OBJECT_FLOAT64)
        *real = value->via.f64;
    else if (value->type == MSGPACK_OBJECT_POSITIVE_INTEGER)
        *real = (double)value->via.u64;
    else if (value->type == MSGPACK_OBJECT_NEGATIVE_INTEGER)
        *real = (double)value->via.i64;
    else if (value->type == MSGPACK_OBJECT_BOOLEAN)
        *real = value->via.boolean;
    else if (message_text_is(value, "inf"))
        *real = INFINITY;
    else if (message_text_is(value, "-inf"))
        *real = -INFINITY;
    else if (message_text_is(value, "nan"))
        *real = NAN;
    else
        return false;
    return true;
}

/* Rounding is fine, but a number must not wrap, lose its fraction or become infinite. */
union element document_number(struct arena *arena, const msgpack_object *value, const char *what,
                              enum gpufuse_dtype dtype) {
    double real;
    if (!read_real(value, &real))
        refuse(arena, value, what, "a number");

    union element number = {.real = real};
    bool fits = true;
    if (value->type == MSGPACK_OBJECT_POSITIVE_INTEGER && !dtype_is_float(dtype))
        number.integer = (int64_t)value->via.u64;
    else if (value->type == MSGPACK_OBJECT_NEGATIVE_INTEGER && !dtype_is_float(dtype))
        number.integer = value->via.i64;
    else if (!dtype_is_float(dtype) && (fits = real == trunc(real) && fabs(real) < 0x1p63))
        number.integer = (int64_t)real;

    uint64_t stored;
    element_store(dtype, &stored, 0, number);
    union element held = element_load(dtype, &stored, 0);
    if (dtype_is_float(dtype))
        fits = !isinf(held.real) || isinf(real);
    else
        fits &= held.integer == number.integer &&
                (real < 0) == (dtype_is_signed(dtype) && held.integer < 0);
    if (!fits)
        arena_refuse(arena, "%s is %s, which %s cannot hold", what, describe(arena, value),
                     dtype_name(dtype));
    return number;
}

static const void *pack_numbers(struct arena *arena, const msgpack_object *values, size_t count,
                                const char *what, enum gpufuse_dtype dtype) {
    void *data = arena_allocate(arena, count, dtype_size(dtype));
    for (size_t i = 0; i < count; i++)
        element_store(dtype, data, i, document_number(arena, &values[i], what, dtype));
    return data;
}

const void *document_data(struct arena *arena, const msgpack_object *value,
                          enum gpufuse_dtype dtype, const struct gpufuse_shape *shape) {
    size_t count = (size_t)shape_count(shape_from_public(shape)).at_hand;
    if (value->type == MSGPACK_OBJECT_BIN) {
        if (value->via.bin.size != dtype_bytes(dtype, count))
            arena_refuse(arena, "the data has %u bytes, but its shape and type need %zu",
                         value->via.bin.size, dtype_bytes(dtype, count));
        return arena_copy(arena, value->via.bin.ptr, value->via.bin.size);
    }
    msgpack_object_array list = document_list(arena, value, "the data");
    if (list.size != count)
        arena_refuse(arena, "the data must be a flat list of %zu elements for shape %s, but has %u",
                     count, shape_text(arena, shape_from_public(shape)), list.size);
    return pack_numbers(arena, list.ptr, count, "an element of the data", dtype);
}

struct inline_tensor document_numbers(struct arena *arena, const msgpack_object *value,
                                      const char *what, enum gpufuse_dtype dtype) {
    if (value->type != MSGPACK_OBJECT_ARRAY)
        return (struct inline_tensor){.dtype = dtype,
                                      .data = pack_numbers(arena, value, 1, what, dtype)};
    msgpack_object_array list = value->via.array;
    what = arena_print(arena, "an element of %s", what);
    return (struct inline_tensor){.dtype = dtype,
                                  .shape = {.rank = 1, .dims = {list.size}},
                                  .data = pack_numbers(arena, list.ptr, list.size, what, dtype)};
}

struct inline_tensor document_tensor(struct arena *arena, const msgpack_object *value) {
    document_check_keys(arena, value, "tensor key", FIELDS("dtype", "shape", "data"));
    struct inline_tensor tensor = {
        .dtype = document_dtype(arena, document_require(arena, value, "dtype"), "the dtype")};
    tensor.shape = document_shape(arena, document_require(arena, value, "shape"), NULL);
    tensor.data =
        document_data(arena, document_require(arena, value, "data"), tensor.dtype, &tensor.shape);
    return tensor;
}
