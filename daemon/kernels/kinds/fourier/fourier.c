/* Fourier transforms of rows in local memory, `tile_m` rows for each work-group.
 *
 * There is a pass for each factor of the length. It reads one copy of the rows and writes the
 * other, in an order (Stockham's) that leaves the result sorted. A complex number is a vector of
 * two lanes.
 */
#include "daemon/graph/primitives/fourier.h"
#include "daemon/kernels/kinds/kind.h"
#include "daemon/kernels/writer/functions.h"

#include <math.h>

#define USUAL_RADIX 8
#define USUAL_TILE 1024 /* elements */

static const char times_function[] = //
    "$T times_$T($T a, $T b) {\n"
    "return fma(a.xx, b, a.yy * ($T)(-b.y, b.x));\n"
    "}";

static int64_t length_of(const struct group *group) {
    return size_pin(group->anchor->ordering->length);
}

static struct value times(struct code *code, struct value a, const char *b) {
    const char *function = function_add(code, "times", times_function, a.dtype, 2);
    return value_define(code, a.dtype, 2, "%s(%s, %s)", function, a.text, b);
}

/* `a` times exp(-2 pi i turns / period). */
static struct value rotate(struct code *code, struct value a, int turns, int period) {
    const char *type = type_name(code, a.dtype, 2);
    double angle = -2 * M_PI * turns / period;
    if (turns == 0)
        return a;
    if (4 * turns == period)
        return value_define(code, a.dtype, 2, "(%s)(%s.y, -%s.x)", type, a.text, a.text);
    return times(code, a,
                 PRINT(code, "(%s)(%s, %s)", type, value_number(code, a.dtype, cos(angle)).text,
                       value_number(code, a.dtype, sin(angle)).text));
}

/* Of an odd length. Opposite inputs share their cosines and sines, as do opposite results. */
static void transform_odd(struct code *code, const struct value *in, int stride, int radix,
                          struct value *out) {
    struct value sums[MAX_RADIX], differences[MAX_RADIX];
    enum gpufuse_dtype dtype = in->dtype;
    out[0] = in[0];
    for (int i = 1; 2 * i < radix; i++) {
        struct value near = in[(ptrdiff_t)i * stride], far = in[(ptrdiff_t)(radix - i) * stride];
        sums[i] = COMPUTE(code, ADD, near, far);
        differences[i] = rotate(code, COMPUTE(code, SUBTRACT, near, far), 1, 4);
        out[0] = COMPUTE(code, ADD, out[0], sums[i]);
    }
    for (int k = 1; 2 * k < radix; k++) {
        struct value even = in[0], odd = value_number(code, dtype, 0);
        for (int i = 1; 2 * i < radix; i++) {
            double angle = 2 * M_PI * (i * k % radix) / radix;
            even = value_multiply_add(code, sums[i], value_number(code, dtype, cos(angle)), even);
            odd = value_multiply_add(code, differences[i], value_number(code, dtype, sin(angle)),
                                     odd);
        }
        out[k] = COMPUTE(code, ADD, even, odd);
        out[radix - k] = COMPUTE(code, SUBTRACT, even, odd);
    }
}

static void transform_registers(struct code *code, const struct value *in, int stride, int radix,
                                struct value *out) {
    if (radix % 2 != 0) {
        transform_odd(code, in, stride, radix, out);
        return;
    }
    int half = radix / 2;
    transform_registers(code, in, 2 * stride, half, out);
    transform_registers(code, in + stride, 2 * stride, half, out + half);
    for (int k = 0; k < half; k++) {
        struct value odd = rotate(code, out[half + k], k, radix);
        out[half + k] = COMPUTE(code, SUBTRACT, out[k], odd);
        out[k] = COMPUTE(code, ADD, out[k], odd);
    }
}

/* From transforms of length `done` to those of `radix` times that. */
static void write_pass(struct code *code, int side, int done, int radix) {
    const struct node *node = code->group->anchor;
    int length = (int)length_of(code->group), apart = length / radix;
    struct value in[MAX_RADIX] = {0}, out[MAX_RADIX] = {0};
    emit(code,
         "for (uint at = item; at < ROWS * %d; at += GROUP) {\n"
         "const uint j = at %% %d, k = j %% %d, start = (at - j) * %d;",
         apart, apart, done, radix);
    for (int i = 0; i < radix; i++) {
        in[i] =
            value_define(code, node->dtype, 2, "tile[%d][spaced(start + j + %d)]", side, i * apart);
        if (i == 0 || done == 1)
            continue;
        const struct index *root =
            index_declare(code, "root", length, PRINT(code, "k * %d", i * apart / done));
        in[i] =
            times(code, in[i], evaluate(code, node->operands[2], index_lanes(code, root, 2)).text);
    }
    transform_registers(code, in, 1, radix, out);
    for (int i = 0; i < radix; i++)
        emit(code, "tile[%d][spaced(start + (j - k) * %d + k + %d)] = %s;", 1 - side, radix,
             i * done, out[i].text);
    emit(code, "}\nbarrier(CLK_LOCAL_MEM_FENCE);");
}

