/* A work-group takes one turn for `tile_m` samples and `tile_n` units, `tile_k` of the depth at a
 * time. It fetches its weights, waits for those that took the turn before for the same samples, and
 * leaves its part of the next state in scratch memory. A first kernel puts the first state there.
 *
 * Work-groups draw tickets, which name their work in the order of turns. So each waits only for
 * some that have started: they need not all fit on the device, and the launch can be sliced. */
#include "daemon/kernels/kinds/recurrence/relay.h"

#include "daemon/kernels/writer/functions.h"

#define MAX_SAMPLES 16
#define MOST_VECTORS 32 /* across a work-group */
#define MOST_WEIGHTS 16 /* vectors that a work-item holds */
#define SIGNAL_WORDS 8  /* from one to the next */
#define MAX_PARTS 4

/* A chain is the samples that share work-groups. Each turn of each has a signal, which counts the
 * slices of units that are done. Before them all is the next ticket. */
struct relay {
    struct code *code;
    const struct node *node;
    const struct recurrence *sizes;
    const char *type;
    struct size rows, blocks, chains, slices, signal_words;
};

/* That of the partial sums, which also holds the state while it is multiplied. */
static int local_elements(const struct schedule *schedule) {
    return schedule->tile_m * MAX(schedule->work_group * schedule->lanes, schedule->tile_k);
}

static void declare_scratch(const struct relay *relay) {
    struct code *code = relay->code;
    code_declare_size(code, "signal_words", relay->signal_words);
    code_declare_size(code, "elements", TIMES(relay->rows, relay->sizes->state));
    emit(code,
         "global uint *signals = (global uint *)%s;\n"
         "global %s *states = (global %s *)(signals + signal_words);",
         code_scratch(code), relay->type, relay->type);
}

static struct size write_start(const struct relay *relay) {
    struct code *code = relay->code;
    struct size elements = TIMES(relay->rows, relay->sizes->state);
    emit(code, "const index at = get_global_id(0);\n"
               "if (at < signal_words)\n"
               "    signals[at] = 0;\n"
               "if (at < elements) {");
    emit(code, "states[at] = %s;\n}",
         evaluate(code, relay->node->operands[1], index_variable(code, "at", elements, 1)).text);
    return OVER_UP(PLUS(elements, relay->signal_words), code->schedule.work_group);
}

/* Work-items past the last sample or unit repeat it, and store nothing. */
static void draw_ticket(const struct relay *relay) {
    struct code *code = relay->code;
    code_declare_size(code, "depth", relay->sizes->depth);
    code_declare_size(code, "samples", relay->sizes->samples);
    code_declare_size(code, "blocks", relay->blocks);
    code_declare_size(code, "chains", relay->chains);
    code_declare_size(code, "slices", relay->slices);
    emit_first(code, "local uint ticket;");
    emit(
        code,
        "const int item = get_local_id(0), member = item / VECTORS, vector = item %% VECTORS;\n"
        "if (item == 0)\n"
        "    ticket = atomic_inc(signals);\n"
        "barrier(CLK_LOCAL_MEM_FENCE);\n"
        "const index link = ticket / slices, first_unit = ticket %% slices * UNITS;\n"
        "const index turn = link / chains, set = link %% chains / blocks;\n"
        "const index first_sample = link %% blocks * SAMPLES;\n"
        "const int own = min(item / UNITS, SAMPLES - 1);\n"
        "const index sample = min(first_sample + own, samples - 1);\n"
        "const index unit = min(first_unit + item %% UNITS, depth - 1);\n"
        "const bool has_unit = sample == first_sample + item / UNITS && unit == first_unit + item %% UNITS;\n"
        "const index place = (set * samples + sample) * PARTS * depth + unit;\n"
        "global const %s *state = states + (turn & 1) * elements;",
        relay->type);
}

