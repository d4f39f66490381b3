/* Sizes, against plain arithmetic: whatever is said of one must hold for each job that is served.
 */
#include "daemon/graph/sizes/algebra.h"

#include "unit.h"

#include <stdlib.h>

#define PROGRAMS 1500
#define VARIABLES 3
#define LENGTH 14
#define JOBS 60
#define MAX_FIGURES 1024

enum action {
    ADD,
    SUBTRACT,
    MULTIPLY,
    DIVIDE,
    DIVIDE_UP,
    REMAINDER,
    LEAST,
    GREATEST,
    CONSTANT,
    SIMPLIFY,
    TEST_EQUAL,
    TEST_LESS,
    ASSUME,
    SURE_ORDER,
    SURE_DIVISOR,
    ALIGNMENT,
    COMMON_DIVISOR,
    ACTIONS,
};

/* One line of a random program, and what the algebra made of it. */
struct line {
    enum action action;
    int a, b;
    struct size result;
};

static struct size perform(enum action action, struct size a, struct size b, int64_t number) {
    switch (action) {
    case ADD:
        return PLUS(a, b);
    case SUBTRACT:
        return MINUS(a, b);
    case MULTIPLY:
        return TIMES(a, b);
    case DIVIDE:
        return OVER(a, b);
    case DIVIDE_UP:
        return OVER_UP(a, b);
    case REMAINDER:
        return MODULO(a, b);
    case LEAST:
        return LESSER(a, b);
    case GREATEST:
        return GREATER(a, b);
    case SIMPLIFY:
        return size_simplify(a);
    case TEST_EQUAL:
        return SIZE(IS_EQUAL(a, b));
    case TEST_LESS:
        return SIZE(IS_LESS(a, b));
    case ASSUME:
        return SIZE(CAN_ASSUME_AT_MOST(a, b));
    case SURE_ORDER:
        return SIZE(SURELY_AT_MOST(a, b));
    case SURE_DIVISOR:
        return SIZE(SURELY_DIVIDES(b, a));
    case ALIGNMENT:
        return SIZE(size_alignment(a, 16));
    case COMMON_DIVISOR:
        return size_common_divisor(a, b);
    default:
        return SIZE(number);
    }
}

static bool holds(enum action action, int64_t a, int64_t b, int64_t result) {
    switch (action) {
    case ASSUME:
    case SURE_ORDER:
        return !result || a <= b;
    case SURE_DIVISOR:
        return !result || a % b == 0;
    case ALIGNMENT:
        return a % result == 0;
    case COMMON_DIVISOR:
        return result > 0 && a % result == 0 && b % result == 0;
    default:
        return result == perform(action, SIZE(a), SIZE(b), result).at_hand;
    }
}

static struct line draw_line(uint64_t *state, const struct line *lines, int count) {
    struct line line = {.action = draw(state, 3) ? draw(state, SIMPLIFY) : draw(state, ACTIONS)};
    line.a = (int)draw(state, count);
    line.b = (int)draw(state, count);
    struct size a = lines[line.a].result, b = lines[line.b].result;
    bool divides = (line.action >= DIVIDE && line.action <= REMAINDER) ||
                   line.action == SURE_DIVISOR || line.action == COMMON_DIVISOR;
    if (llabs(a.at_hand) > 1000 || llabs(b.at_hand) > 1000 || (divides && !IS_LESS(0, b)) ||
        (line.action == COMMON_DIVISOR && !IS_LESS(0, a)))
        line.action = CONSTANT;
    line.result = size_keep(perform(line.action, a, b, draw(state, 10) - 1));
    return line;
}

static void test_what_is_said_holds_for_every_job_served(void **unused) {
    (void)unused;
    uint64_t state = 1;
    int served = 0;
    for (int program = 0; program < PROGRAMS; program++) {
        struct algebra *algebra = algebra_new(NULL);
        struct line lines[LENGTH];
        int64_t variables[VARIABLES], figures[MAX_FIGURES];
        for (int i = 0; i < VARIABLES; i++) {
            variables[i] = 2 + draw(&state, 7);
            lines[i].result = size_keep(algebra_variable(algebra, i, variables[i], 8));
            assert_true(IS_LESS(1, lines[i].result));
        }
        for (int i = VARIABLES; i < LENGTH; i++)
            lines[i] = draw_line(&state, lines, i);
        assert_in_range(algebra_figure_count(algebra), 1, MAX_FIGURES);
        assert_int_equal(algebra_work_out(algebra, variables, FIT_SERVES, figures), FIT_SUITS);

        for (int job = 0; job < JOBS; job++) {
            bool is_served = algebra_work_out(algebra, variables, FIT_SERVES, figures) != FIT_NONE;
            for (const struct line *line = lines + VARIABLES; is_served && line < lines + LENGTH;
                 line++)
                assert_true(holds(line->action, size_in(lines[line->a].result, figures),
                                  size_in(lines[line->b].result, figures),
                                  size_in(line->result, figures)));
            served += is_served;
            variables[draw(&state, VARIABLES)] = draw(&state, 13);
        }
        algebra_free(algebra);
    }
    assert_true(served > PROGRAMS * JOBS / 4);
}

static void test_equal_sizes_have_one_form(void **unused) {
    (void)unused;
    struct algebra *algebra = algebra_new(NULL);
    struct size past = algebra_variable(algebra, 0, 5, 8), new = algebra_variable(algebra, 1, 3, 4);
    struct size all = algebra_variable(algebra, 2, 8, 8), sum = PLUS(past, new);
    assert_true(IS_LESS(1, past) && IS_LESS(1, new));
    assert_true(SAME(OVER(TIMES(TIMES(sum, 12), new), TIMES(sum, 4)), TIMES(new, 3)));
    assert_true(SAME(PLUS(OVER(MINUS(past, 1), 2), 1), OVER_UP(TIMES(past, 3), 6)));
    assert_true(SAME(OVER(MINUS(TIMES(past, new), 1), new), MINUS(past, 1)));
    assert_false(SAME(all, sum));
    assert_true(IS_EQUAL(all, sum) && algebra_has_learnt(algebra));
    assert_true(SAME(size_simplify(all), sum));
    algebra_free(algebra);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_what_is_said_holds_for_every_job_served),
        cmocka_unit_test(test_equal_sizes_have_one_form),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
