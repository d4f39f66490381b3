#include "daemon/kernels/kinds/reduce/team.h"

#define MANY_ELEMENTS (1 << 20)
#define SMALL_TEAM 32

static bool goes_across(const struct reduction *reduction) {
    return !SAME(reduction->columns.strides[reduction->columns.shape.rank - 1], 1);
}

static const struct layout *lane_layout(const struct reduction *reduction) {
    return goes_across(reduction) ? &reduction->rows : &reduction->columns;
}

struct size team_lane_extent(const struct group *group) {
    const struct layout *layout = lane_layout(group->anchor->reduction);
    return layout->shape.dims[layout->shape.rank - 1];
}

static struct size count_vectors(const struct group *group, struct size elements, int lanes) {
    if (!rows_are_ragged(group, lanes))
        return OVER(elements, lanes);
    struct shape shape = lane_layout(group->anchor->reduction)->shape;
    return TIMES(shape_count(shape_part(shape, 0, (int)shape.rank - 1)),
                 OVER_UP(team_lane_extent(group), lanes));
}

struct team team_measure(const struct group *group, const struct schedule *schedule) {
    const struct reduction *reduction = group->anchor->reduction;
    struct team team = {.reduction = reduction,
                        .across = goes_across(reduction),
                        .length = reduction->length,
                        .row_vectors = reduction->row_count};
    struct size *vectors = team.across ? &team.row_vectors : &team.length;
    *vectors = count_vectors(group, *vectors, schedule->lanes);
    team.blocks = OVER_UP(team.row_vectors, schedule->work_group / schedule->team);
    return team;
}

struct ragged_vector team_ragged_vector(struct code *code, const struct index *vector) {
    int lanes = code->schedule.lanes;
    struct size extent = team_lane_extent(code->group);
    code_rely_on(code, lanes, extent);
    struct division line = index_divide(code, vector, OVER_UP(extent, lanes));
    const struct index *fresh =
        index_scale_add(code, line.remainder, lanes, index_constant(code, 0));
    const struct index *first =
        index_declare(code, "first", MINUS(extent, lanes - 1),
                      PRINT(code, "min((index)%s, %s)", index_text(code, fresh),
                            code_size(code, "last", MINUS(extent, lanes))));
    const struct index *place =
        index_scale_add(code, first, 1, index_lanes(code, index_constant(code, 0), lanes));
    return (struct ragged_vector){.lanes = index_scale_add(code, line.quotient, extent, place),
                                  .place = place,
                                  .fresh = fresh};
}

int team_work_group(const struct subject *subject, int lanes, int wanted) {
    size_t each = (goes_across(subject->group->anchor->reduction) ? lanes : 1) * sizeof(uint64_t);
    while (!subject->family->lone_teams && wanted > 1 &&
           wanted * each > subject->target->local_bytes)
        wanted /= 2;
    return subject_work_group(subject, wanted);
}

bool team_fits(const struct subject *subject, const struct schedule *schedule) {
    if (subject->family->lone_teams)
        return schedule->team == 1;
    return is_power_of_two(schedule->work_group) && is_power_of_two(schedule->team) &&
           schedule->team <= schedule->work_group &&
           team_work_group(subject, schedule->lanes, schedule->work_group) == schedule->work_group;
}

bool rows_are_many(const struct group *group) {
    return size_estimate(group->anchor->operands[0]->count) >= MANY_ELEMENTS;
}

bool team_is_fixed(const struct code *code) {
    return code->tier == TIER_SPECIALISED ||
           (rows_are_many(code->group) && code->schedule.team <= SMALL_TEAM &&
            !code->family->lone_teams);
}

struct team team_declare(struct code *code) {
    const struct schedule *schedule = &code->schedule;
    struct team team = team_measure(code->group, schedule);
    team.alone = code->family->lone_teams || (team_is_fixed(code) && schedule->team == 1);
    emit_work_item(code);
    if (team.alone) {
        emit(code, "const int team = 1, member = 0, teams = GROUP, place = item;");
    } else {
        if (team_is_fixed(code))
            emit(code, "const int team_bits = %d;", __builtin_ctz(schedule->team));
        else
            code_declare_size(code, "team_bits", __builtin_ctz(schedule->team));
        emit(code, "const int team = 1 << team_bits, teams = GROUP >> team_bits;");
        emit(code, "const int %s;",
             team.across ? "apart = teams, member = item * team / GROUP, place = item & (teams - 1)"
                         : "apart = 1, member = item & (team - 1), place = item >> team_bits");
    }

