#include "daemon/kernels/targets/tensor_cores/halves.h"

#include <math.h>

/* The bits 0x6400 + c are the f16 1024 + c. A high nibble gives 1024 + 16 c, which the fma mends as
 * it takes the zero point off. Both are exact, so the scale alone rounds. */
static const char scale_pair[] = //
    "uint scale_pair(uint pair, uint step, uint shift, uint scale) {\n"
    "asm(\"fma.rn.f16x2 %0, %0, %1, %2; mul.rn.f16x2 %0, %0, %3;\"\n"
    "    : \"+r\"(pair) : \"r\"(step), \"r\"(shift), \"r\"(scale));\n"
    "return pair;\n"
    "}";

static const char widen_nibbles[] = //
    "uint widen_byte(uint word, uint byte, uint signs, uint shift, uint scale) {\n"
    "asm(\"prmt.b32 %0, %0, 0, %1; lop3.b32 %0, %0, 0x00f0000f, %2, 0x6a;\"\n"
    "    : \"+r\"(word) : \"r\"(byte * 0x1111), \"r\"(0x64006400 | (signs & 0x00800008)));\n"
    "return scale_pair(word, 0x2c003c00, shift, scale);\n"
    "}\n\n"
    "uint4 widen_4(uint word, uint signs, uint shift, uint scale) {\n"
    "return (uint4)(widen_byte(word, 0, signs, shift, scale),\n"
    "               widen_byte(word, 1, signs, shift, scale),\n"
    "               widen_byte(word, 2, signs, shift, scale),\n"
    "               widen_byte(word, 3, signs, shift, scale));\n"
    "}";

static const char widen_shuffled_nibbles[] = //
    "uint widen_nibble(uint word, uint high, uint signs, uint shift, uint scale) {\n"
    "uint pair, mask = 0x000f000f << 4 * high;\n"
    "asm(\"lop3.b32 %0, %1, %2, %3, 0x6a;\"\n"
    "    : \"=r\"(pair) : \"r\"(word), \"r\"(mask), \"r\"(0x64006400 | (signs & mask & 0x00880088)));\n"
    "return scale_pair(pair, high ? 0x2c002c00 : 0x3c003c00,\n"
    "                  (high ? shift >> 16 : shift & 0xffff) * 0x10001, scale);\n"
    "}\n\n"
    "uint4 widen_shuffled(uint word, uint signs, uint shift, uint scale) {\n"
    "return (uint4)(widen_nibble(word, 0, signs, shift, scale),\n"
    "               widen_nibble(word, 1, signs, shift, scale),\n"
    "               widen_nibble(word >> 8, 0, signs, shift, scale),\n"
    "               widen_nibble(word >> 8, 1, signs, shift, scale));\n"
    "}";

static const char widen_bytes[] = //
    "uint widen_bytes(uint word, uint choice, uint shift, uint scale) {\n"
    "asm(\"prmt.b32 %0, %0, 0x64, %1;\" : \"+r\"(word) : \"r\"(choice));\n"
    "return scale_pair(word, 0x3c003c00, shift, scale);\n"
    "}\n\n"
    "uint4 widen_8(uint2 words, uint signs, uint shift, uint scale) {\n"
    "words ^= signs & 0x80808080;\n"
    "return (uint4)(widen_bytes(words.x, 0x4140, shift, scale),\n"
    "               widen_bytes(words.x, 0x4342, shift, scale),\n"
    "               widen_bytes(words.y, 0x4140, shift, scale),\n"
    "               widen_bytes(words.y, 0x4342, shift, scale));\n"
    "}";

/* A node at a position. */
struct sample {
    const struct node *node;
    const struct index *position;
};

/* (code - zero) * scale */
struct codes {
    struct location location;
    struct sample zero, scale; /* the first may have no node */
    int bits;
    bool is_signed;
};

static bool computes(const struct code *code, const struct node *node, enum primitive primitive) {
    return node->primitive == primitive && !group_loads(code->group, node);
}

static bool applies(const struct code *code, const struct node *node, enum scalar scalar) {
    return computes(code, node, NODE_SCALAR) && node->scalar == scalar;
}

static struct sample operand_sample(struct sample sample, int which) {
    return (struct sample){sample.node->operands[which], sample.position};
}

