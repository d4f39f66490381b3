/* Host conversions of the 16-bit floating types, over every bit pattern. */
#include "proto/dtype.h"
#include "tests/unit/unit.h"

#include <math.h>

static double widen(enum gpufuse_dtype dtype, uint16_t bits) {
    return element_load(dtype, &bits, 0).real;
}

static uint16_t narrow(enum gpufuse_dtype dtype, double value) {
    uint16_t bits;
    element_store(dtype, &bits, 0, (union element){.real = value});
    return bits;
}

static void check_rounding(enum gpufuse_dtype dtype, uint16_t infinity) {
    for (uint16_t bits = 0; bits + 1 < infinity; bits++) {
        double value = widen(dtype, bits);
        double tie = (value + widen(dtype, bits + 1)) / 2;
        assert_int_equal(narrow(dtype, value), bits);
        assert_int_equal(narrow(dtype, -value), bits | 0x8000);
        assert_int_equal(narrow(dtype, tie), bits + bits % 2);
        assert_int_equal(narrow(dtype, nextafter(tie, 0)), bits);
        assert_int_equal(narrow(dtype, nextafter(tie, INFINITY)), bits + 1);
    }
    assert_int_equal(narrow(dtype, 1e300), infinity);
    assert_true(isnan(widen(dtype, narrow(dtype, NAN))));
}

static void f16_rounds_to_nearest_even(void **state) {
    (void)state;
    assert_true(widen(GPUFUSE_F16, 0x7bff) == 65504);
    assert_true(widen(GPUFUSE_F16, 1) == 0x1p-24);
    assert_int_equal(narrow(GPUFUSE_F16, 65520), 0x7c00);
    check_rounding(GPUFUSE_F16, 0x7c00);
}

static void bf16_rounds_to_nearest_even(void **state) {
    (void)state;
    assert_true(widen(GPUFUSE_BF16, 0x3fc0) == 1.5);
    assert_true(widen(GPUFUSE_BF16, 1) == 0x1p-133);
    check_rounding(GPUFUSE_BF16, 0x7f80);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(f16_rounds_to_nearest_even),
        cmocka_unit_test(bf16_rounds_to_nearest_even),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