    code_declare_size(code, "rows", team.row_vectors);
    if (schedule->parts > 1) {
        code_declare_size(code, "blocks", team.blocks);
        emit(code, "const index part = group / blocks, block = group - part * blocks;");
    } else {
        emit(code, "const index part = 0, block = group;");
    }
    emit(code, "const bool has_row = block * teams + place < rows;\n"
               "const index row = min(block * teams + place, rows - 1);");
    if (team.alone)
        emit(code, "if (!has_row)\n    return;");
    team.row = index_variable(code, "row", team.row_vectors, 1);
    if (team.across)
        team.row = rows_are_ragged(code->group, schedule->lanes)
                       ? team_ragged_vector(code, team.row).lanes
                       : index_lanes(code, team.row, schedule->lanes);
    code->row = team.row;
    return team;
}

const struct index *team_position(struct code *code, const struct team *team,
                                  const struct index *column) {
    const struct index *start = index_locate(code, &team->reduction->rows, team->row);
    return index_scale_add(code, index_locate(code, &team->reduction->columns, column), 1, start);
}

const char *team_exchange(struct code *code, struct value like) {
    void **declared = code_slot(code, code->group);
    bool is_long = false;
    for (size_t i = 0; i < code->group->node_count; i++)
        is_long |= code->group->nodes[i]->primitive >= NODE_REDUCE &&
                   dtype_size(code->group->nodes[i]->dtype) == 8;
    if (!*declared)
        emit_first(code, "local %s exchange[GROUP];",
                   type_name(code, is_long ? GPUFUSE_U64 : GPUFUSE_U32, (int)code->row->lanes));
    *declared = code;
    const char *name = code_name(code, "shared"), *type = type_name(code, like.dtype, like.lanes);
    emit(code, "local %s *%s = (local %s *)exchange;", type, name, type);
    return name;
}

void team_combine_into(struct code *code, enum scalar scalar, struct value accumulator,
                       const char *other) {
    struct value operand = value_define(code, accumulator.dtype, accumulator.lanes, "%s", other);
    value_assign(code, accumulator,
                 value_apply(code, scalar, (struct value[]){accumulator, operand}));
}

static void combine_in_tree(struct code *code, enum scalar scalar, struct value accumulator) {
    const char *shared = team_exchange(code, accumulator);
    emit(code,
         "%s[item] = %s;\n"
         "barrier(CLK_LOCAL_MEM_FENCE);\n"
         "for (int step = team / 2; step > 0; step /= 2) {\n"
         "if (member < step) {",
         shared, accumulator.text);
    team_combine_into(code, scalar, accumulator, PRINT(code, "%s[item + step * apart]", shared));
    emit(code,
         "%s[item] = %s;\n"
         "}\n"
         "barrier(CLK_LOCAL_MEM_FENCE);\n"
         "}\n"
         "%s = %s[item - member * apart];\n"
         "barrier(CLK_LOCAL_MEM_FENCE);",
         shared, accumulator.text, accumulator.text, shared);
}

/* How work-items fall into subgroups is the device's choice, so the team must be the whole
 * work-group.
 */
static void add_in_subgroups(struct code *code, struct value accumulator) {
    const char *shared = team_exchange(code, accumulator);
    struct value part =
        value_define(code, accumulator.dtype, 1, "sub_group_reduce_add(%s)", accumulator.text);
    emit(code,
         "if (get_sub_group_local_id() == 0)\n"
         "    %s[get_sub_group_id()] = %s;\n"
         "barrier(CLK_LOCAL_MEM_FENCE);\n"
         "%s = %s[0];\n"
         "for (uint other = 1; other < get_num_sub_groups(); other++) {",
         shared, part.text, accumulator.text, shared);
    team_combine_into(code, SCALAR_ADD, accumulator, PRINT(code, "%s[other]", shared));
    emit(code, "}\nbarrier(CLK_LOCAL_MEM_FENCE);");
}

struct value team_fold_lanes(struct code *code, const struct team *team, enum scalar scalar,
                             struct value value) {
    while (!team->across && value.lanes > 1) {
        int half = value.lanes / 2;
        value = value_apply(code, scalar,
                            (struct value[]){value_part(code, value, 0, half),
                                             value_part(code, value, half, half)});
    }
    return value;
}

/* The way is chosen here and not in the kernel: a barrier under a condition, even one that all
 * work-items agree on, crashes Intel's compiler. */
struct value team_combine(struct code *code, const struct team *team, enum scalar scalar,
                          struct value value) {
    value = team_fold_lanes(code, team, scalar, value);
    if (team->alone)
        return value;
    struct value accumulator = value_variable(code, "total", value, (int)team->row->lanes);
    if (!team->across && code->family->combine_team &&
        code->family->combine_team(code, scalar, accumulator))
        return accumulator;
    if (code->target->has_subgroups && !team->across &&
        code->schedule.team == code->schedule.work_group && scalar == SCALAR_ADD &&
        dtype_is_float(value.dtype)) /* their maximum might drop a NaN */
        add_in_subgroups(code, accumulator);
    else
        combine_in_tree(code, scalar, accumulator);
    return accumulator;
}