/* Goes beneath views, and beneath changes to a type that holds any byte or difference of bytes. */
static struct sample bare(struct code *code, struct sample sample) {
    const struct node *node = sample.node;
    if (computes(code, node, NODE_VIEW))
        return bare(code, (struct sample){node->operands[0],
                                          index_locate(code, node->layout, sample.position)});
    bool holds =
        node->dtype == GPUFUSE_F16 || node->dtype == GPUFUSE_F32 || node->dtype == GPUFUSE_I32;
    bool converts = applies(code, node, SCALAR_KEEP) || applies(code, node, SCALAR_CAST);
    return holds && converts ? bare(code, operand_sample(sample, 0)) : sample;
}

/* The same, for a real number: it stops at its f16. */
static struct sample bare_scale(struct code *code, struct sample sample) {
    const struct node *node = sample.node;
    if (computes(code, node, NODE_VIEW))
        return bare_scale(code, (struct sample){node->operands[0],
                                                index_locate(code, node->layout, sample.position)});
    return node->dtype == GPUFUSE_F32 && applies(code, node, SCALAR_KEEP)
               ? bare_scale(code, operand_sample(sample, 0))
               : sample;
}

static bool is_uniform(struct sample sample) {
    return sample.node->primitive == NODE_LITERAL || sample.position->lanes == 1;
}

static bool is_zero_point(struct sample sample) {
    const struct node *node = sample.node;
    if (!node_is_number(node))
        return node_is_bytes(node) && is_uniform(sample);
    double number = dtype_is_float(node->dtype) ? node->value.real : (double)node->value.integer;
    return fabs(number) < 256 && number == trunc(number);
}

static bool lies_together(struct code *code, struct sample sample, struct location *location) {
    return locate(code, sample.node, sample.position, location) && !location->inside.text &&
           location->place->lanes == sample.position->lanes &&
           buffer_access_lanes(code, location->buffer, location->place) == sample.position->lanes;
}

static bool find_bytes(struct code *code, struct sample sample, int lanes, struct codes *codes) {
    if (!node_is_bytes(sample.node) || sample.position->lanes != lanes)
        return false;
    codes->is_signed = sample.node->dtype == GPUFUSE_I8;
    codes->bits = computes(code, sample.node, NODE_UNPACK) ? (int)sample.node->bits : 8;
    if (codes->bits == 4) {
        const struct index *first = index_first_lane(code, sample.position);
        if (!first || index_alignment(code, first, lanes) < lanes)
            return false;
        const struct index *vector = index_divide(code, first, SIZE(lanes)).quotient;
        sample = (struct sample){sample.node->operands[0], index_lanes(code, vector, lanes / 2)};
    }
    return lies_together(code, sample, &codes->location);
}

/* Between the product and the result there may be no rounding but that to f16. */
static bool find_codes(struct code *code, struct sample sample, struct codes *codes) {
    int lanes = (int)sample.position->lanes;
    if (sample.node->dtype != GPUFUSE_F16 || !sample.node->unpacking)
        return false;
    sample = bare(code, sample);
    if (!applies(code, sample.node, SCALAR_MULTIPLY) || sample.node->dtype != GPUFUSE_F32)
        return false;
    *codes = (struct codes){.scale = bare_scale(code, operand_sample(sample, 1))};
    sample = bare(code, operand_sample(sample, 0));
    if (applies(code, sample.node, SCALAR_SUBTRACT) &&
        (sample.node->dtype == GPUFUSE_I32 || sample.node->dtype == GPUFUSE_F32)) {
        codes->zero = bare(code, operand_sample(sample, 1));
        sample = bare(code, operand_sample(sample, 0));
    }
    return codes->scale.node->dtype == GPUFUSE_F16 && is_uniform(codes->scale) &&
           (!codes->zero.node || is_zero_point(codes->zero)) &&
           find_bytes(code, sample, lanes, codes);
}

bool halves_are_codes(struct code *code, const struct node *node, const struct index *position) {
    struct codes codes;
    return find_codes(code, (struct sample){node, position}, &codes);
}

static const char *address_of(struct code *code, const struct location *location) {
    const char *first = index_text(code, index_first_lane(code, location->place));
    return PRINT(code, "%s + %s", code_buffer(code, location->buffer, false), first);
}

