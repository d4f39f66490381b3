#include "daemon/kernels/writer/access.h"

#define FETCHED_BYTES 8
#define FEW_ELEMENTS 4
#define LEAST_SERVED 5 /* loads, to pay for three words and the shifts */

const struct index *buffer_place(struct code *code, size_t buffer, const struct index *position) {
    const struct layout *layout = code->plan->buffers[buffer].layout;
    return layout ? index_locate(code, layout, position) : position;
}

/* Memory that a kernel reads or writes. */
struct array {
    const char *pointer;
    enum gpufuse_dtype dtype;
    bool unaligned;
};

static int access_lanes(struct code *code, struct array array, const struct index *place) {
    const struct index *first = index_first_lane(code, place);
    if (first && code->family->unaligned_vectors)
        return (int)place->lanes;
    if (!first || array.unaligned)
        return 1;
    return index_alignment(code, first,
                           (int)MIN(place->lanes, ACCESS_BYTES / (int)dtype_size(array.dtype)));
}

int buffer_access_lanes(struct code *code, size_t buffer, const struct index *place) {
    const struct plan_buffer *details = &code->plan->buffers[buffer];
    return access_lanes(
        code, (struct array){.dtype = details->dtype, .unaligned = details->unaligned}, place);
}

/* The index of the element in a lane. */
static const char *lane_text(struct code *code, const struct index *place, int lane) {
    const struct index *first = index_first_lane(code, place);
    struct progression even = index_progression(code, place);
    if (!first && even.first && code->family->unaligned_vectors) /* which saves taking lanes out */
        return PRINT(code, "%s + %d * (long)%s", index_text(code, even.first), lane,
                     index_text(code, index_constant(code, even.step)));
    if (!first)
        return value_part(code, index_value(code, place), lane, 1).text;
    const char *text = index_text(code, first);
    return lane ? PRINT(code, "%s + %d", text, lane) : text;
}

/* Compilers split vectors of narrow elements, but keep vectors of words whole. */
static const char *word_type(struct code *code, enum gpufuse_dtype dtype, int lanes) {
    int bytes = lanes * (int)dtype_size(dtype);
    return bytes < 2 ? "uchar" : bytes < 4 ? "ushort" : storage_name(code, GPUFUSE_U32, bytes / 4);
}

/* A vector in memory, with no alignment. Drivers may take vload and vstore apart by lanes. */
static const char *loose_vector(struct code *code, struct array array, int lanes, const char *at) {
    const char *type = storage_name(code, array.dtype, lanes);
    code_add_function(
        code,
        PRINT(code, "typedef struct __attribute__((packed)) { %s lanes; } loose_%s;", type, type));
    return PRINT(code, "((global loose_%s *)(%s + %s))->lanes", type, array.pointer, at);
}

static const char *read_run(struct code *code, struct array array, const char *at, int run) {
    const char *type = storage_name(code, array.dtype, run);
    if (run == 1)
        return PRINT(code, "%s[%s]", array.pointer, at);
    if (code->family->unaligned_vectors)
        return loose_vector(code, array, run, at);
    if (code->reads_once && code->family->load_once &&
        run * dtype_size(array.dtype) == ACCESS_BYTES)
        return PRINT(code, "as_%s(%s(%s + %s))", type, code->family->load_once(code), array.pointer,
                     at);
    return PRINT(code, "as_%s(*(global const %s *)(%s + %s))", type,
                 word_type(code, array.dtype, run), array.pointer, at);
}

static const char *read_bits(struct code *code, struct array array, const struct index *place) {
    int lanes = (int)place->lanes, run = access_lanes(code, array, place);
    const char *parts[MAX_LANES];
    for (int lane = 0; lane < lanes; lane += run)
        parts[lane / run] = read_run(code, array, lane_text(code, place, lane), run);
    return vector_text(code, storage_name(code, array.dtype, lanes), parts, lanes / run);
}