/* Evaluates what a node needs that no turn changes, which then costs no time after the wait. */
static void evaluate_ahead(struct code *code, const struct node *node,
                           const struct index *position) {
    if (node->primitive == NODE_LITERAL || code_recall(code, node->operands, position))
        return;
    code_remember(code, node->operands, position, node);
    if (!code->group->placements[node->id].pinned) {
        evaluate(code, node, position);
    } else if (node->primitive == NODE_SCALAR) {
        for (int i = 0; i < node->operand_count; i++)
            evaluate_ahead(code, node->operands[i], position);
    } else if (node->primitive == NODE_CONCAT) {
        struct size sizes[] = {node->concatenation->left, node->concatenation->right};
        struct division row = index_divide(code, position, PLUS(sizes[0], sizes[1]));
        for (int i = 0; i < 2; i++) {
            struct confinement at =
                index_confine(code, row.remainder, TIMES(i, sizes[0]), sizes[i]);
            if (at.tested == at.limited)
                evaluate_ahead(code, node->operands[i],
                               index_scale_add(code, row.quotient, sizes[i], at.result));
        }
    }
}

/* A member has four neighbouring lines of the matrix in each round of its team. */
static void fetch_weights(const struct relay *relay) {
    struct code *code = relay->code;
    const struct recurrence *sizes = relay->sizes;
    int lanes = code->schedule.lanes;
    emit(code,
         "%s weights[CHUNK / TEAM];\n"
         "#pragma unroll\n"
         "for (int i = 0; i < CHUNK / TEAM; i++) {\n"
         "const index at = from + (i / 4 * TEAM + member) * 4 + i %% 4;",
         type_name(code, relay->node->dtype, lanes));
    const struct index *line =
        index_scale_add(code, index_variable(code, "set", sizes->sets, 1), sizes->depth,
                        index_declare(code, "line", sizes->depth, "min(at, depth - 1)"));
    const struct index *columns =
        index_lanes(code, index_variable(code, "column", OVER(sizes->width, lanes), 1), lanes);
    struct value weights = evaluate(code, relay->node->operands[0],
                                    index_scale_add(code, line, sizes->width, columns));
    emit(code, "weights[i] = at < depth ? %s : 0;\n}", value_spread(code, weights, lanes).text);
}

static const char multiply_chunk[] = //
    "if (item == 0 && from == 0 && turn > 0)\n"
    "    await_count(signals + (link - chains + 1) * SIGNAL_WORDS, slices);\n"
    "barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);\n"
    "for (int part = 0; part < PARTS; part++)\n"
    "    old[part] = state[place + part * depth];\n"
    "#pragma unroll\n"
    "for (int round = 0; round < SAMPLES * CHUNK; round += GROUP * LANES) {\n"
    "const int spot = round + item * LANES;\n"
    "const index row = set * samples + min(first_sample + spot / CHUNK, samples - 1);\n"
    "const index at = from + spot % CHUNK;\n"
    "const ${vector} given = *(global const ${vector} *)(state + row * PARTS * depth + min(at, depth - LANES));\n"
    "if (spot < SAMPLES * CHUNK)\n"
    "    ((local ${vector} *)tile)[spot / LANES] = at < depth ? given : 0;\n"
    "}\n"
    "barrier(CLK_LOCAL_MEM_FENCE);\n"
    "#pragma unroll\n"
    "for (int i = 0; i < CHUNK / TEAM; i += 4) {\n"
    "#pragma unroll\n"
    "for (int row = 0; row < SAMPLES; row++) {\n"
    "const ${type}4 four = tile[(row * CHUNK + i * TEAM) / 4 + member];\n"
    "sums[row] = fma((${vector})four.x, weights[i], sums[row]);\n"
    "sums[row] = fma((${vector})four.y, weights[i + 1], sums[row]);\n"
    "sums[row] = fma((${vector})four.z, weights[i + 2], sums[row]);\n"
    "sums[row] = fma((${vector})four.w, weights[i + 3], sums[row]);\n"
    "}\n"
    "}";

static const char join_members[] = //
    "barrier(CLK_LOCAL_MEM_FENCE);\n"
    "#pragma unroll\n"
    "for (int row = 0; row < SAMPLES; row++)\n"
    "    ((local ${vector} *)tile)[(member * SAMPLES + row) * VECTORS + vector] = sums[row];\n"
    "barrier(CLK_LOCAL_MEM_FENCE);\n"
    "local ${type} *products = (local ${type} *)tile;\n"
    "for (int spot = item; spot < SAMPLES * GATES * UNITS; spot += GROUP) {\n"
    "${type} sum = products[spot];\n"
    "#pragma unroll\n"
    "for (int other = 1; other < TEAM; other++)\n"
    "    sum += products[other * SAMPLES * GATES * UNITS + spot];\n"
    "products[spot] = sum;\n"
    "}\n"
    "barrier(CLK_LOCAL_MEM_FENCE);";

