/* Overlap and damage, against a map of bytes. */
#include "daemon/server/objects/damage.h"
#include "daemon/server/objects/geometry.h"
#include "proto/dtype.h"
#include "tests/unit/unit.h"

#define BYTES 256

static int draw(uint64_t *state, int count) {
    *state = *state * 6364136223846793005U + 1442695040888963407U;
    return (int)((*state >> 33) % (uint64_t)count);
}

static struct view random_view(uint64_t *state, struct extent *extent) {
    static const enum gpufuse_dtype dtypes[] = {GPUFUSE_U8, GPUFUSE_F16, GPUFUSE_F32};
    for (;;) {
        struct view view = {dtypes[draw(state, 3)], {draw(state, 4)}, .strided = draw(state, 3)};
        view.offset = (uint64_t)draw(state, BYTES);
        for (int axis = 0; axis < view.shape.rank; axis++) {
            view.shape.dims[axis] = draw(state, 7);
            view.strides[axis] = draw(state, 31) - 15;
        }
        if (view_check(&view, BYTES, extent, NULL))
            return view;
    }
}

/* Adds one to each byte, for each element that has it. */
static void mark(int bytes[BYTES], const struct view *view, int axis, int64_t offset) {
    int64_t size = (int64_t)dtype_size(view->dtype), stride = 1;
    if (axis == view->shape.rank) {
        for (int64_t i = 0; i < size; i++)
            bytes[(int64_t)view->offset + offset + i]++;
        return;
    }
    for (int inner = axis + 1; inner < view->shape.rank; inner++)
        stride *= view->shape.dims[inner];
    for (int64_t i = 0; i < view->shape.dims[axis]; i++)
        mark(bytes, view, axis + 1,
             offset + i * size * (view->strided ? view->strides[axis] : stride));
}

static void overlap_is_exact(void **unused) {
    (void)unused;
    uint64_t state = 1;
    for (int round = 0; round < 50000; round++) {
        struct extent extent;
        struct view a = random_view(&state, &extent), b = random_view(&state, &extent);
        int in_a[BYTES] = {0}, in_b[BYTES] = {0};
        mark(in_a, &a, 0, 0);
        mark(in_b, &b, 0, 0);
        bool shared = false, repeated = false;
        for (int i = 0; i < BYTES; i++) {
            shared |= in_a[i] && in_b[i];
            repeated |= in_a[i] > 1;
        }
        assert_int_equal(views_overlap(&a, &b), shared);
        assert_int_equal(view_overlaps_itself(&a), repeated);
    }
}

static void large_interleaved_views_are_told_apart(void **unused) {
    (void)unused;
    struct view even = {GPUFUSE_F32, {2, {1 << 20, 1 << 15}}, 0, true, {1 << 16, 2}}, odd = even;
    odd.offset = 4;
    assert_false(views_overlap(&even, &odd));
    assert_false(view_overlaps_itself(&even));
    struct view left = {GPUFUSE_F32, {2, {1 << 20, 1 << 15}}, 0, true, {1 << 16, 1}}, right = left;
    right.offset = 4 << 15;
    assert_false(views_overlap(&left, &right));
}

static void damage_is_never_forgotten(void **unused) {
    (void)unused;
    uint64_t state = 2;
    for (int round = 0; round < 500; round++) {
        struct damage damage = {0};
        bool invalid[BYTES] = {0};
        for (int job = 0; job < 30; job++) {
            struct extent extent;
            struct view view = random_view(&state, &extent);
            int bytes[BYTES] = {0};
            mark(bytes, &view, 0, 0);
            bool fails = draw(&state, 3) == 0, touches = false;
            for (int i = 0; i < BYTES; i++)
                touches |= bytes[i] && invalid[i];
            assert_true(!touches || damage_touches(&damage, &view));
            if (view_overlaps_itself(&view))
                continue;
            if (fails)
                damage_add(&damage, &view, extent, GPUFUSE_ERROR_INDEX, "cause");
            else
                damage_mend(&damage, &view, extent);
            for (int i = 0; i < BYTES; i++)
                invalid[i] = bytes[i] ? fails : invalid[i];
        }
        damage_mend(&damage, &(struct view){GPUFUSE_U8, {1, {BYTES}}}, (struct extent){0, BYTES});
        assert_int_equal(damage.count, 0);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(overlap_is_exact),
        cmocka_unit_test(large_interleaved_views_are_told_apart),
        cmocka_unit_test(damage_is_never_forgotten),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
