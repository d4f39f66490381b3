#include "client/import/onnx/composition.h"

#include <assert.h>
#include <ctype.h>

struct composition {
    const char *domain, *type, *ports, *attributes, *body;
};

static const struct composition compositions[] = {
#define STANDARD(name, ...) {"", #name, __VA_ARGS__},
#define MICROSOFT(name, ...) {"com.microsoft", #name, __VA_ARGS__},
#include "client/import/onnx/compositions.def"
};

const struct composition *onnx_composition_find(const char *domain, const char *type) {
    domain = domain_is_standard(domain) ? "" : domain;
    for (size_t i = 0; i < sizeof compositions / sizeof *compositions; i++) {
        if (strcmp(compositions[i].type, type) == 0 && strcmp(compositions[i].domain, domain) == 0)
            return &compositions[i];
    }
    return NULL;
}

/* Values are borrowed from `kept`, and one that is absent is NULL. */
struct reader {
    struct onnx_node *node;
    const char *next;
    json_t *scope, *kept;
    bool idle; /* in a branch that is not taken */
};

struct word {
    char text[40];
};

static json_t *keep(struct reader *reader, json_t *value) {
    bool is_kept = json_array_append_new(reader->kept, value) == 0;
    reader->node->translation->broken |= !is_kept;
    return is_kept ? value : NULL;
}

static bool consume(struct reader *reader, const char *symbol) {
    reader->next += strspn(reader->next, " ");
    bool found = strncmp(reader->next, symbol, strlen(symbol)) == 0;
    reader->next += found ? strlen(symbol) : 0;
    return found;
}

static struct word read_word(struct reader *reader) {
    struct word word = {0};
    consume(reader, "");
    for (char *end = word.text; isalnum((unsigned char)*reader->next) || *reader->next == '_';)
        *end++ = *reader->next++;
    return word;
}

static json_t *present(json_t *value) {
    return json_is_null(value) ? NULL : value;
}

static void define(struct reader *reader, const char *name, json_t *value) {
    translation_set(reader->node->translation, reader->scope, name,
                    value ? json_incref(value) : json_null());
}

static json_t *read_choice(struct reader *reader);

/* Up to the closing bracket. Named values go to `attributes`. */
static json_t *read_list(struct reader *reader, const char *bracket, json_t *attributes) {
    struct translation *translation = reader->node->translation;
    json_t *list = keep(reader, json_array());
    while (!consume(reader, bracket)) {
        const char *start = reader->next;
        struct word key = read_word(reader);
        if (!*key.text && consume(reader, "*")) {
            json_object_update(attributes, reader->node->attributes);
        } else if (!consume(reader, "==") && consume(reader, "=")) {
            json_t *value = read_choice(reader);
            if (value)
                translation_set(translation, attributes, key.text, json_incref(value));
        } else {
            reader->next = start;
            json_t *value = read_choice(reader);
            translation_append(translation, list, value ? json_incref(value) : json_null());
        }
        consume(reader, ",");
    }
    return list;
}

static json_t *inline_tensor(const char *dtype, json_t *numbers) {
    if (json_is_array(numbers))
        return json_pack("{s:s, s:[I], s:O}", "dtype", dtype, "shape",
                         (json_int_t)json_array_size(numbers), "data", numbers);
    return json_pack("{s:s, s:[], s:[O]}", "dtype", dtype, "shape", "data", numbers);
}

