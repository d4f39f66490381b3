#include "daemon/kernels/writer/run.h"

/* The lanes at `along` in a run from `start`, all of which lie from 0 to count - 1. */
static const struct index *run_from(struct code *code, const struct index *start, struct size count,
                                    int lanes) {
    return index_of_atom(
        code, (struct atom){
                  .kind = ATOM_RUN, .high = last_below(count), .lanes = lanes, .source = start});
}

/* A run's last vector overlaps the one before it, unless that has changed what it reads. */
struct size runs_write(struct code *code, struct size count, run_body *body) {
    const struct index *at = index_variable(code, "at", count, 1);
    code_define(code, "SPAN", code->schedule.tile_n);
    code_define(code, "LANES", code->schedule.lanes);
    code_bound_size(code, PLUS(count, code->schedule.tile_n), INT32_MAX);
    emit(code,
         "const index begin = get_global_id(0) * SPAN, end = min(begin + SPAN, %s);\n"
         "for (index at = begin; at < end;) {\n"
         "index room = end - at, along = 0;\n"
         "#pragma nounroll",
         code_size(code, "count", count));
    emit(code, code->group->in_place
                   ? "while (room - along >= LANES) {"
                   : "for (index next = 0; next < room && room >= LANES; next += LANES) {\n"
                     "along = min(next, room - LANES);");
    body(code, run_from(code, at, count, code->schedule.lanes));
    emit(code, "along += LANES;\n"
               "}\n"
               "seam:\n"
               "at += along;\n"
               "#pragma nounroll\n"
               "for (index left = along ? 0 : max(room, (index)1); left > 0; left--, at++) {");
    body(code, at);
    emit(code, "}\n}");
    return OVER_UP(count, code->schedule.tile_n);
}

/* The scalar at which `a` starts, if it is a run but for scalars; else NULL. */
static const struct index *start_of(struct code *code, const struct index *a) {
    for (const struct term *term = a->terms; term < a->terms + a->term_count; term++) {
        if (term->atom->kind != ATOM_RUN || !SAME(term->factor, 1))
            continue;
        const struct index *rest = index_scale_add(code, index_of_atom(code, *term->atom), -1, a);
        return rest->lanes == 1 ? index_scale_add(code, term->atom->source, 1, rest) : NULL;
    }
    return NULL;
}

static bool holds_vector(struct size length, const struct index *a) {
    return size_estimate(length) >= a->lanes;
}

/* `length` is the text of a size, less the start. With a branch, no vector waits for the last. */
static void end_run_at(struct code *code, const char *length, int64_t lanes) {
    const char *name = code_name(code, "length");
    emit(code,
         "const index %s = %s;\n"
         "if (%s < room) {\n"
         "room = %s;\n"
         "if (room - along < %d)\n"
         "    goto seam;\n"
         "}",
         name, length, name, name, (int)lanes);
}

/* The same, unless an open scope has done so for this start and end. */
static void end_run_before(struct code *code, const struct index *start, struct size end,
                           int64_t lanes) {
    const struct index *length = index_scale_add(code, start, -1, index_constant(code, end));
    if (!code_recall(code, length, code)) {
        end_run_at(code, index_text(code, length), lanes);
        code_remember(code, length, code, length);
    }
}

bool run_divide(struct code *code, const struct index *a, struct size divisor,
                struct division *division) {
    const struct index *start = start_of(code, a);
    if (!start || !holds_vector(divisor, a))
        return false;
    *division = index_divide(code, start, divisor);
    end_run_before(code, division->remainder, divisor, a->lanes);
    division->remainder = run_from(code, division->remainder, divisor, (int)a->lanes);
    return true;
}

/* What lies beyond either end is left to the seam. */
const struct index *run_clamp(struct code *code, const struct index *a, struct size floor,
                              struct size ceiling) {
    const struct index *start = start_of(code, a);
    struct size count = PLUS(ceiling, 1);
    if (!start || !SAME(floor, 0) || !holds_vector(count, a) ||
        size_estimate(MINUS(a->high, a->low)) > 2 * size_estimate(count))
        return NULL;
    const char *at = index_text(code, start);
    emit(code, "if (%s < 0) {\nroom = min(room, (index)-%s);\ngoto seam;\n}", at, at);
    end_run_before(code, start, count, a->lanes);
    return run_from(code, index_clamp(code, start, floor, ceiling), count, (int)a->lanes);
}

/* A run that lies outside reads from the first element on. */
bool run_confine(struct code *code, const struct index *a, struct size count,
                 struct confinement *confinement) {
    const struct index *start = start_of(code, a);
    if (!start || !holds_vector(PLUS(MINUS(a->high, a->low), 1), a))
        return false;
    const struct index *key = index_constant(code, count);
    const struct confinement *known = code_recall(code, key, a);
    if (known) {
        *confinement = *known;
        return true;
    }
    const char *at = index_text(code, start), *end = code_size(code, "size", count);
    *confinement = (struct confinement){.tested = start, .result = index_constant(code, 0)};
    confinement->limited = index_declare(
        code, "within", count, PRINT(code, "%s >= 0 && %s < %s ? %s : 0", at, at, end, at));
    const char *beyond = holds_vector(count, a) ? end : "room";
    end_run_at(code,
               PRINT(code, "%s < 0 ? min((index)-%s, (index)%s) : %s < %s ? %s - %s : %s", at, at,
                     beyond, at, end, end, at, beyond),
               a->lanes);
    if (holds_vector(count, a))
        confinement->result = run_from(code, confinement->limited, count, (int)a->lanes);
    else if (!SAME(count, 1))
        confinement->result = index_clamp(code, a, SIZE(0), MINUS(count, 1));
    code_remember(code, key, a, arena_copy(code->arena, confinement, sizeof *confinement));
    return true;
}
