/* A recurrence: in each turn a state is multiplied by a matrix, and pointwise work on the products
 * gives the next state. Each sample has a work-group, which takes all its turns with no launch
 * between them. `team` work-items share each sum. A large matrix goes by relay.h, where it can. */
#include "daemon/kernels/kinds/recurrence/relay.h"

#define MOST_LOCAL_BYTES (32 << 10)
#define FEW_WEIGHTS (1 << 13) /* one compute unit reads them sooner than a relay hands over */
#define MAX_TEAM 16

static struct value read_array(struct code *code, const char *array, const char *offset,
                               const struct index *place) {
    enum gpufuse_dtype dtype = code->group->anchor->dtype;
    int lanes = (int)place->lanes;
    const struct index *first = index_first_lane(code, place);
    if (lanes > 1 && first)
        return value_define(code, dtype, lanes, "vload%d(0, &%s[%s%s])", lanes, array, offset,
                            index_text(code, first));
    const char *parts[MAX_LANES];
    for (int lane = 0; lane < lanes; lane++)
        parts[lane] = PRINT(code, "%s[%s%s]", array, offset,
                            value_part(code, index_value(code, place), lane, 1).text);
    return value_define(code, dtype, lanes, "%s",
                        vector_text(code, type_name(code, dtype, lanes), parts, lanes));
}

static void write_array(struct code *code, const char *array, const char *vector,
                        struct value value) {
    if (value.lanes > 1)
        emit(code, "vstore%d(%s, %s, %s);", value.lanes, value.text, vector, array);
    else
        emit(code, "%s[%s] = %s;", array, vector, value.text);
}

static struct value read_turn(struct code *code, const struct node *node,
                              const struct index *position) {
    const struct recurrence *sizes = code->group->anchor->recurrence;
    if (node->port == TURN_STATE)
        return read_array(code, "state", "", index_divide(code, position, sizes->state).remainder);
    const struct index *column = index_divide(code, position, sizes->width).remainder;
    struct value sum = read_array(code, "products", "", column);
    for (int part = 1; part < code->schedule.team; part++)
        sum = COMPUTE(code, ADD, sum,
                      read_array(code, "products", PRINT(code, "%d * width + ", part), column));
    return sum;
}

static void multiply_state(struct code *code) {
    const struct node *anchor = code->group->anchor;
    const struct recurrence *sizes = anchor->recurrence;
    int lanes = size_alignment(sizes->width, code->schedule.lanes);
    struct size vectors = OVER(sizes->width, lanes);
    code_declare_size(code, "vectors", vectors);
    emit(code, "for (index spot = item; spot < TEAM * vectors; spot += GROUP) {\n"
               "const index column = spot %% vectors;");
    struct value sum = value_variable(code, "sum", value_number(code, anchor->dtype, 0), lanes);
    emit(code, "#pragma unroll 8\nfor (index at = spot / vectors; at < depth; at += TEAM) {");
    const struct index *line =
        index_scale_add(code, index_variable(code, "set", sizes->sets, 1), sizes->depth,
                        index_variable(code, "at", sizes->depth, 1));
    const struct index *columns =
        index_lanes(code, index_variable(code, "column", vectors, 1), lanes);
    struct value weights =
        evaluate(code, anchor->operands[0], index_scale_add(code, line, sizes->width, columns));
    value_assign(
        code, sum,
        value_multiply_add(code, value_define(code, anchor->dtype, 1, "state[at]"), weights, sum));
    emit(code, "}");
    write_array(code, "products", "spot", sum);
    emit(code, "}");
}

/* A work-item that is alone does the pointwise work in vectors. */
static const struct index *place_in_state(struct code *code) {
    const struct recurrence *sizes = code->group->anchor->recurrence;
    int lanes = code->family->lone_teams ? code->schedule.lanes : 1;
    lanes = size_alignment(sizes->state, size_alignment(sizes->depth, lanes));
    return index_lanes(code, index_variable(code, "place", OVER(sizes->state, lanes), 1), lanes);
}

/* Opens a loop over the places of a state, and copies the node's values to the array. */
static struct value fill_state(struct code *code, const char *array, const struct node *node,
                               const struct index *position) {
    int lanes = (int)position->lanes;
    emit(code, "for (index place = item; place < length%s; place += GROUP) {",
         lanes > 1 ? PRINT(code, " / %d", lanes) : "");
    struct value value = value_spread(code, evaluate(code, node, position), lanes);
    write_array(code, array, "place", value);
    return value;
}