static void multiply_state(const struct relay *relay) {
    struct code *code = relay->code;
    const char *vector = type_name(code, relay->node->dtype, code->schedule.lanes);
    emit_first(code, "local %s4 tile[%d];", relay->type,
               (int)divide_up(local_elements(&code->schedule), 4));
    emit(
        code,
        "const index column = (vector * LANES / UNITS * depth +\n"
        "                      min(first_unit + vector * LANES %% UNITS, depth - LANES)) / LANES;\n"
        "%s old[PARTS];\n"
        "%s sums[SAMPLES] = {0};\n"
        "for (index from = 0; from < depth; from += CHUNK) {",
        relay->type, vector);
    fetch_weights(relay);
    emit(code, "%s\n}", FILL(code, multiply_chunk, "type", relay->type, "vector", vector));
    emit(code, "%s", FILL(code, join_members, "type", relay->type, "vector", vector));
}

/* A unit reads only its own products and state, so it is enough to know which. */
static struct value read_turn(struct code *code, const struct node *node,
                              const struct index *position) {
    const struct recurrence *sizes = code->group->anchor->recurrence;
    bool is_state = node->port == TURN_STATE;
    position = index_divide(code, position, is_state ? sizes->state : sizes->width).remainder;
    const struct index *which = index_divide(code, position, sizes->depth).quotient;
    const char *text = which->term_count == 0 && !which->constant.formula
                           ? NUMBER(code, which->constant.at_hand)
                           : index_text(code, which);
    return value_define(
        code, node->dtype, 1,
        is_state ? "old[%s]" : "products[(own * GATES + %s) * UNITS + item %% UNITS]", text);
}

static void write_turn(const struct relay *relay) {
    struct code *code = relay->code;
    const struct recurrence *sizes = relay->sizes;
    const struct node *node = relay->node;
    const struct index *positions[MAX_PARTS];
    draw_ticket(relay);
    const struct index *row =
        index_scale_add(code, index_variable(code, "turn", sizes->turns, 1), sizes->sets,
                        index_variable(code, "set", sizes->sets, 1));
    row = index_scale_add(code, row, sizes->samples,
                          index_variable(code, "sample", sizes->samples, 1));
    const struct index *first =
        index_scale_add(code, row, sizes->state, index_variable(code, "unit", sizes->depth, 1));
    for (int part = 0; part < sizes->parts; part++) {
        positions[part] = index_offset(code, first, TIMES(sizes->depth, part));
        evaluate_ahead(code, node->operands[2], positions[part]);
    }
    multiply_state(relay);
    code->read_turn = read_turn;
    for (int part = 0; part < sizes->parts; part++) {
        struct value next = evaluate(code, node->operands[2], positions[part]);
        supply(code, node, positions[part], next);
        emit(code, "if (has_unit)\n    states[(~turn & 1) * elements + place + %d * depth] = %s;",
             part, next.text);
    }
    emit(code, "barrier(CLK_GLOBAL_MEM_FENCE);\n"
               "if (item == 0)\n"
               "    raise_count(signals + (link + 1) * SIGNAL_WORDS, 1);\n"
               "if (has_unit) {");
    for (int part = 0; part < sizes->parts; part++)
        sinks_store(code, node->count, positions[part]);
    emit(code, "}");
}