/* Opens a loop over the tile, and returns the position among rows of `length`. */
static const struct index *open_elements(struct code *code, struct size length) {
    emit(code, "for (uint at = item; at < ROWS * LENGTH; at += GROUP) {\n"
               "const index row = group * ROWS + at / LENGTH, column = at %% LENGTH;");
    const struct index *row = index_variable(code, "row", code->group->anchor->ordering->rows, 1);
    return index_scale_add(code, row, length, index_variable(code, "column", length, 1));
}

static int next_radix(int64_t left) {
    int radix = left == 16 ? 4 : USUAL_RADIX;
    while (radix > 1 && left % radix != 0)
        radix--;
    if (radix == 1)
        radix = left % MAX_RADIX == 0 ? MAX_RADIX : 11;
    return radix;
}

static struct outline write_fourier(struct code *code, int phase) {
    (void)phase;
    const struct node *node = code->group->anchor;
    const struct ordering *ordering = node->ordering;
    const char *type = type_name(code, node->dtype, 2);
    int length = (int)length_of(code->group), side = 0;
    code_define(code, "ROWS", code->schedule.tile_m);
    code_define(code, "LENGTH", length);
    code_declare_size(code, "rows", ordering->rows);
    code_declare_size(code, "kept", ordering->kept);
    code_add_function(code, spaced_function);
    emit_first(code, "local %s tile[2][ROWS * LENGTH + ROWS * LENGTH / 16];", type);
    emit_work_item(code);

    const struct index *position = open_elements(code, ordering->length);
    emit(code, "%s element = 0;\nif (row < rows) {", type);
    struct value real = evaluate(code, node->operands[0], position);
    emit(code, "element = (%s)(%s, %s);", type, real.text,
         evaluate(code, node->operands[1], position).text);
    emit(code, "}\ntile[0][spaced(at)] = element;\n}\nbarrier(CLK_LOCAL_MEM_FENCE);");

    for (int done = 1; done < length; done *= next_radix(length / done), side = 1 - side)
        write_pass(code, side, done, next_radix(length / done));

    position = index_lanes(code, open_elements(code, ordering->kept), 2);
    emit(code, "if (row < rows && column < kept) {");
    supply(code, node, position, value_define(code, node->dtype, 2, "tile[%d][spaced(at)]", side));
    sinks_store(code, node->count, position);
    emit(code, "}\n}");
    return (struct outline){.work_groups = OVER_UP(ordering->rows, code->schedule.tile_m)};
}

static bool fourier_fits(const struct subject *subject, const struct schedule *schedule) {
    const struct group *group = subject->group;
    return schedule->lanes == 2 && schedule->tile_m > 0 &&
           fourier_bytes(schedule->tile_m * length_of(group), group->anchor->dtype) <=
               subject->target->local_bytes;
}

static struct schedule schedule_for(const struct subject *subject, int64_t elements) {
    int64_t length = length_of(subject->group);
    struct schedule schedule = {.lanes = 2, .tile_m = (int)MAX(elements / length, 1)};
    while (schedule.tile_m > 1 && !fourier_fits(subject, &schedule))
        schedule.tile_m /= 2;
    int items = (int)power_of_two_from(CLAMP(schedule.tile_m * length / USUAL_RADIX, 32, 256));
    schedule.work_group = subject->family->lone_teams ? 1 : subject_work_group(subject, items);
    return schedule;
}

static struct schedule guess_fourier(const struct subject *subject) {
    return schedule_for(subject, USUAL_TILE);
}

static void propose_fourier(struct candidates *candidates) {
    for (int elements = 2 * USUAL_TILE; elements >= USUAL_TILE / 4; elements /= 2) {
        struct schedule schedule = schedule_for(candidates->subject, elements);
        offer(candidates, schedule);
        schedule.work_group *= 2;
        offer(candidates, schedule);
    }
}

const struct kind fourier_kind = {.guess = guess_fourier,
                                  .fits = fourier_fits,
                                  .propose = propose_fourier,
                                  .write = write_fourier};