/* Returns the list of its results. */
static json_t *read_call(struct reader *reader, const char *type, size_t result_count) {
    struct translation *translation = reader->node->translation;
    json_t *attributes = keep(reader, json_object());
    json_t *operands = read_list(reader, ")", attributes),
           *first = present(json_array_get(operands, 0));
    if (reader->idle || !first)
        return NULL;
    if (strcmp(type, "at") == 0)
        return keep(reader,
                    json_pack("[O?]", json_array_get(first, (size_t)json_integer_value(
                                                                json_array_get(operands, 1)))));
    if (strcmp(type, "type") == 0)
        return keep(reader, json_pack("[O?]", onnx_weights_fact(reader->node, first, "dtype")));
    if (strcmp(type, "unless_zero") == 0)
        return json_is_true(onnx_weights_fact(reader->node, first, "is_zero")) ? NULL : operands;
    if (islower((unsigned char)*type))
        return keep(reader, json_pack("[o]", inline_tensor(type, first)));
    while (json_is_null(json_array_get(operands, json_array_size(operands) - 1)))
        json_array_remove(operands, json_array_size(operands) - 1);
    if (json_array_size(operands) == 1 && (strcmp(type, "Add") == 0 || strcmp(type, "Mul") == 0))
        return operands;
    json_t *results = keep(reader, json_array());
    for (size_t i = 0; i < result_count; i++)
        translation_append(translation, results, onnx_temporary_name(translation));
    translation_append(translation, translation->ops,
                       json_pack("{s:s, s:O, s:O, s:O, s:O*}", "op", type, "in", operands, "out",
                                 results, "attrs", attributes, "name",
                                 json_object_get(reader->node->operation, "name")));
    return results;
}

static json_t *read_term(struct reader *reader) {
    if (consume(reader, "["))
        return read_list(reader, "]", NULL);
    if (consume(reader, "("))
        return json_array_get(read_list(reader, ")", NULL), 0);
    if (consume(reader, "'")) {
        const char *text = reader->next;
        reader->next = strchr(text, '\'') + 1;
        return keep(reader, json_stringn(text, (size_t)(reader->next - 1 - text)));
    }
    size_t length = strspn(reader->next, "-0123456789.e");
    if (length > 0 && *reader->next != 'e') {
        reader->next += length;
        return keep(reader, json_loadb(reader->next - length, length, JSON_DECODE_ANY, NULL));
    }
    bool is_indirect = consume(reader, "$");
    struct word word = read_word(reader);
    json_t *value = json_object_get(reader->scope, word.text);
    if (consume(reader, "("))
        return json_array_get(
            read_call(reader, is_indirect ? text_or_empty(json_string_value(value)) : word.text, 1),
            0);
    assert(value || strcmp(word.text, "_") == 0 || reader->node->translation->broken);
    return value;
}

static json_t *read_sum(struct reader *reader) {
    json_t *value = present(read_term(reader));
    for (bool adds; (adds = consume(reader, "+")) || consume(reader, "-");) {
        uint64_t a = (uint64_t)json_integer_value(value),
                 b = (uint64_t)json_integer_value(read_term(reader));
        value = keep(reader, json_integer((json_int_t)(adds ? a + b : a - b)));
    }
    if (consume(reader, "<"))
        return keep(reader, json_integer(json_integer_value(value) <
                                         json_integer_value(read_term(reader))));
    return consume(reader, "==") ? keep(reader, json_integer(json_equal(value, read_term(reader))))
                                 : value;
}

static json_t *read_branch(struct reader *reader, bool is_taken) {
    bool was_idle = reader->idle;
    reader->idle |= !is_taken;
    json_t *value = read_choice(reader);
    reader->idle = was_idle;
    return value;
}

static json_t *read_choice(struct reader *reader) {
    json_t *value = read_sum(reader);
    if (consume(reader, "|")) {
        json_t *otherwise = read_branch(reader, !value);
        return value ? value : otherwise;
    }
    if (!consume(reader, "?"))
        return value;
    bool holds = value && !(json_is_number(value) && json_number_value(value) == 0);
    json_t *first = read_branch(reader, holds);
    consume(reader, ":");
    json_t *second = read_branch(reader, !holds);
    return holds ? first : second;
}

static void read_statement(struct reader *reader) {
    struct word names[4];
    size_t count = 0;
    do
        names[count++] = read_word(reader);
    while (consume(reader, ","));
    consume(reader, "=");
    if (count == 1) {
        define(reader, names[0].text, read_choice(reader));
    } else {
        struct word type = read_word(reader);
        consume(reader, "(");
        json_t *results = read_call(reader, type.text, count);
        for (size_t i = 0; i < count; i++)
            define(reader, names[i].text, json_array_get(results, i));
    }
    consume(reader, ";");
}