void halves_add_type(struct code *code) {
    code_add_function(code, "typedef struct {\nuint4 words;\nuint shift, scale;\n} halves;");
}

static void load_words(struct code *code, const char *variable, const struct location *location,
                       int count, loader *load) {
    const char *address = address_of(code, location);
    if (load && count == 4) {
        emit(code, "%s.words = %s(%s);", variable, load(code), address);
        return;
    }
    emit(code, "%s.words.s%.*s = *(global const %s *)(%s);", variable, count, "0123",
         type_name(code, GPUFUSE_U32, count), address);
}

static const char *real_text(struct code *code, struct sample sample) {
    if (!sample.node)
        return "0";
    const struct index *position =
        sample.position->lanes == 1 ? sample.position : index_constant(code, 0);
    return value_cast(code, evaluate(code, sample.node, position), GPUFUSE_F32).text;
}

static void fetch_codes(struct code *code, const char *variable, const struct codes *codes,
                        loader *load) {
    const char *pack = code->family->pack_pair(code, GPUFUSE_F16);
    load_words(code, variable, &codes->location, (int)codes->location.place->lanes / 4, load);
    struct location scale;
    if (lies_together(code, codes->scale, &scale))
        emit(code, "%s.scale = *(%s);", variable, address_of(code, &scale));
    else
        emit(code, "%s.scale = %s(%s, 0);", variable, pack, real_text(code, codes->scale));
    const char *zero = real_text(code, codes->zero);
    int lift = codes->is_signed ? 1 << (codes->bits - 1) : 0;
    emit(code, "%s.shift = %s(-%d - %s, -%d - %s);", variable, pack, 1024 + lift, zero,
         (codes->bits == 4 ? 64 : 1024) + lift, zero);
}

void halves_fetch(struct code *code, const char *variable, const struct node *node,
                  const struct index *position, loader *load) {
    struct sample sample = {node, position};
    struct codes codes;
    if (find_codes(code, sample, &codes)) {
        fetch_codes(code, variable, &codes, load);
    } else if (lies_together(code, sample, &codes.location)) {
        load_words(code, variable, &codes.location, 4, load);
    } else {
        struct value reals = value_spread(code, evaluate(code, node, position), HALVES_EACH);
        emit(code, "%s.words = as_uint4(%s);", variable, value_encode(code, reals, node->dtype));
    }
}

static const char *mask_text(struct code *code, struct value inside) {
    return inside.text ? PRINT(code, " & (uint)%s", inside.text) : "";
}

static struct value widen(struct code *code, const char *variable, const struct codes *codes,
                          const char *function, int part, struct value inside) {
    int count = codes->bits / 4;
    return value_define(code, GPUFUSE_U32, 4,
                        "%s(%s.words.s%.*s, %s, %s.shift, %s.scale * 0x10001%s)", function,
                        variable, count, &"0123"[part * count], codes -> is_signed ? "~0u" : "0",
                        variable, variable, mask_text(code, inside));
}

struct value halves_part(struct code *code, const char *variable, const struct node *node,
                         const struct index *position, int part, struct value inside) {
    struct codes codes;
    if (!find_codes(code, (struct sample){node, position}, &codes))
        return value_define(code, GPUFUSE_U32, 4, "%s.words%s", variable, mask_text(code, inside));
    code_add_function(code, scale_pair);
    code_add_function(code, codes.bits == 4 ? widen_nibbles : widen_bytes);
    return widen(code, variable, &codes, codes.bits == 4 ? "widen_4" : "widen_8", part, inside);
}

bool halves_are_nibbles(struct code *code, const struct node *node, const struct index *position) {
    struct codes codes;
    return find_codes(code, (struct sample){node, position}, &codes) && codes.bits == 4;
}

struct value halves_part_shuffled(struct code *code, const char *variable, const struct node *node,
                                  const struct index *position, int part, struct value inside) {
    struct codes codes = {0};
    find_codes(code, (struct sample){node, position}, &codes);
    code_add_function(code, scale_pair);
    code_add_function(code, widen_shuffled_nibbles);
    return widen(code, variable, &codes, "widen_shuffled", part, inside);
}

struct value halves_shuffle(struct code *code, struct value words) {
    return value_define(code, GPUFUSE_U32, 4, "as_uint4(as_ushort8(%s).s04152637)", words.text);
}