static struct outline write_recurrence(struct code *code, int phase) {
    if (code->schedule.tile_n)
        return write_relay(code, phase);
    const struct node *anchor = code->group->anchor;
    const struct recurrence *sizes = anchor->recurrence;
    const char *type = type_name(code, anchor->dtype, 1);
    struct size rows = TIMES(sizes->sets, sizes->samples);
    struct size kept = PLUS(TIMES(sizes->width, code->schedule.team), TIMES(sizes->state, 2));
    int room = (int)(MIN(code->target->local_bytes, MOST_LOCAL_BYTES) / dtype_size(anchor->dtype));
    bool is_local = CAN_ASSUME_AT_MOST(kept, room);
    const char *space = is_local ? "local" : "global";
    const char *barrier =
        is_local ? "barrier(CLK_LOCAL_MEM_FENCE);" : "barrier(CLK_GLOBAL_MEM_FENCE);";
    code_define(code, "TEAM", code->schedule.team);
    code_declare_size(code, "turns", sizes->turns);
    code_declare_size(code, "depth", sizes->depth);
    code_declare_size(code, "width", sizes->width);
    code_declare_size(code, "length", sizes->state);
    emit_work_item(code);
    code_bound_size(code, TIMES(rows, kept), INT32_MAX);
    if (is_local)
        emit_first(code, "local %s products[%d];", type, room);
    else
        emit(code, "global %s *products = (global %s *)%s + group * %s;", type, type,
             code_scratch(code), code_size(code, "kept", kept));
    emit(code, "%s %s *states = products + TEAM * width;\nconst index set = group / %s;", space,
         type, code_size(code, "samples", sizes->samples));

    const struct index *row = index_variable(code, "group", rows, 1);
    const struct index *place = place_in_state(code);
    fill_state(code, "states", anchor->operands[1],
               index_scale_add(code, row, sizes->state, place));
    emit(code, "}");
    emit(code,
         "for (index turn = 0; turn < turns; turn++) {\n%s\n"
         "%s %s *state = states + (turn & 1) * length, *next = states + (~turn & 1) * length;",
         barrier, space, type);
    multiply_state(code);
    emit(code, "%s", barrier);
    row = index_scale_add(code, index_variable(code, "turn", sizes->turns, 1), rows, row);
    const struct index *position = index_scale_add(code, row, sizes->state, place);
    code->read_turn = read_turn;
    supply(code, anchor, position, fill_state(code, "next", anchor->operands[2], position));
    sinks_store(code, anchor->count, position);
    emit(code, "}\n}");
    return (struct outline){
        .work_groups = rows,
        .scratch_bytes = is_local ? SIZE(0) : TIMES(TIMES(rows, kept), dtype_size(anchor->dtype))};
}

static bool recurrence_fits(const struct subject *subject, const struct schedule *schedule) {
    if (schedule->tile_n)
        return relay_fits(subject, schedule);
    return schedule->team > 0 && schedule->team <= MAX_TEAM && schedule->work_group <= 1024;
}

/* One compute unit reads the whole matrix in each turn, so it needs many loads under way. */
static struct schedule schedule_by_sample(const struct subject *subject) {
    if (subject->family->lone_teams)
        return (struct schedule){.work_group = 1, .lanes = MAX_LANES, .team = 1};
    const struct recurrence *sizes = subject->group->anchor->recurrence;
    int64_t vectors = power_of_two_from(divide_up(size_estimate(sizes->width), 4));
    int64_t team = CLAMP(MIN(size_estimate(sizes->depth) / 16, 512 / vectors), 1, 8);
    int items = (int)power_of_two_from(CLAMP(vectors * team, 32, 512));
    return (struct schedule){
        .work_group = subject_work_group(subject, items), .lanes = 4, .team = (int)team};
}

static struct schedule guess_recurrence(const struct subject *subject) {
    const struct recurrence *sizes = subject->group->anchor->recurrence;
    if (size_estimate(TIMES(sizes->depth, sizes->width)) <= FEW_WEIGHTS)
        return schedule_by_sample(subject);
    struct schedule relay = relay_schedule(subject, size_estimate(sizes->samples) > 4 ? 256 : 512);
    return relay_fits(subject, &relay) ? relay : schedule_by_sample(subject);
}

static void propose_recurrence(struct candidates *candidates) {
    struct schedule more = schedule_by_sample(candidates->subject), fewer = more;
    for (int items = 128; items <= 512; items *= 2) {
        struct schedule relay = relay_schedule(candidates->subject, items);
        offer(candidates, relay);
        relay.tile_m /= 2;
        offer(candidates, relay);
    }
    offer(candidates, more);
    more.work_group *= 2;
    more.team *= 2;
    fewer.work_group /= 2;
    fewer.team /= 2;
    offer(candidates, more);
    offer(candidates, fewer);
}

const struct kind recurrence_kind = {.guess = guess_recurrence,
                                     .fits = recurrence_fits,
                                     .propose = propose_recurrence,
                                     .write = write_recurrence};
