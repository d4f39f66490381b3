/* Overlap and damage, against a map of bytes. */
#include "daemon/server/objects/damage.h"
#include "daemon/server/objects/geometry.h"
#include "proto/dtype.h"
#include "tests/unit/unit.h"

#define BYTES 256

static struct view random_view(uint64_t *state, struct extent *extent) {
    static const enum gpufuse_dtype dtypes[] = {GPUFUSE_U8, GPUFUSE_F16, GPUFUSE_F32};
    for (;;) {
        struct view view = {.dtype = dtypes[draw(state, 3)],
                            .shape.rank = draw(state, 4),
                            .strided = draw(state, 3)};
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

static struct failure *failure_make(uint64_t serial) {
    struct failure *failure = calloc(1, sizeof *failure);
    *failure = (struct failure){.references = 1, .serial = serial, .known_at = serial};
    return failure;
}

static void damage_is_exact(void **unused) {
    (void)unused;
    uint64_t state = 2;
    for (int round = 0; round < 500; round++) {
        size_t total = 0;
        struct damage damage = {.total = &total};
        uint64_t known_at[BYTES] = {0};
        for (int job = 0; job < 100; job++) {
            struct extent extent;
            struct view view = random_view(&state, &extent);
            int bytes[BYTES] = {0};
            mark(bytes, &view, 0, 0);
            uint64_t moment = draw(&state, 10), serial = draw(&state, 3) ? 0 : 1 + draw(&state, 9);
            bool spoilt = false;
            for (int i = 0; i < BYTES; i++) {
                spoilt |= bytes[i] && moment < known_at[i];
                if (bytes[i] && (serial == 0 || serial > known_at[i]))
                    known_at[i] = serial;
            }
            assert_int_equal(damage_find(&damage, &view, extent, moment) != NULL, spoilt);
            struct failure *failure = failure_make(serial);
            if (serial)
                damage_add(&damage, &view, extent, failure);
            else
                damage_mend(&damage, &view, extent);
            failure_release(failure);
        }
        damage_clear(&damage);
        assert_int_equal(total, 0);
    }
}

static void damage_past_the_limit_is_kept_whole(void **unused) {
    (void)unused;
    size_t total = 0;
    struct damage damage = {.total = &total};
    struct view even = {.dtype = GPUFUSE_U8,
                        .shape = {.rank = 1, .dims = {1 << 30}},
                        .strided = true,
                        .strides = {2}},
                odd = even;
    odd.offset = 1;
    struct extent evens = {.end = INT32_MAX}, odds = {.begin = 1, .end = evens.end + 1};
    struct failure *failure = failure_make(1);
    damage_add(&damage, &even, evens, failure);
    damage_mend(&damage, &odd, odds);
    assert_ptr_equal(damage_find(&damage, &even, evens, 0), failure);
    assert_null(damage_find(&damage, &odd, odds, 0));
    damage_mend(&damage, &even, evens);
    assert_true(damage_is_none(&damage));
    failure_release(failure);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(overlap_is_exact),
        cmocka_unit_test(large_interleaved_views_are_told_apart),
        cmocka_unit_test(damage_is_exact),
        cmocka_unit_test(damage_past_the_limit_is_kept_whole),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
