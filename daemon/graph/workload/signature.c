/* Checks an operation's operands against its operator's signature (see operators.def), gives bare
 * numbers their types, and defines the outputs. */
#include "daemon/graph/workload/load.h"

#include "proto/message.h"

#include <ctype.h>
#include <string.h>

#define UNKNOWN (-1)

/* What the operands have settled so far. */
struct types {
    int main, second; /* T and U: a dtype, or UNKNOWN */
};

static bool is_left_out(const msgpack_object *operand) {
    return operand->type == MSGPACK_OBJECT_NIL || message_text_is(operand, "");
}

static void check_arity(struct arena *arena, const char *letters, msgpack_object_array given,
                        const char *noun) {
    size_t most = strcspn(letters, "+>"), least = 0;
    while (least < most && isupper(letters[least]))
        least++;
    if (letters[most] == '+' && given.size < least)
        arena_refuse(arena, "expected at least %zu %s, but got none", least, noun);
    if (letters[most] != '+' && (given.size < least || given.size > most))
        arena_refuse(arena, "expected %s%zu %s%s, but got %u",
                     least < most ? arena_print(arena, "%zu to ", least) : "", most, noun,
                     most == 1 ? "" : "s", given.size);
    for (size_t i = 0; i < given.size; i++)
        if (isupper(letters[MIN(i, most - 1)]) && is_left_out(&given.ptr[i]))
            arena_refuse(arena, "%s %zu cannot be left out", noun, i);
}

static const char *type_names(struct arena *arena, unsigned types) {
    struct text text = {0};
    for (int dtype = 0; dtype < DTYPE_COUNT_WITH_PACKED; dtype++)
        if (types >> dtype & 1)
            text_print(arena, &text, "%s%s",
                       text.length == 0 ? "" : (types >> dtype == 1 ? " or " : ", "),
                       dtype_name(dtype));
    return text_string(&text);
}

/* Range's operands are read when planning, and still share the type of its result. */
static char type_letter(const struct operation *operation, size_t input) {
    char letter = operation_input_letter(operation, input);
    return letter == 'R' && operation->rule->signature[0] == 'R' ? 'T' : letter;
}

static unsigned allowed_types(const struct operation *operation, char letter, struct types types) {
    switch (letter) {
    case 'T':
        return types.main == UNKNOWN ? operation->rule->types : 1U << types.main;
    case 'U':
        return types.second == UNKNOWN ? ~0U : 1U << types.second;
    case 'B':
        return 1U << GPUFUSE_BOOL;
    case 'I':
    case 'N':
        return 1U << GPUFUSE_I32 | 1U << GPUFUSE_I64;
    case 'F':
        return 1U << GPUFUSE_F16 | 1U << GPUFUSE_BF16 | 1U << GPUFUSE_F32 | 1U << GPUFUSE_F64;
    default:
        return ~0U;
    }
}

static void check_type(struct arena *arena, const struct operation *operation, size_t input,
                       struct types *types) {
    const struct graph_value *value = operation->inputs[input];
    char letter = type_letter(operation, input);
    unsigned allowed = allowed_types(operation, letter, *types);
    if (!(allowed >> value->dtype & 1))
        arena_refuse(arena, "input %zu ('%.200s') is %s, but %s was expected", input,
                     value->name ? value->name : "inline", dtype_name(value->dtype),
                     type_names(arena, allowed));
    if (letter == 'T')
        types->main = (int)value->dtype;
    else if (letter == 'U' || letter == 'A')
        types->second = (int)value->dtype;
}

static int attribute_type(const struct operation *operation) {
    const struct attribute *attribute;
    if ((attribute = operation_attribute(operation, "to")) ||
        (attribute = operation_attribute(operation, "output_datatype")) ||
        (attribute = operation_attribute(operation, "dtype")) ||
        (attribute = operation_attribute(operation, "output_type")) ||
        (attribute = operation_attribute(operation, "output_dtype")))
        return (int)attribute->value.integer;
    if ((attribute = operation_attribute(operation, "value")))
        return (int)attribute->tensor.dtype;
    if (operation_attribute(operation, "value_int") || operation_attribute(operation, "value_ints"))
        return GPUFUSE_I64;
    return UNKNOWN;
}

static int first_known(int first, int second, int third) {
    return first != UNKNOWN ? first : (second != UNKNOWN ? second : third);
}

