/* An operation's attributes: the operator's defaults, overlaid with what the workload gives. */
#include "daemon/graph/workload/load.h"

#include "proto/message.h"

#include <string.h>

struct attribute_rules {
    struct attribute *defaults;
    const char **names; /* ends with NULL */
    size_t count;
};

/* `rule` is one "name=default" of operators.def, and is cut up in place. */
static struct attribute parse_rule(char *rule) {
    static const char *const kinds[] = {
        [ATTRIBUTE_INT] = "int",     [ATTRIBUTE_REAL] = "real",   [ATTRIBUTE_INTS] = "ints",
        [ATTRIBUTE_REALS] = "reals", [ATTRIBUTE_CHOICE] = "",     [ATTRIBUTE_TYPE] = "type",
        [ATTRIBUTE_TEXT] = "text",   [ATTRIBUTE_GRAPH] = "graph", [ATTRIBUTE_TENSOR] = "tensor"};
    struct attribute attribute = {.name = strsep(&rule, "=")};
    const char *text = strsep(&rule, "!");
    attribute.required = rule != NULL;
    for (attribute.kind = 0; attribute.kind <= ATTRIBUTE_TENSOR; attribute.kind++)
        if (strcmp(text, kinds[attribute.kind]) == 0)
            return attribute;

    attribute.present = true;
    if (strchr(text, '|')) {
        attribute.kind = ATTRIBUTE_CHOICE;
        attribute.choices = text;
    } else if (strchr(text, '.')) {
        attribute.kind = ATTRIBUTE_REAL;
        attribute.value.real = decimal_parse(&text);
    } else {
        attribute.kind = ATTRIBUTE_INT;
        attribute.value.integer = (int64_t)decimal_parse(&text);
    }
    return attribute;
}

static struct attribute_rules *parse_rules(struct arena *arena, const char *text) {
    struct attribute_rules *rules = NEW(arena, struct attribute_rules);
    char *rest = *text ? arena_copy(arena, text, strlen(text) + 1) : NULL;
    while (rest)
        APPEND(arena, rules->defaults, rules->count, parse_rule(strsep(&rest, " ")));
    rules->names = NEW_ARRAY(arena, const char *, rules->count + 1);
    for (size_t i = 0; i < rules->count; i++)
        rules->names[i] = rules->defaults[i].name;
    return rules;
}

/* A list of words is joined by spaces. */
static const char *read_text(struct arena *arena, const msgpack_object *value, const char *what) {
    if (value->type != MSGPACK_OBJECT_ARRAY)
        return document_text(arena, value, what);
    struct text text = {0};
    for (size_t i = 0; i < value->via.array.size; i++)
        text_print(arena, &text, "%s%s", i ? " " : "",
                   document_text(arena, &value->via.array.ptr[i], what));
    return text_string(&text);
}

static void read_attribute(struct arena *arena, struct attribute *attribute,
                           const msgpack_object *value) {
    const char *what = arena_print(arena, "attribute '%s'", attribute->name);
    attribute->present = true;
    switch (attribute->kind) {
    case ATTRIBUTE_INT:
        attribute->value = document_number(arena, value, what, GPUFUSE_I64);
        break;
    case ATTRIBUTE_REAL:
        attribute->value = document_number(arena, value, what, GPUFUSE_F32);
        break;
    case ATTRIBUTE_INTS:
    case ATTRIBUTE_REALS:
        document_list(arena, value, what);
        attribute->tensor = document_numbers(
            arena, value, what, attribute->kind == ATTRIBUTE_INTS ? GPUFUSE_I64 : GPUFUSE_F32);
        break;
    case ATTRIBUTE_CHOICE:
        attribute->value.integer = document_choice(arena, value, what, attribute->choices);
        break;
    case ATTRIBUTE_TYPE:
        attribute->value.integer = document_dtype(arena, value, what);
        break;
    case ATTRIBUTE_GRAPH:
        attribute->subgraph = document_text(arena, value, what);
        break;
    case ATTRIBUTE_TEXT:
        attribute->text = read_text(arena, value, what);
        break;
    case ATTRIBUTE_TENSOR:
        attribute->tensor = document_tensor(arena, value);
        break;
    }
}

void attributes_load(struct loader *loader, struct operation *operation,
                     const msgpack_object *given) {
    struct arena *arena = loader->arena;
    struct attribute_rules **parsed = &loader->parsed[operation->rule - loader->table->rules];
    if (!*parsed)
        *parsed = parse_rules(arena, operation->rule->attributes);
    const struct attribute_rules *rules = *parsed;

    struct attribute *attributes = rules->defaults;
    if (given) {
        document_check_keys(arena, given, "attribute", rules->names);
        attributes = arena_copy(arena, attributes, rules->count * sizeof *attributes);
    }
    for (size_t i = 0; i < rules->count; i++) {
        const msgpack_object *value = message_find(given, rules->names[i]);
        if (value)
            read_attribute(arena, &attributes[i], value);
        else if (attributes[i].required)
            arena_refuse(arena, "the attribute '%s' is required", rules->names[i]);
    }
    operation->attributes = attributes;
    operation->attribute_count = rules->count;
}
