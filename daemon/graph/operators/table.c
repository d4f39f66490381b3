#include "daemon/graph/operators/table.h"

#include "daemon/graph/operators/lowerings.h"
#include "daemon/graph/operators/names.h"

#define ONLY(dtype) (1U << GPUFUSE_##dtype)
#define INTEGERS                                                                                   \
    (ONLY(U8) | ONLY(U16) | ONLY(U32) | ONLY(U64) | ONLY(I8) | ONLY(I16) | ONLY(I32) | ONLY(I64))
#define FLOATS (ONLY(F16) | ONLY(BF16) | ONLY(F32) | ONLY(F64))
#define NUMBERS (INTEGERS | FLOATS)
#define ANY (NUMBERS | ONLY(BOOL))
#define BYTES (ONLY(U8) | ONLY(I8))
#define LEVELS (INTEGERS | ONLY(U4) | ONLY(I4))
#define ALL (ANY | LEVELS)

static const struct operator_rule rules[] = {
#define OPERATOR(word, letters, dtypes, defaults, ...)                                             \
    {.name = #word, .signature = letters, .types = dtypes, .attributes = defaults, __VA_ARGS__},
#include "daemon/graph/operators/operators.def"
#undef OPERATOR
};

struct graph *graph_load(const msgpack_object *workload, size_t max_operations,
                         struct gpufuse_error *error) {
    struct operator_table table = {
        .rules = rules, .names = operator_names, .count = OPERATOR_COUNT};
    struct graph *graph = graph_read(workload, &table, max_operations, error);
    if (!graph || graph_cut(graph, error))
        return graph;
    graph_free(graph);
    return NULL;
}
