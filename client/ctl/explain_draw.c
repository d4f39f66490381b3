/* Draws a plan: a box for each operator, inside a cluster for the first kernel that computes it.
 * An operator that needs no kernel, such as a folded constant, stands outside, dashed. Nodes are
 * numbered, so a user's names appear only inside quoted labels. */
#include "client/ctl/explain.h"
#include "client/ctl/text.h"

static void print_label(const char *text) {
    fputs("label=\"", stdout);
    for (; *text; text++) {
        if (*text == '"' || *text == '\\')
            printf("\\%c", *text);
        else if (*text == '&')
            fputs("&amp;", stdout);
        else
            putchar((unsigned char)*text < ' ' ? ' ' : *text);
    }
    putchar('"');
}

static void draw_operator(const json_t *operators, size_t index, const char *indent,
                          const char *style) {
    printf("%sn%zu [", indent, index);
    print_label(field_text(json_array_get(operators, index), "op"));
    printf(", style=%s];\n", style);
}

static void draw_kernel(const json_t *kernel, size_t number, const json_t *operators, bool *drawn) {
    const json_t *members = json_object_get(kernel, "op_indices");
    bool prepares = strcmp(field_text(kernel, "stage"), "prepare") == 0;
    printf("  subgraph cluster_%zu {\n    label=\"kernel %zu: %s%s\"; style=filled; color=%s;\n",
           number, number, field_text(kernel, "kind"), prepares ? ", prepare" : "",
           prepares ? "wheat" : "lightblue");
    bool empty = true;
    for (size_t i = 0; i < json_array_size(members); i++) {
        size_t index = (size_t)json_integer_value(json_array_get(members, i));
        if (index >= json_array_size(operators) || drawn[index])
            continue;
        draw_operator(operators, index, "    ", "filled");
        drawn[index] = true;
        empty = false;
    }
    if (empty) /* Graphviz leaves an empty cluster out */
        printf("    k%zu [label=\"(continued)\", shape=plain];\n", number);
    puts("  }");
}

/* `sources` maps each name to the node that gives it. An input or constant gets a new node. */
static void draw_edge(json_t *sources, const char *name, size_t to, size_t *next_node) {
    if (!json_object_get(sources, name)) {
        printf("  n%zu [", *next_node);
        print_label(name);
        puts(", shape=ellipse];");
        json_object_set_new(sources, name, json_integer((json_int_t)(*next_node)++));
    }
    printf("  n%lld -> n%zu;\n", json_integer_value(json_object_get(sources, name)), to);
}

static void draw_edges(struct session *session, const json_t *operators, const json_t *outputs) {
    json_t *sources = session_own_json(session, json_object());
    size_t next_node = json_array_size(operators), at;
    const json_t *name;
    for (size_t i = 0; i < json_array_size(operators); i++) {
        json_array_foreach(json_object_get(json_array_get(operators, i), "out"), at, name) {
            if (json_is_string(name))
                json_object_set_new(sources, json_string_value(name), json_integer((json_int_t)i));
        }
    }
    for (size_t i = 0; i < json_array_size(operators); i++) {
        json_array_foreach(json_object_get(json_array_get(operators, i), "in"), at, name) {
            if (json_string_length(name))
                draw_edge(sources, json_string_value(name), i, &next_node);
        }
    }
    for (size_t i = 0; i < json_array_size(outputs); i++) {
        const char *output = field_text(json_array_get(outputs, i), "name");
        size_t node = next_node++;
        printf("  n%zu [", node);
        print_label(output);
        puts(", shape=ellipse, peripheries=2];");
        draw_edge(sources, output, node, &next_node);
    }
}

void explain_draw(struct session *session, const json_t *plan) {
    const json_t *operators = json_object_get(plan, "operators");
    const json_t *kernels = json_object_get(plan, "kernels");
    bool *drawn = session_allocate(session, json_array_size(operators), sizeof *drawn);
    puts("digraph workload {\n  node [shape=box, fillcolor=white];");
    for (size_t i = 0; i < json_array_size(kernels); i++)
        draw_kernel(json_array_get(kernels, i), i + 1, operators, drawn);
    for (size_t i = 0; i < json_array_size(operators); i++)
        if (!drawn[i])
            draw_operator(operators, i, "  ", "dashed");
    draw_edges(session, operators, json_object_get(plan, "outputs"));
    puts("}");
}
