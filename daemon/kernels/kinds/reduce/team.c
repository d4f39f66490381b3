#include "daemon/kernels/kinds/reduce/team.h"

#include "daemon/kernels/writer/functions.h"

#define WARP 32

static bool goes_across(const struct reduction *reduction) {
    return reduction->columns.strides[reduction->columns.shape.rank - 1] != 1;
}

int64_t team_lane_extent(const struct group *group) {
    const struct reduction *reduction = group->anchor->reduction;
    const struct layout *layout = goes_across(reduction) ? &reduction->rows : &reduction->columns;
    return layout->shape.dims[layout->shape.rank - 1];
}

struct team team_measure(const struct group *group, const struct schedule *schedule) {
    const struct reduction *reduction = group->anchor->reduction;
    struct team team = {reduction, goes_across(reduction), .length = reduction->length,
                        .row_vectors = reduction->row_count};
    if (team.across)
        team.row_vectors /= schedule->lanes;
    else
        team.length = divide_up(team.length, schedule->lanes);
    team.blocks = divide_up(team.row_vectors, schedule->group / schedule->team);
    return team;
}

bool team_fits(const struct subject *subject, const struct schedule *schedule) {
    size_t lanes = goes_across(subject->group->anchor->reduction) ? schedule->lanes : 1;
    if (target_is_cpu(subject->target))
        return schedule->team == 1;
    return is_power_of_two(schedule->group) && is_power_of_two(schedule->team) &&
           schedule->team <= schedule->group && schedule->group >= WARP &&
           schedule->group * lanes * sizeof(uint64_t) <= subject->target->local_bytes;
}

struct team team_declare(struct code *code) {
    const struct schedule *schedule = &code->schedule;
    struct team team = team_measure(code->group, schedule);
    team.alone =
        target_is_cpu(code->target) || (code->tier == TIER_SPECIALISED && schedule->team == 1);
    emit_work_item(code);
    if (team.alone) {
        emit(code, "const int team = 1, member = 0, teams = GROUP, place = item;");
    } else {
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
    team.row = index_lanes(code, index_variable(code, "row", team.row_vectors, 1),
                           team.across ? schedule->lanes : 1);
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

static void combine_into(struct code *code, enum scalar scalar, struct value total,
                         const char *other) {
    struct value operand = value_define(code, total.dtype, total.lanes, "%s", other);
    value_assign(code, total, value_apply(code, scalar, (struct value[]){total, operand}));
}

static void combine_in_tree(struct code *code, enum scalar scalar, struct value total) {
    const char *shared = team_exchange(code, total);
    emit(code,
         "%s[item] = %s;\n"
         "barrier(CLK_LOCAL_MEM_FENCE);\n"
         "for (int step = team / 2; step > 0; step /= 2) {\n"
         "if (member < step) {",
         shared, total.text);
    combine_into(code, scalar, total, PRINT(code, "%s[item + step * apart]", shared));
    emit(code,
         "%s[item] = %s;\n"
         "}\n"
         "barrier(CLK_LOCAL_MEM_FENCE);\n"
         "}\n"
         "%s = %s[item - member * apart];\n"
         "barrier(CLK_LOCAL_MEM_FENCE);",
         shared, total.text, total.text, shared);
}

/* How work-items fall into subgroups is the device's choice, so the team must be the whole group.
 */
static void add_in_subgroups(struct code *code, struct value total) {
    const char *shared = team_exchange(code, total);
    emit(code, "if (team == GROUP) {");
    struct value part = value_define(code, total.dtype, 1, "sub_group_reduce_add(%s)", total.text);
    emit(code,
         "if (get_sub_group_local_id() == 0)\n"
         "    %s[get_sub_group_id()] = %s;\n"
         "barrier(CLK_LOCAL_MEM_FENCE);\n"
         "%s = %s[0];\n"
         "for (uint other = 1; other < get_num_sub_groups(); other++) {",
         shared, part.text, total.text, shared);
    combine_into(code, SCALAR_ADD, total, PRINT(code, "%s[other]", shared));
    emit(code, "}\nbarrier(CLK_LOCAL_MEM_FENCE);\n} else {");
    combine_in_tree(code, SCALAR_ADD, total);
    emit(code, "}");
}

static void combine_in_warp(struct code *code, enum scalar scalar, struct value total,
                            const char *width) {
    const char *swapped = PRINT(code, "as_$T(%s(as_uint($a), step))", function_of_swap(code));
    emit(code,
         "#pragma unroll\n"
         "for (int step = 1; step < 32; step *= 2) {\n"
         "if (step < %s) {",
         width);
    combine_into(code, scalar, total, template_fill(code, swapped, &total, 1));
    emit(code, "}\n}");
}

/* Each warp combines its own values in registers, and then those of all the team's warps. */
static void combine_by_shuffles(struct code *code, enum scalar scalar, struct value total) {
    const char *warps = code_name(code, "warps");
    emit_first(code, "local %s %s[GROUP / 32];", type_name(code, total.dtype, 1), warps);
    combine_in_warp(code, scalar, total, "team");
    emit(code,
         "if (team > 32) {\n"
         "if (item %% 32 == 0)\n"
         "    %s[item / 32] = %s;\n"
         "barrier(CLK_LOCAL_MEM_FENCE);\n"
         "%s = %s[(item - member) / 32 + (item & (team / 32 - 1))];",
         warps, total.text, total.text, warps);
    combine_in_warp(code, scalar, total, "team / 32");
    emit(code, "}");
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

struct value team_combine(struct code *code, const struct team *team, enum scalar scalar,
                          struct value value) {
    value = team_fold_lanes(code, team, scalar, value);
    if (team->alone)
        return value;
    struct value total = value_variable(code, "total", value, (int)team->row->lanes);
    if (target_has_ptx(code->target) && !team->across && dtype_size(value.dtype) <= 4)
        combine_by_shuffles(code, scalar, total);
    else if (code->target->has_subgroups && !team->across && scalar == SCALAR_ADD &&
             dtype_is_float(value.dtype)) /* their maximum might drop a NaN */
        add_in_subgroups(code, total);
    else
        combine_in_tree(code, scalar, total);
    return total;
}
