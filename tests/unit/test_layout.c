/* Layouts, against the plain enumeration of the elements that they visit. */
#include "daemon/graph/sizes/layout.h"

#include "unit.h"

#define ROUNDS 3000

static struct axes draw_order(uint64_t *state, int rank) {
    struct axes order = {.count = rank};
    for (int axis = 0; axis < rank; axis++) {
        int place = (int)draw(state, axis + 1);
        order.axis[axis] = order.axis[place];
        order.axis[place] = axis;
    }
    return order;
}

static int64_t count_of(struct shape shape) {
    return shape_count(shape).at_hand;
}

static struct layout draw_transpose(uint64_t *state) {
    struct shape shape = {.rank = draw(state, 5)};
    for (int i = 0; i < shape.rank; i++)
        shape.dims[i] = SIZE(1 + draw(state, 4));
    struct layout dense = layout_dense(shape);
    return layout_permute(&dense, draw_order(state, (int)shape.rank));
}

/* With axes that are broadcast, reversed or strided. */
static struct layout draw_view(uint64_t *state) {
    struct layout layout = draw_transpose(state);
    layout.offset = SIZE(draw(state, 9));
    for (int i = 0; i < layout.shape.rank; i++)
        layout.strides[i] = TIMES(layout.strides[i], draw(state, 3) > 0 ? 1 : draw(state, 4) - 1);
    return layout;
}

static void assert_same_map(const struct layout *a, const struct layout *b) {
    assert_int_equal(count_of(a->shape), count_of(b->shape));
    for (int64_t position = 0; position < count_of(a->shape); position++)
        assert_int_equal(layout_locate(a, SIZE(position)).at_hand, layout_probe(b, position));
}

static void test_collapsing_and_reshaping_keep_the_map(void **unused) {
    (void)unused;
    uint64_t state = 1;
    int reshaped = 0;
    for (int round = 0; round < ROUNDS; round++) {
        struct layout view = draw_view(&state), collapsed = layout_collapse(&view), other = view;
        assert_same_map(&view, &collapsed);
        assert_true(layout_reshape(&collapsed, view.shape));
        assert_same_map(&view, &collapsed);
        reshaped +=
            layout_reshape(&other, shape_pick(view.shape, draw_order(&state, view.shape.rank)));
        assert_same_map(&view, &other);
    }
    assert_in_range(reshaped, ROUNDS / 4, ROUNDS - 1);
}

static void test_a_transpose_can_be_inverted(void **unused) {
    (void)unused;
    uint64_t state = 2;
    for (int round = 0; round < ROUNDS; round++) {
        struct layout view = draw_transpose(&state), inverse = layout_invert(&view);
        int64_t count = count_of(view.shape);
        assert_true(layout_is_permutation(&view, SIZE(count)));
        assert_false(layout_is_permutation(&view, SIZE(count + 1)));
        for (int64_t position = 0; position < count; position++)
            assert_int_equal(layout_probe(&inverse, layout_probe(&view, position)), position);
    }
}

static void test_counts_never_overflow(void **unused) {
    (void)unused;
    assert_int_equal(count_of(SHAPE(1 << 28, 1 << 28)), MAX_ELEMENTS);
    assert_int_equal(count_of(SHAPE(1 << 28, 0)), 0);
    assert_true(count_of(SHAPE(INT64_MAX, INT64_MAX)) > MAX_ELEMENTS);
    assert_true(count_of(SHAPE(0, INT64_C(1) << 32, INT64_C(1) << 32)) > MAX_ELEMENTS);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_collapsing_and_reshaping_keep_the_map),
        cmocka_unit_test(test_a_transpose_can_be_inverted),
        cmocka_unit_test(test_counts_never_overflow),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