static void write_bits(struct code *code, struct array array, const struct index *place,
                       const char *text) {
    int lanes = (int)place->lanes, run = access_lanes(code, array, place);
    struct value bits = {.text = text, .dtype = array.dtype, .lanes = lanes};
    if (run < lanes) {
        bits.text = code_name(code, "bits");
        emit(code, "const %s %s = %s;", storage_name(code, array.dtype, lanes), bits.text, text);
    }
    for (int lane = 0; lane < lanes; lane += run) {
        const char *at = lane_text(code, place, lane), *word = word_type(code, array.dtype, run);
        const char *part = value_part(code, bits, lane, run).text;
        if (code->stores_if)
            emit(code, "%s(%s, %s + %s, as_%s(%s));",
                 code->family->store_if(code, run * (int)dtype_size(array.dtype)), code->stores_if,
                 array.pointer, at, word, part);
        else if (run == 1)
            emit(code, "%s[%s] = %s;", array.pointer, at, part);
        else if (code->family->unaligned_vectors)
            emit(code, "%s = %s;", loose_vector(code, array, run, at), part);
        else
            emit(code, "*(global %s *)(%s + %s) = as_%s(%s);", word, array.pointer, at, word, part);
    }
}

static struct array array_of(struct code *code, size_t buffer, bool writes) {
    const struct plan_buffer *details = &code->plan->buffers[buffer];
    return (struct array){.pointer = code_buffer(code, buffer, writes),
                          .dtype = details->dtype,
                          .unaligned = details->unaligned};
}

static bool may_fetch_words(const struct code *code, size_t buffer) {
    const struct plan_buffer *details = &code->plan->buffers[buffer];
    return dtype_size(details->dtype) == 1 && !details->unaligned && !details->layout &&
           !code->group->in_place && !code->family->unaligned_vectors;
}

/* Counts a load for the earlier one whose words would hold it, or else for itself. */
static void count_byte_load(struct code *code, size_t buffer, const struct index *place) {
    const struct plan_buffer *details = &code->plan->buffers[buffer];
    struct census *census = code->census;
    const size_t *first = code_recall(code, details, place);
    if (!first) {
        first = arena_copy(code->arena, &census->count, sizeof census->count);
        for (int byte = 0; byte < FETCHED_BYTES; byte++)
            code_remember(code, details, index_offset(code, place, byte), first);
    }
    APPEND(code->arena, census->served, census->count, 0);
    census->pays |= ++census->served[*first] >= LEAST_SERVED;
}

/* Brings the eight bytes from `place` on, in the three aligned words around them. */
static void fetch_words(struct code *code, size_t buffer, const struct index *place) {
    const struct plan_buffer *details = &code->plan->buffers[buffer];
    const char *pointer =
        PRINT(code, "((global const uint *)%s)", code_buffer(code, buffer, false));
    const char *start = index_text(code, place);
    const char *last = code_size(code, "last", OVER(details->highest, 4));
    int lanes = (int)place->lanes;
    struct value words[3];
    for (int i = 0; i < 3; i++) {
        struct value at =
            value_define(code, code_index_dtype(code), lanes, "min((%s >> 2) + %d, (%s)%s)", start,
                         i, type_name(code, code_index_dtype(code), lanes), last);
        const struct index *word =
            index_variable(code, at.text, PLUS(OVER(details->highest, 4), 1), lanes);
        words[i] = value_define(
            code, GPUFUSE_U32, lanes, "%s",
            read_bits(code, (struct array){.pointer = pointer, .dtype = GPUFUSE_U32}, word));
    }
    for (int i = 0; i < 2; i++) {
        struct value operands[] = {{.text = start}, words[i], words[i + 1]};
        const char *form = "convert_$T(upsample($c, $b) >> convert_ulong$N(($a & 3) * 8))";
        struct value four =
            value_define(code, GPUFUSE_U32, lanes, "%s", template_fill(code, form, operands, 3));
        for (int byte = 0; byte < 4; byte++)
            code_remember(code, details, index_offset(code, place, 4 * i + byte),
                          PRINT(code, "%s >> %d & 0xffu", four.text, 8 * byte));
    }
}

