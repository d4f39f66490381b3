/* Writes indices out. A general kernel divides by multiplying with a number that the host supplies.
 */
#include "daemon/kernels/writer/index.h"

#include <inttypes.h>
#include <stdlib.h>

static const char *index_type(struct code *code, int64_t lanes) {
    return lanes > 1 ? type_name(code, code_index_dtype(code), (int)lanes) : "index";
}

static const char *declare(struct code *code, int64_t lanes, const char *text) {
    const char *name = code_name(code, "i");
    emit(code, "const %s %s = %s;", index_type(code, lanes), name, text);
    return name;
}

static const char *lanes_text(struct code *code, int64_t lanes) {
    struct text list = {0};
    for (int lane = 0; lane < lanes; lane++)
        text_print(code->arena, &list, "%s%d", lane ? ", " : "", lane);
    return PRINT(code, "(%s)(%s)", index_type(code, lanes), text_string(&list));
}

/* For a dividend below 2^31 and 2^(s-1) < d <= 2^s, x / d is x * (2^(31+s) / d + 1) >> (31 + s). */
static const char *quotient_text(struct code *code, const struct atom *atom) {
    const char *source = index_text(code, atom->source);
    int lanes = (int)atom->lanes;
    const char *type = type_name(code, code_index_dtype(code), lanes);
    if (code->wide || atom->divisor > INT32_MAX)
        return PRINT(code, "%s / %s", source, code_size(code, "size", atom->divisor));

    int bits = 64 - __builtin_clzll((uint64_t)atom->divisor - 1);
    uint32_t inverse = (uint32_t)((UINT64_C(1) << (31 + bits)) / (uint64_t)atom->divisor + 1);
    const char *multiplier = code_argument(code, "uint", "inverse", &inverse, sizeof inverse);
    if (!multiplier)
        return PRINT(code, "as_%s(as_u%s(%s) / %" PRId64 "u)", type, type, source, atom->divisor);
    return PRINT(code, "as_%s(mul_hi(as_u%s(%s), (u%s)%s)) >> %s", type, type, source, type,
                 multiplier, code_size(code, "shift", bits - 1));
}

static const char *remainder_text(struct code *code, const struct atom *atom) {
    const char *source = index_text(code, atom->source);
    const char *quotient =
        index_text(code, index_divide(code, atom->source, atom->divisor).quotient);
    return PRINT(code, "%s - %s * %s", source, quotient, code_size(code, "size", atom->divisor));
}

static const char *clamp_text(struct code *code, const struct atom *atom) {
    const char *text = index_text(code, atom->source), *type = index_type(code, atom->lanes);
    if (atom->source->low < atom->floor)
        text = PRINT(code, "max(%s, (%s)%s)", text, type,
                     atom->floor ? code_size(code, "first", atom->floor) : "0");
    if (atom->source->high > atom->ceiling)
        text = PRINT(code, "min(%s, (%s)%s)", text, type, code_size(code, "last", atom->ceiling));
    return text;
}

static const char *atom_text(struct code *code, const struct atom *atom) {
    const char *name = atom->kind == ATOM_VARIABLE ? atom->name : code_recall(code, atom, NULL);
    if (name)
        return name;
    name = declare(code, atom->lanes,
                   atom->kind == ATOM_LANE        ? lanes_text(code, atom->lanes)
                   : atom->kind == ATOM_QUOTIENT  ? quotient_text(code, atom)
                   : atom->kind == ATOM_REMAINDER ? remainder_text(code, atom)
                                                  : clamp_text(code, atom));
    code_remember(code, atom, NULL, name);
    return name;
}

/* No partial sum may overflow either, so this adds up the terms' magnitudes. */
static void check_range(struct code *code, const struct index *a) {
    int64_t reach = llabs(a->constant);
    for (int64_t i = 0; i < a->term_count; i++)
        reach += llabs(a->terms[i].factor) *
                 MAX(llabs(a->terms[i].atom->low), llabs(a->terms[i].atom->high));
    code->overflowed |= reach > INT32_MAX;
}

/* Equal strides of different atoms may be chance, so they are different arguments. */
static const char *stride_text(struct code *code, const struct atom *atom, int64_t stride) {
    const int64_t key[] = {atom->serial, stride};
    void **known = map_slot(code->arena, &code->atoms, key, sizeof key);
    if (!*known)
        *known = (void *)code_size(code, "stride", stride);
    return *known;
}

static const char *sum_text(struct code *code, const struct index *a) {
    struct text sum = {0};
    for (int64_t i = 0; i < a->term_count; i++) {
        int64_t factor = a->terms[i].factor, size = llabs(factor);
        text_print(code->arena, &sum, "%s%s", factor < 0 ? (i ? " - " : "-") : (i ? " + " : ""),
                   atom_text(code, a->terms[i].atom));
        if (size > 1 && size == code->schedule.lanes)
            text_print(code->arena, &sum, " * %d", (int)size);
        else if (size > 1)
            text_print(code->arena, &sum, " * %s", stride_text(code, a->terms[i].atom, size));
    }
    return text_string(&sum);
}

const char *index_text(struct code *code, const struct index *a) {
    const char *name = code_recall(code, a, NULL);
    if (name)
        return name;
    check_range(code, a);
    if (a->term_count == 0) {
        name = a->constant ? code_size(code, "offset", a->constant) : code->wide ? "0L" : "0";
    } else if (a->constant != 0) {
        const char *rest = index_text(code, index_offset(code, a, -a->constant));
        name = declare(code, a->lanes,
                       PRINT(code, "%s %c %s", rest, a->constant < 0 ? '-' : '+',
                             code_size(code, "offset", llabs(a->constant))));
    } else if (a->term_count == 1 && a->terms[0].factor == 1) {
        name = atom_text(code, a->terms[0].atom);
    } else {
        name = declare(code, a->lanes, sum_text(code, a));
    }
    code_remember(code, a, NULL, name);
    return name;
}

struct value index_value(struct code *code, const struct index *a) {
    return (struct value){
        .text = index_text(code, a), .dtype = code_index_dtype(code), .lanes = (int)a->lanes};
}

const struct index *index_declare(struct code *code, const char *stem, int64_t count,
                                  const char *text) {
    const char *name = code_name(code, stem);
    emit(code, "const index %s = %s;", name, text);
    return index_variable(code, name, count, 1);
}
