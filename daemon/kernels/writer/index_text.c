/* Writes indices out. A general kernel divides by multiplying with a number that the host supplies.
 */
#include "daemon/kernels/writer/functions.h"
#include "daemon/kernels/writer/index.h"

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
static int64_t bits_of_divisor(int64_t divisor, int64_t less) {
    return (divisor > 1 ? 64 - __builtin_clzll((uint64_t)divisor - 1) : 0) - less;
}

static int64_t inverse_of_divisor(int64_t divisor, int64_t unused) {
    (void)unused;
    if (divisor < 1 || divisor > INT32_MAX)
        return 0;
    return (int64_t)((UINT64_C(1) << (31 + bits_of_divisor(divisor, 0))) / (uint64_t)divisor + 1);
}

/* A divisor of 1 would need a shift of -1, so where it is possible the dividend is doubled. */
static const char *quotient_text(struct code *code, const struct atom *atom) {
    const char *source = index_text(code, atom->source);
    const char *type = type_name(code, code_index_dtype(code), (int)atom->lanes);
    struct size divisor = atom->divisor;
    code_bound_size(code, divisor, INT32_MAX);
    if (code->wide)
        return PRINT(code, "%s / %s", source, code_size(code, "size", divisor));

    const char *inverse =
        code->spells_constants && !divisor.formula
            ? NULL
            : code_argument(code, "uint", "inverse",
                            size_apply(inverse_of_divisor, divisor, SIZE(0)), sizeof(uint32_t));
    if (!inverse)
        return PRINT(code, "as_%s(as_u%s(%s) / (uint)%s)", type, type, source,
                     code_size(code, "size", divisor));
    bool doubles = !SURELY_AT_MOST(2, divisor);
    return PRINT(code, "as_%s(%s(as_u%s(%s)%s, (u%s)%s)) >> %s", type,
                 function_of_builtin(code, "mul_hi", GPUFUSE_U32, (int)atom->lanes), type, source,
                 doubles ? " * 2" : "", type, inverse,
                 code_size(code, "shift", size_apply(bits_of_divisor, divisor, SIZE(!doubles))));
}

static const char *remainder_text(struct code *code, const struct atom *atom) {
    const char *source = index_text(code, atom->source);
    const char *quotient =
        index_text(code, index_divide(code, atom->source, atom->divisor).quotient);
    return PRINT(code, "%s - %s * %s", source, quotient, code_size(code, "size", atom->divisor));
}

static const char *clamp_text(struct code *code, const struct atom *atom) {
    const char *text = index_text(code, atom->source), *type = index_type(code, atom->lanes);
    if (!SURELY_AT_MOST(atom->floor, atom->source->low))
        text = PRINT(code, "max(%s, (%s)%s)", text, type,
                     SAME(atom->floor, 0) ? "0" : code_size(code, "first", atom->floor));
    if (!SURELY_AT_MOST(atom->source->high, atom->ceiling))
        text = PRINT(code, "min(%s, (%s)%s)", text, type, code_size(code, "last", atom->ceiling));
    return text;
}

/* With one lane, it is the first. */
static const char *run_text(struct code *code, const struct atom *atom) {
    const char *first = PRINT(code, "%s + along", index_text(code, atom->source));
    return atom->lanes > 1 ? PRINT(code, "%s + %s", first, lanes_text(code, atom->lanes)) : first;
}

static const char *atom_text(struct code *code, const struct atom *atom) {
    const char *name = atom->kind == ATOM_VARIABLE ? atom->name : code_recall(code, atom, NULL);
    if (name)
        return name;
    name = declare(code, atom->lanes,
                   atom->kind == ATOM_LANE        ? lanes_text(code, atom->lanes)
                   : atom->kind == ATOM_RUN       ? run_text(code, atom)
                   : atom->kind == ATOM_QUOTIENT  ? quotient_text(code, atom)
                   : atom->kind == ATOM_REMAINDER ? remainder_text(code, atom)
                                                  : clamp_text(code, atom));
    code_remember(code, atom, NULL, name);
    return name;
}

/* No partial sum may overflow either, so this adds up the terms' magnitudes. No atom is negative.
 */
static void check_range(struct code *code, const struct index *a) {
    struct size reach = GREATER(a->constant, MINUS(0, a->constant));
    for (const struct term *term = a->terms; term < a->terms + a->term_count; term++)
        reach = PLUS(reach, TIMES(size_magnitude(term->factor), term->atom->high));
    code_bound_size(code, reach, INT32_MAX);
}

/* Equal strides of different atoms may be chance, so they are different arguments. */
static const char *stride_text(struct code *code, const struct atom *atom, struct size stride) {
    const struct term key = {.atom = atom, .factor = stride};
    void **known = map_slot(code->arena, &code->atoms, &key, sizeof key);
    if (!*known)
        *known = (void *)code_size(code, "stride", stride);
    return *known;
}

static const char *sum_text(struct code *code, const struct index *a) {
    struct text sum = {0};
    for (int64_t i = 0; i < a->term_count; i++) {
        bool falls = IS_LESS(a->terms[i].factor, 0);
        struct size size = size_magnitude(a->terms[i].factor);
        text_print(code->arena, &sum, "%s%s", falls ? (i ? " - " : "-") : (i ? " + " : ""),
                   atom_text(code, a->terms[i].atom));
        if (SAME(size, 1))
            continue;
        if (SAME(size, code->schedule.lanes))
            text_print(code->arena, &sum, " * %d", code->schedule.lanes);
        else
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
        name = !SAME(a->constant, 0) ? code_size(code, "offset", a->constant)
               : code->wide          ? "0L"
                                     : "0";
    } else if (!SAME(a->constant, 0)) {
        const char *rest = index_text(code, index_offset(code, a, MINUS(0, a->constant)));
        bool falls = SURELY_AT_MOST(a->constant, 0);
        name =
            declare(code, a->lanes,
                    PRINT(code, "%s %c %s", rest, falls ? '-' : '+',
                          code_size(code, "offset", falls ? MINUS(0, a->constant) : a->constant)));
    } else if (a->term_count == 1 && SAME(a->terms[0].factor, 1)) {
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

const struct index *(index_declare)(struct code *code, const char *stem, struct size count,
                                    const char *text) {
    const char *name = code_name(code, stem);
    emit(code, "const index %s = %s;", name, text);
    return index_variable(code, name, count, 1);
}