/* The text of a byte as a part of a word, or NULL if it is to be loaded by itself. Both writings
 * of a kernel make the same loads in the same order, so a load's number finds it in the census. */
static const char *byte_from_words(struct code *code, size_t buffer, const struct index *place) {
    const struct plan_buffer *details = &code->plan->buffers[buffer];
    const struct census *census = code->census;
    size_t number = code->byte_load_count++;
    if (!census->taken) {
        count_byte_load(code, buffer, place);
        return NULL;
    }
    if (number < census->count && census->served[number] >= LEAST_SERVED)
        fetch_words(code, buffer, place);
    return code_recall(code, details, place);
}

/* Where lanes cannot load at once, as on a CPU, they choose among so few elements sooner. */
static struct value choose_among_all(struct code *code, struct array array,
                                     const struct index *place, int64_t count) {
    struct value chosen = {0}, at = index_value(code, place);
    for (int64_t i = 0; i < count; i++) {
        struct value element =
            value_decode(code, PRINT(code, "%s[%d]", array.pointer, (int)i), array.dtype, 1);
        struct value number = value_number(code, at.dtype, (double)i);
        chosen = chosen.text
                     ? COMPUTE(code, WHERE, COMPUTE(code, EQUAL, at, number), element, chosen)
                     : element;
    }
    return chosen;
}

static bool has_few_elements(struct code *code, size_t buffer, const struct index *place) {
    const struct plan_buffer *details = &code->plan->buffers[buffer];
    return code->family->unaligned_vectors && place->lanes > FEW_ELEMENTS && !details->layout &&
           !details->count.formula && details->count.at_hand <= FEW_ELEMENTS &&
           details->count.at_hand > 0;
}

struct value buffer_load(struct code *code, size_t buffer, const struct index *position) {
    struct array array = array_of(code, buffer, false);
    const struct index *place = buffer_place(code, buffer, position);
    if (has_few_elements(code, buffer, place))
        return choose_among_all(code, array, place, code->plan->buffers[buffer].count.at_hand);
    const char *byte = may_fetch_words(code, buffer) && access_lanes(code, array, place) == 1
                           ? byte_from_words(code, buffer, place)
                           : NULL;
    if (byte)
        return value_cast(code, value_define(code, GPUFUSE_U8, (int)place->lanes, "%s", byte),
                          array.dtype);
    return value_decode(code, read_bits(code, array, place), array.dtype, (int)place->lanes);
}

void buffer_store(struct code *code, size_t buffer, const struct index *position,
                  struct value value) {
    struct array array = array_of(code, buffer, true);
    const struct index *place = buffer_place(code, buffer, position);
    /* In a view of one element, all lanes have the same place. */
    value = value_part(code, value_spread(code, value, (int)place->lanes), 0, (int)place->lanes);
    write_bits(code, array, place, value_encode(code, value, array.dtype));
}

static struct array scratch_array(struct code *code, struct size region, enum gpufuse_dtype dtype) {
    const char *start = SAME(region, 0) ? "0" : code_size(code, "region", region);
    const char *pointer = PRINT(code, "((global %s *)(%s + %s))", type_name(code, dtype, 1),
                                code_scratch(code), start);
    return (struct array){.pointer = pointer, .dtype = dtype_computed(dtype)};
}

struct value scratch_load(struct code *code, struct size region, enum gpufuse_dtype dtype,
                          const struct index *position) {
    return value_define(code, dtype, (int)position->lanes, "%s",
                        read_bits(code, scratch_array(code, region, dtype), position));
}

void scratch_store(struct code *code, struct size region, const struct index *position,
                   struct value value) {
    write_bits(code, scratch_array(code, region, value.dtype), position,
               value_spread(code, value, (int)position->lanes).text);
}