/* Takes the attributes that are listed from the node, and leaves it the others. */
static void bind_attributes(struct reader *reader, const struct composition *composition) {
    struct onnx_node *node = reader->node;
    for (reader->next = composition->attributes; *reader->next && !consume(reader, "*");) {
        struct word name = read_word(reader);
        bool is_fixed = consume(reader, "!");
        json_t *usual = is_fixed || consume(reader, "=") ? read_term(reader) : NULL;
        json_t *given = onnx_attribute(node, name.text);
        bool is_allowed = !is_fixed || !given || json_equal(given, usual);
        for (size_t i = 0; i < json_array_size(usual); i++)
            is_allowed |= json_equal(given, json_array_get(usual, i));
        if (!is_allowed)
            translation_lack(node->translation, "attribute %s of %s", name.text, node->type);
        define(reader, name.text, given ? given : usual);
        json_object_del(node->attributes, name.text);
    }
    for (void *at = json_object_iter(node->attributes); at && !strchr(composition->attributes, '*');
         at = json_object_iter_next(node->attributes, at))
        translation_lack(node->translation, "attribute %s of %s", json_object_iter_key(at),
                         node->type);
}

static void bind_operands(struct reader *reader) {
    struct onnx_node *node = reader->node;
    bool has_ended = false;
    for (size_t i = 0;
         !(has_ended = has_ended || consume(reader, ">")) || i < json_array_size(node->in); i++) {
        struct word name = has_ended ? (struct word){"_"} : read_word(reader);
        bool is_optional = !has_ended && consume(reader, "?");
        if (strcmp(name.text, "_") == 0 ? onnx_operand(node, i) != NULL
                                        : !is_optional && !onnx_operand(node, i))
            translation_lack(node->translation, "%s %s operand %zu", node->type,
                             onnx_operand(node, i) ? "with" : "without", i);
        else if (strcmp(name.text, "_") != 0)
            define(reader, name.text, onnx_operand(node, i));
        if (!json_object_get(reader->scope, name.text))
            define(reader, name.text, NULL);
    }
}

static void deliver_results(struct reader *reader) {
    struct onnx_node *node = reader->node;
    struct translation *translation = node->translation;
    for (size_t i = 0; i < json_array_size(node->out); i++) {
        json_t *value = present(json_object_get(reader->scope, read_word(reader).text));
        json_t *name = json_array_get(node->out, i);
        if (value && present(name))
            translation_append(
                translation, translation->ops,
                json_pack("{s:s, s:[O], s:[O]}", "op", "Identity", "in", value, "out", name));
        else if (json_object_get(translation->used, json_string_value(name)))
            translation_lack(translation, "result %zu of %s", i, node->type);
    }
}

static void compose(const struct composition *composition, struct onnx_node *node) {
    struct reader reader = {.node = node, .scope = json_object(), .kept = json_array()};
    bind_attributes(&reader, composition);
    reader.next = composition->ports;
    bind_operands(&reader);
    const char *results = reader.next;
    for (reader.next = composition->body; *reader.next;)
        read_statement(&reader);
    reader.next = results;
    deliver_results(&reader);
    json_decref(reader.scope);
    json_decref(reader.kept);
}

/* After the result's scale and zero point come three operands for each part. */
static void join_parts(struct onnx_node *node) {
    json_t *parts = json_array();
    for (size_t i = 2; i < json_array_size(node->in); i += 3) {
        json_t *part = onnx_emit(node, "DequantizeLinear", NULL, "[OOO?]", onnx_operand(node, i),
                                 onnx_operand(node, i + 1), onnx_operand(node, i + 2));
        translation_append(node->translation, parts, json_incref(part));
    }
    json_t *whole = onnx_emit(
        node, "Concat", json_pack("{s:O*}", "axis", onnx_attribute(node, "axis")), "o", parts);
    while (json_array_size(node->in) > 2)
        json_array_remove(node->in, 2);
    onnx_operand_set(node, 2, whole);
}

void onnx_composition_apply(const struct composition *composition, struct onnx_node *node) {
    if (strcmp(composition->type, "QLinearConcat") == 0)
        join_parts(node);
    compose(composition, node);
}
