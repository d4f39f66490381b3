#include "daemon/graph/primitives/formula.h"

#include <assert.h>
#include <ctype.h>
#include <string.h>

struct parser {
    struct builder *builder;
    const char *next;
    axis_set axes;
    enum gpufuse_dtype dtype;
    const struct tensor *variables[26];
};

static struct tensor parse_comparison(struct parser *parser);

static bool consume(struct parser *parser, char symbol) {
    while (*parser->next == ' ')
        parser->next++;
    bool found = *parser->next == symbol;
    parser->next += found;
    return found;
}

static struct tensor call(const struct parser *parser, const char *name,
                          const struct tensor *arguments) {
    static const struct {
        const char *name;
        enum scalar scalar;
    } reductions[] = {{"sum", SCALAR_ADD},
                      {"product", SCALAR_MULTIPLY},
                      {"greatest", SCALAR_MAX},
                      {"least", SCALAR_MIN}};
    if (strcmp(name, "rough_exp") == 0 && !dtype_is_half(parser->dtype))
        name = "exp";
    for (int scalar = 0; scalar < SCALAR_COUNT; scalar++)
        if (*scalar_rules[scalar].name == *name && strcmp(scalar_rules[scalar].name, name) == 0)
            return tensor_apply(scalar, arguments);
    for (size_t i = 0; i < sizeof reductions / sizeof *reductions; i++)
        if (strcmp(reductions[i].name, name) == 0)
            return tensor_reduce(arguments[0], reductions[i].scalar, parser->axes);
    assert(strcmp(name, "mean") == 0);
    return tensor_mean(arguments[0], parser->axes);
}

static struct tensor parse_name(struct parser *parser) {
    char name[32] = {0};
    size_t length = 0;
    while (isalnum((unsigned char)*parser->next) || *parser->next == '_')
        name[length++] = *parser->next++;
    if (length == 1)
        return *parser->variables[name[0] - 'a'];
    if (!consume(parser, '('))
        return tensor_parameter(parser->builder, parser->dtype,
                                operation_attribute(parser->builder->operation, name)->value.real);

    struct tensor arguments[MAX_OPERANDS];
    int count = 0;
    do
        arguments[count++] = parse_comparison(parser);
    while (consume(parser, ','));
    consume(parser, ')');
    return call(parser, name, arguments);
}

static struct tensor parse_factor(struct parser *parser) {
    if (consume(parser, '-'))
        return APPLY(NEGATE, parse_factor(parser));
    if (consume(parser, '(')) {
        struct tensor inner = parse_comparison(parser);
        consume(parser, ')');
        return inner;
    }
    if (isdigit((unsigned char)*parser->next))
        return tensor_number(parser->builder, parser->dtype, decimal_parse(&parser->next));
    return parse_name(parser);
}

static struct tensor parse_product(struct parser *parser) {
    struct tensor x = parse_factor(parser);
    for (;;) {
        if (consume(parser, '*'))
            x = APPLY(MULTIPLY, x, parse_factor(parser));
        else if (consume(parser, '/'))
            x = APPLY(DIVIDE, x, parse_factor(parser));
        else
            return x;
    }
}

static struct tensor parse_sum(struct parser *parser) {
    struct tensor x = parse_product(parser);
    for (;;) {
        if (consume(parser, '+'))
            x = APPLY(ADD, x, parse_product(parser));
        else if (consume(parser, '-'))
            x = APPLY(SUBTRACT, x, parse_product(parser));
        else
            return x;
    }
}

static struct tensor parse_comparison(struct parser *parser) {
    struct tensor x = parse_sum(parser);
    if (consume(parser, '<'))
        return APPLY(LESS, x, parse_sum(parser));
    if (consume(parser, '>'))
        return APPLY(LESS, parse_sum(parser), x);
    return x;
}

struct tensor formula_apply(axis_set axes, const char *formula, const struct tensor *operands,
                            size_t count) {
    struct parser parser = {
        operands[0].node->builder, formula, axes, tensor_dtype(operands[0]), {0}};
    for (size_t i = 0; i < count; i++)
        parser.variables[i] = &operands[i];
    while (strchr(parser.next, ';')) {
        parser.next += strspn(parser.next, " ");
        char variable = *parser.next++;
        consume(&parser, '=');
        struct tensor value = parse_comparison(&parser);
        parser.variables[variable - 'a'] = arena_copy(parser.builder->arena, &value, sizeof value);
        consume(&parser, ';');
    }
    struct tensor result = parse_comparison(&parser);
    assert(*parser.next == '\0');
    return result;
}
