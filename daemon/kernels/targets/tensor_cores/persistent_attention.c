/* Attention on Hopper, fed by the copy engine. A work-group stays for several tiles of queries, and
 * goes through each in *rounds*. A round's stage has a block of keys and the values of the block
 * before, so that the softmax of one is worked out while the tensor cores add the other.
 *
 * A warp for the copies alone would take a third of the registers. So whichever warp is the last to
 * leave a stage has it filled again, from a *ledger* of all the work-group's tiles. */
#include "daemon/kernels/targets/tensor_cores/attention_tiles.h"
#include "daemon/kernels/targets/tensor_cores/copy_engine.h"

static const char functions[] = //
    "typedef struct {\n"
    "uint begin, end, clear_begin, clear_end, rounds, number, first_column, unused;\n"
    "} entry;\n\n"
    "bool is_last_to_leave(uint count) {\n"
    "uint earlier;\n"
    "asm volatile(\"atom.shared.inc.u32 %0, [%1], %2;\"\n"
    "             : \"=r\"(earlier) : \"r\"(count), \"n\"(GROUP / 32 - 1) : \"memory\");\n"
    "return earlier == GROUP / 32 - 1;\n"
    "}\n\n"
    "void meet(uint place, uint items) {\n"
    "asm volatile(\"bar.sync %0, %1;\" :: \"r\"(place), \"r\"(items) : \"memory\");\n"
    "}\n\n"
    "void pass_by(uint place, uint items) {\n"
    "asm volatile(\"bar.arrive %0, %1;\" :: \"r\"(place), \"r\"(items) : \"memory\");\n"
    "}";

#define AWAIT_STAGE "signal_await(filled + stage * 8, phase);"
#define MEET_WARP_GROUP "meet(1 + warp / 4, 128);"

/* Fills `stage` for a round, which counts from the first of tile `turn` and may be a later one's.
 */
static void request_round(struct code *code, struct attention_tiles *tiles, const char *turn,
                          const char *round) {
    tile_aim(&tiles->keys, NULL, "next", "0");
    tile_aim(&tiles->values, NULL, "its->first_column", "next - KEYS");
    emit(code,
         "local const entry *its = ledger + %s;\n"
         "uint its_round = %s;\n"
         "for (; its < ledger + turns && its_round >= its->rounds; its++)\n"
         "    its_round -= its->rounds;\n"
         "if (its < ledger + turns) {\n"
         "const uint next = its->begin + its_round * KEYS, pair = its->number;\n"
         "const bool has_keys = its_round + 1 < its->rounds, has_values = its_round > 0;\n"
         "signal_expect(filled + stage * 8, has_keys * %d + has_values * %d);\n"
         "if (has_keys) {",
         turn, round, tile_bytes(&tiles->keys), tile_bytes(&tiles->values));
    engine_request(code, "pair", 0, &tiles->keys, "filled + stage * 8");
    emit(code, "}\nif (has_values) {");
    engine_request(code, "pair", 1, &tiles->values, "filled + stage * 8");
    emit(code, "}\n}");
}

/* Leaves the stage of the round `back` rounds ago. */
static void leave_stage(struct code *code, struct attention_tiles *tiles, int back) {
    emit(code,
         "if (lane == 0) {\n"
         "const uint left = %s, stage = left;\n"
         "if (is_last_to_leave(leavers + stage * 4)) {",
         back ? "stage ? stage - 1 : STAGES - 1" : "stage");
    request_round(code, tiles, "turn",
                  PRINT(code, "(uint)(first_key - begin) / KEYS + STAGES - %d", back));
    emit(code, "}\n}\ngather_warp();");
}

/* With a stage to spare, a warp leaves one only when it has the next round's steps to wait for. */
static bool leaves_late(const struct code *code) {
    return code->schedule.stages > 2;
}

static void end_round(struct code *code, struct attention_tiles *tiles, bool is_last) {
    if (is_last || !leaves_late(code))
        leave_stage(code, tiles, 0);
    emit(code, "first_key += KEYS;\n"
               "phase ^= stage == STAGES - 1;\n"
               "stage = stage == STAGES - 1 ? 0 : stage + 1;");
}

static void fetch_queries(struct code *code, struct attention attention,
                          struct attention_tiles *tiles, const char *turn) {
    emit(code, "if (%s < turns) {", turn);
    attention_place(code, &attention, PRINT(code, "TILE_OF(%s)", turn));
    tile_aim(&tiles->queries, attention.batch, "first_query", "0");
    tile_fill_band(code, &tiles->queries);
    emit(code, "}");
}

/* The warps share the tiles out. Their drafts lie in the ring, which is not yet in use. */
static void write_ledger(struct code *code, struct attention attention,
                         struct attention_tiles *tiles) {
    emit(code, "#pragma unroll 1\n"
               "for (int turn = warp; turn < turns; turn += GROUP / 32) {\n"
               "const index number = TILE_OF(turn);");
    attention_place(code, &attention, "number");
    attention_find_keys(code, &attention, function_of_swap(code));
    tiles->keys.block.batch = tiles->values.block.batch = attention.batch;
    engine_describe(code, "number", PRINT(code, "base + warp * %d", DRAFT_BYTES), &tiles->keys,
                    &tiles->values);
    emit(code,
         "const uint rounds = begin < end ? (end - begin + KEYS - 1) / KEYS + 1 : 0;\n"
         "const entry own = {begin, end, clear_begin, clear_end, rounds, number, first_column};\n"
         "if (lane == 0)\n"
         "    ledger[turn] = own;\n"
         "gather_warp();\n"
         "}");
}