/* The type that a bare number takes as this input. */
static int number_type(const struct operation *operation, char letter, struct types types) {
    const char *result = strchr(operation->rule->signature, '>') + 1;
    switch (letter) {
    case 'T':
        return types.main;
    case 'U':
        if (*result == 'Q' || *result == 'X')
            return first_known(attribute_type(operation), UNKNOWN,
                               *result == 'Q' ? GPUFUSE_U8 : GPUFUSE_F32);
        return first_known(types.second, types.main, UNKNOWN);
    case 'B':
        return GPUFUSE_BOOL;
    case 'I':
    case 'N':
        return GPUFUSE_I64;
    case 'F':
        return types.main == GPUFUSE_F64 ? GPUFUSE_F64 : GPUFUSE_F32;
    case 'R':
        return GPUFUSE_F32;
    default:
        return UNKNOWN;
    }
}

static enum gpufuse_dtype output_type(const struct operation *operation, char letter,
                                      struct types types) {
    switch (letter) {
    case 'T':
        return types.main;
    case 'U':
        return types.second;
    case 'B':
        return GPUFUSE_BOOL;
    case 'I':
        return GPUFUSE_I64;
    case 'W':
        return GPUFUSE_I32;
    case 'F':
        return GPUFUSE_F32;
    default:
        return first_known(attribute_type(operation), types.second,
                           letter == 'Q' ? GPUFUSE_U8 : GPUFUSE_F32);
    }
}

static struct graph_value *define_inline(struct loader *loader, enum gpufuse_dtype dtype,
                                         struct inline_tensor contents) {
    struct graph_value *value = loader_define(loader, NULL, dtype, VALUE_INLINE);
    value->contents = contents;
    return value;
}

static struct graph_value *define_numbers(struct loader *loader, const struct operation *operation,
                                          size_t input, const msgpack_object *numbers,
                                          struct types types) {
    int dtype = number_type(operation, type_letter(operation, input), types);
    if (dtype == UNKNOWN)
        arena_refuse(loader->arena,
                     "nothing gives input %zu a type: write it as {\"dtype\", \"shape\", \"data\"}",
                     input);
    const char *what = arena_print(loader->arena, "input %zu", input);
    enum gpufuse_dtype kept = dtype_is_half(dtype) ? GPUFUSE_F32 : dtype;
    return define_inline(loader, dtype, document_numbers(loader->arena, numbers, what, kept));
}

/* Operands that have a type come first, so that the bare numbers can take theirs. */
static struct types load_inputs(struct loader *loader, struct operation *operation,
                                msgpack_object_array given) {
    struct types types = {.main = UNKNOWN, .second = UNKNOWN};
    operation->inputs = NEW_ARRAY(loader->arena, struct graph_value *, given.size);
    operation->input_count = given.size;
    for (size_t i = 0; i < given.size; i++) {
        const msgpack_object *operand = &given.ptr[i];
        if (operand->type == MSGPACK_OBJECT_MAP) {
            struct inline_tensor tensor = document_tensor(loader->arena, operand);
            operation->inputs[i] = define_inline(loader, tensor.dtype, tensor);
        } else if (operand->type == MSGPACK_OBJECT_STR && !is_left_out(operand)) {
            operation->inputs[i] = loader_use(loader, operand);
        }
        if (operation->inputs[i])
            check_type(loader->arena, operation, i, &types);
    }
    for (size_t i = 0; i < given.size; i++) {
        if (!operation->inputs[i] && !is_left_out(&given.ptr[i])) {
            operation->inputs[i] = define_numbers(loader, operation, i, &given.ptr[i], types);
            check_type(loader->arena, operation, i, &types);
        }
    }
    return types;
}

void operands_load(struct loader *loader, struct operation *operation, msgpack_object_array inputs,
                   msgpack_object_array outputs) {
    struct arena *arena = loader->arena;
    const char *letters = strchr(operation->rule->signature, '>') + 1;
    check_arity(arena, letters, outputs, "output");
    for (size_t i = 0; !operation->name && i < outputs.size; i++)
        if (!is_left_out(&outputs.ptr[i]))
            operation->name = document_text(arena, &outputs.ptr[i], "an output's name");
    check_arity(arena, operation->rule->signature, inputs, "input");
    struct types types = load_inputs(loader, operation, inputs);

    operation->outputs = NEW_ARRAY(arena, struct graph_value *, outputs.size);
    operation->output_count = outputs.size;
    struct graph_value *const *models =
        operation->rule->control ? subgraphs_load(loader, operation) : NULL;
    for (size_t i = 0; i < outputs.size; i++) {
        if (is_left_out(&outputs.ptr[i]))
            continue;
        char letter = (char)toupper(letters[MIN(i, strcspn(letters, "+") - 1)]);
        const char *name = document_text(arena, &outputs.ptr[i], "an output's name");
        enum gpufuse_dtype dtype =
            models ? models[i]->dtype : output_type(operation, letter, types);
        operation->outputs[i] = loader_define(loader, name, dtype, VALUE_RESULT);
        operation->outputs[i]->producer = operation;
    }
}