struct outline write_relay(struct code *code, int phase) {
    const struct schedule *schedule = &code->schedule;
    const struct node *node = code->group->anchor;
    const struct recurrence *sizes = node->recurrence;
    struct relay relay = {.code = code,
                          .node = node,
                          .sizes = sizes,
                          .type = type_name(code, node->dtype, 1),
                          .rows = TIMES(sizes->sets, sizes->samples),
                          .blocks = OVER_UP(sizes->samples, schedule->tile_m),
                          .slices = OVER_UP(sizes->depth, schedule->tile_n)};
    relay.chains = TIMES(sizes->sets, relay.blocks);
    struct size links = TIMES(sizes->turns, relay.chains);
    relay.signal_words = TIMES(PLUS(links, 1), SIGNAL_WORDS);
    struct size state_bytes = TIMES(TIMES(relay.rows, sizes->state), dtype_size(node->dtype));
    struct outline outline = {.work_groups = TIMES(links, relay.slices),
                              .more = phase == 0,
                              .scratch_bytes =
                                  PLUS(TIMES(relay.signal_words, 4), TIMES(state_bytes, 2))};
    code_rely_on(code, outline.work_groups, UINT32_MAX);
    declare_scratch(&relay);
    if (phase == 0) {
        outline.work_groups = write_start(&relay);
        return outline;
    }
    code_define(code, "SAMPLES", schedule->tile_m);
    code_define(code, "UNITS", schedule->tile_n);
    code_define(code, "CHUNK", schedule->tile_k);
    code_define(code, "TEAM", schedule->team);
    code_define(code, "LANES", schedule->lanes);
    code_define(code, "VECTORS", schedule->work_group / schedule->team);
    code_define(code, "GATES", sizes->gates);
    code_define(code, "PARTS", sizes->parts);
    code_define(code, "SIGNAL_WORDS", SIGNAL_WORDS);
    function_add_signals(code);
    write_turn(&relay);
    return outline;
}

/* A team holds the whole depth if it can, and a turn has about a work-group for each compute unit.
 */
struct schedule relay_schedule(const struct subject *subject, int items) {
    const struct node *node = subject->group->anchor;
    const struct recurrence *sizes = node->recurrence;
    int64_t depth = power_of_two_from(MAX(size_estimate(sizes->depth), MOST_WEIGHTS));
    int lanes = size_alignment(sizes->depth, ACCESS_BYTES / (int)dtype_size(node->dtype));
    items = subject_work_group(subject, items);
    int team = (int)CLAMP(depth / MOST_WEIGHTS, 1, MAX(items / 16, 16));
    int each = (int)MAX(MIN(items / team, MOST_VECTORS) / power_of_two_from(sizes->gates), 1);
    struct schedule schedule = {.work_group = (int)sizes->gates * each * team,
                                .lanes = lanes,
                                .team = team,
                                .tile_m = 1,
                                .tile_n = each * lanes,
                                .tile_k = team * MOST_WEIGHTS};
    int64_t samples = size_estimate(sizes->samples);
    int64_t slices =
        size_estimate(sizes->sets) * divide_up(size_estimate(sizes->depth), schedule.tile_n);
    for (struct schedule more = schedule; schedule.tile_m < samples; schedule = more) {
        more.tile_m *= 2;
        if (slices * divide_up(samples, schedule.tile_m) <= subject->target->compute_units ||
            !relay_fits(subject, &more))
            break;
    }
    return schedule;
}

bool relay_fits(const struct subject *subject, const struct schedule *schedule) {
    const struct node *node = subject->group->anchor;
    const struct recurrence *sizes = node->recurrence;
    if (sizes->gates == 0 || !subject->target->never_starves || subject->family->lone_teams ||
        sizes->parts > MAX_PARTS || size_estimate(node->count) > INT32_MAX ||
        schedule->work_group > subject->target->max_work_group)
        return false;
    if (schedule->tile_m < 1 || schedule->tile_m > MAX_SAMPLES || schedule->team < 1 ||
        schedule->tile_k < 1 || schedule->tile_k % (4 * schedule->team) != 0 ||
        schedule->tile_k > schedule->team * MOST_WEIGHTS)
        return false;
    return schedule->lanes * dtype_size(node->dtype) <= ACCESS_BYTES &&
           SURELY_DIVIDES(schedule->lanes, sizes->depth) &&
           schedule->tile_n % schedule->lanes == 0 &&
           schedule->work_group ==
               sizes->gates * schedule->tile_n / schedule->lanes * schedule->team &&
           schedule->tile_m * schedule->tile_n <= schedule->work_group &&
           (local_elements(schedule) + 8) * dtype_size(node->dtype) <=
               target_tile_bytes(subject->target);
}