/* A `team` of warp groups takes the tensor cores in turns, so that each one's softmax falls in the
 * steps of the others. */
static void start_steps(struct code *code, const struct softmax *softmax,
                        struct attention_tiles *tiles, bool scores, bool sums) {
    int team = code->schedule.team;
    emit(code, AWAIT_STAGE);
    if (team)
        emit(code, "meet(8 + warp / 4, 256);");
    if (scores)
        matrix_step(code, &softmax->scores, &tiles->queries, &tiles->keys, false);
    if (sums)
        matrix_step(code, &softmax->sums, NULL, &tiles->values, true);
    if (team)
        emit(code, "pass_by(8 + (warp / 4 + 1) %% %d, 256);", team);
    if (sums && leaves_late(code))
        leave_stage(code, tiles, 1);
}

/* Awaiting the stage a second time is a loop, which keeps ptxas from moving the wait for the sums
 * ahead of the softmax. */
static void weigh_blocks(struct code *code, const struct softmax *softmax,
                         struct attention_tiles *tiles) {
    const struct sums *scores = &softmax->scores, *sums = &softmax->sums;
    start_steps(code, softmax, tiles, true, false);
    matrix_await(code, scores, 0);
    softmax_weigh(code, softmax);
    end_round(code, tiles, false);
    softmax_hand_over(code, softmax);

    emit(code, "#pragma unroll 1\nwhile (first_key < end) {");
    sums_settle(code, sums);
    start_steps(code, softmax, tiles, true, true);
    matrix_await(code, scores, 1);
    sums_settle(code, scores);
    softmax_weigh(code, softmax);
    sums_settle(code, scores);
    emit(code, AWAIT_STAGE);
    matrix_await(code, sums, 0);
    sums_settle(code, scores);
    end_round(code, tiles, false);
    softmax_hand_over(code, softmax);
    emit(code, "}");
}

/* The next tile's queries are on their way during the last round and the stores. */
static void attend_tile(struct code *code, struct attention *attention,
                        struct attention_tiles *tiles) {
    emit(code, "const index begin = uniform(ledger[turn].begin), end = uniform(ledger[turn].end);\n"
               "const index clear_begin = uniform(ledger[turn].clear_begin);\n"
               "const index clear_end = uniform(ledger[turn].clear_end);\n"
               "index first_key = begin;");
    attention_place(code, attention, "TILE_OF(turn)");
    struct softmax softmax = softmax_declare(code, attention, tiles->values.block.outer);
    emit(code, "asm volatile(\"cp.async.wait_all;\" ::: \"memory\");\n" PUBLISH "\n" MEET_WARP_GROUP
               "\nif (begin < end) {");
    weigh_blocks(code, &softmax, tiles);
    emit(code, "}\n" MEET_WARP_GROUP);
    fetch_queries(code, *attention, tiles, "turn + 1");
    emit(code, "if (begin < end) {");
    sums_settle(code, &softmax.sums);
    start_steps(code, &softmax, tiles, false, true);
    matrix_await(code, &softmax.sums, 0);
    end_round(code, tiles, true);
    emit(code, "}");
    softmax_finish(code, &softmax);
}

void persistent_attention_write(struct code *code, struct attention *attention,
                                struct attention_tiles *tiles, int at_once) {
    const struct schedule *schedule = &code->schedule;
    bool in_pairs = attention_has_margins(code->group) && schedule->repeat % 2 == 0;
    engine_declare(code, attention->outline.work_groups, at_once, in_pairs ? 2 : 1,
                   &attention->outline);
    code_add_function(code, functions);
    attention_tiles_turn(code, tiles, "stage * STAGE_BYTES");
    emit(code,
         "const uint filled = base + %d, leavers = filled + 64;\n"
         "local entry *ledger = (local entry *)(tiles + %d + 128);\n"
         "if (item < STAGES) {\n"
         "signal_start(filled + item * 8, 1);\n"
         "((local uint *)(tiles + %d + 64))[item] = 0;\n"
         "}",
         tiles->bytes, tiles->bytes, tiles->bytes);
    fetch_queries(code, *attention, tiles, "0");
    write_ledger(code, *attention, tiles);
    emit(code, PUBLISH "\nbarrier(CLK_LOCAL_MEM_FENCE);\n"
                       "#pragma unroll 1\n"
                       "for (uint stage = 0; stage < STAGES && item == 0; stage++) {");
    request_round(code, tiles, "0", "stage");
    emit(code, "}\ngather_warp();");
    if (schedule->team)
        emit(code, "if (warp / 4 == %d)\n    pass_by(8, 256);", schedule->team - 1);

    emit(code, "uint stage = 0, phase = 0;\n"
               "#pragma unroll 1\n"
               "for (int turn = 0; turn < turns; turn++) {");
    attend_tile(code, attention, tiles);
    emit(code, "}");
    if (schedule->team)
        emit(code, "if (warp / 4 == 0)\n    meet(8, 256);");
}
