"""Pointwise operators in every type, and the shapes and views that the map kernel must handle."""

import numpy as np
import pytest

from graphs.case import Layout
from graphs.graph import Graph, draw, edge_values, operator_types
from graphs.recipes import BINARY, UNARY
from reference.values import FLOATS, HALVES, NUMPY, TYPES, UNSIGNED


def supported(operators, dtype):
    return [operator for operator in operators if dtype in operator_types(operator)]


def edge_pairs(g, dtype):
    """Two inputs in which every edge value meets every other, with an odd length."""
    columns = [column.ravel() for column in np.meshgrid(edge_values(dtype), edge_values(dtype))]
    extra = 201 - len(columns[0]) % 2
    return [g.input(dtype, np.append(c, draw(g.generator, dtype, extra))) for c in columns]


@pytest.mark.parametrize("dtype", FLOATS)
def test_unary_functions(check, dtype):
    g = Graph()
    x = g.input(dtype, np.append(edge_values(dtype), draw(g.generator, dtype, 1000, 2)))
    for operator in supported(UNARY, dtype):
        g.op(operator, x)
    check(g)


@pytest.mark.parametrize("dtype", ["f32", "f64"])
def test_library_functions_with_unlike_values_side_by_side(check, dtype):
    """A driver's vector functions may choose one path for all their lanes."""
    g = Graph()
    reach = np.finfo(NUMPY[dtype]).maxexp - 2

    def values():
        exponents = [g.generator.uniform(-most, most, 1000) for most in (3, 20, reach)]
        sizes = np.concatenate([np.tile(edge_values(dtype), 10), *np.exp2(exponents)])
        return g.generator.permutation(sizes * g.generator.choice([-1, 1], len(sizes)))

    a, b = g.input(dtype, values()), g.input(dtype, values())
    for operator in supported(UNARY, dtype):
        g.op(operator, a)
    g.Pow(g.Abs(a), b)
    g.Mod(a, b, fmod=1)
    check(g)


def test_division_by_one_number_is_correctly_rounded(connection):
    random = np.random.default_rng(0)
    a = random.standard_normal((512, 1024), np.float32)
    a[256:, ::64] = random.choice(np.float32([0, -0.0, 1e-30, 1e30, np.inf, np.nan]), (256, 16))
    b = np.float32(random.standard_normal((512, 1)) * 10 ** random.uniform(-6, 6, (512, 1)))
    b[:8, 0] = np.nextafter(np.float32(2), 0), 255, 3, 0, np.inf, np.nan, 1e-25, 1e25
    g = Graph()
    g.Div(g.input("f32", a), g.input("f32", b))
    with np.errstate(all="ignore"):
        actual, expected = connection.load(g.case().workload)(a, b), a / b
    np.testing.assert_array_equal(actual, expected)
    assert (np.signbit(actual) == np.signbit(expected))[expected == 0].all()


def test_attributes_of_unary_functions(check):
    g = Graph()
    x = g.input("f32", np.append(edge_values("f32"), draw(g.generator, "f32", 1000, 2)))
    for operator, choices in UNARY.items():
        for attribute, values in choices.items():
            g.op(operator, x, **{attribute: values[0] if operator == "IsInf" else values[-1]})
    check(g)


@pytest.mark.parametrize("dtype", TYPES)
def test_operators_of_several_operands(check, dtype):
    g = Graph()
    a, b = edge_pairs(g, dtype)
    for operator in supported([*BINARY, "PRelu", "Sum", "Mean"], dtype):
        g.op(operator, a, b)
    for operator in supported(["Max", "Min", "Sum", "Mean"], dtype):
        g.op(operator, a, b, g.random(dtype, *g.values[a].shape))
    g.Where(g.random("bool", *g.values[a].shape), a, b)
    if dtype not in FLOATS:
        for operator in supported(UNARY, dtype):
            g.op(operator, a)
    if dtype != "bool":
        g.Mod(a, b, fmod=1)
        g.Mod(a, b, fmod=0)
        for bounds in [(1, 7), (None, 7), (1, None), (7, 1)]:
            g.Clip(a, *bounds)
    if dtype in operator_types("Pow"):
        for exponent in [b if dtype in FLOATS else g.Abs(b), 0, 2, 3] + [0.5, -1, -0.5] * (
            dtype in FLOATS
        ):
            g.Pow(a, exponent)
    if dtype in UNSIGNED:
        g.BitShift(a, b, direction="LEFT")
        g.BitShift(a, b, direction="RIGHT")
    check(g)


def awkward_to_round(dtype):
    """Ties and near ties of every narrower type, and the edges of every integer range."""
    if dtype == "bool":
        return edge_values(dtype)
    whole = [2**bits + step for bits in (7, 8, 15, 16, 31, 32, 63) for step in (-1, 0)]
    whole += [
        2**top + tie * 2 ** (top - digits) + nudge
        for top in (30, 62)
        for digits in (8, 24)
        for tie in (1, 3)
        for nudge in (-1, 0, 1)
    ]
    whole += [257, 259, 2049, 2051, 65504, 65519, 65520]
    if dtype not in FLOATS:
        return np.array([n * sign % 2**64 for n in whole for sign in (1, -1)], "u8").astype(
            NUMPY[dtype]
        )
    ties = [1 + tie * 2.0**-digits for digits in (8, 11, 24) for tie in (1, 3)]
    sizes = [tie + nudge for tie in ties for nudge in (0, 2**-23, 2**-40, -(2**-40))]
    sizes += [*map(float, whole), 2.0**-24, 2.0**-25, 1.5 * 2**-24, 1e-6, 2.0**64, 3.4e38, 1e300]
    with np.errstate(over="ignore"):
        return np.array(sizes + [-size for size in sizes]).astype(NUMPY[dtype])


@pytest.mark.parametrize("dtype", TYPES)
def test_cast_to_every_type(check, dtype):
    g = Graph()
    x = g.input(dtype, np.append(edge_values(dtype), awkward_to_round(dtype)))
    for target in TYPES:
        g.Cast(x, to=target)
    g.CastLike(x, g.random("i16", 1))
    check(g)


@pytest.mark.parametrize("dtype", HALVES)
def test_every_sixteen_bit_value_converts(check, dtype):
    g = Graph()
    values = np.arange(2**16, dtype="u2").view(NUMPY[dtype])
    normal_in_f32 = (values.view("u2") & 0x7F80 != 0) | (dtype == "f16")
    x = g.input(dtype, values[normal_in_f32])
    for target in ("f32", "f16", "bf16", "i32"):
        g.Cast(x, to=target)
    g.Neg(x)
    check(g)


def test_common_functions_are_accurate_over_their_whole_range(check):
    g = Graph()
    sizes = np.append(np.geomspace(1e-30, 1e4, 20000), np.linspace(0, 12, 20001))
    x = g.input("f32", np.append(sizes, -sizes))
    for operator in ("Exp", "Erf", "Tanh", "Sigmoid", "Softplus", "Gelu", "Log", "Sin"):
        g.op(operator, x)
    g.Gelu(x, approximate="tanh")
    check(g)


@pytest.mark.parametrize("dtype", ["f16", pytest.param("bf16", marks=pytest.mark.lengthy)])
def test_activations_of_halves_lose_little_to_their_rough_exponential(check, dtype):
    """For every value short of the far tail. A result just past a tie errs by twice its 2^-15."""
    values = np.arange(2**16, dtype="u2").view(NUMPY[dtype])
    with np.errstate(invalid="ignore"):
        sizes = abs(values.astype(float))
    values = values[(sizes > 2**-12) & (sizes < 9)]
    g, x = Graph(), values.astype(float)
    given = g.input(dtype, values)
    exact = {
        g.Sigmoid(given): 1 / (1 + np.exp(-x)),
        g.Swish(given): x / (1 + np.exp(-x)),
        g.Mish(given): x * np.tanh(np.log1p(np.exp(x))),
        g.Gelu(given, approximate="tanh"): x
        / (1 + np.exp(-((8 / np.pi) ** 0.5) * (x + 0.044715 * x**3))),
    }
    results = check(g)
    for name, y in exact.items():
        rounding = abs(y.astype(NUMPY[dtype]).astype(float) - y)
        assert (abs(results[name].astype(float) - y) <= rounding + 2**-14 * abs(y)).all()


def test_division_and_square_root_are_correctly_rounded(check):
    g = Graph()
    a, b = (g.input("f32", g.generator.uniform(0.1, 100, 5001)) for _ in range(2))
    quotient, by_constant, root = g.Div(a, b), g.Div(a, 255), g.Sqrt(a)
    results = check(g)
    assert (results[quotient] == g.arrays[a] / g.arrays[b]).all()
    assert (results[by_constant] == g.arrays[a] / np.float32(255)).all()
    assert (results[root] == np.sqrt(g.arrays[a])).all()


def test_numbers_take_the_type_of_their_neighbour(check):
    g = Graph()
    half = g.Mul(g.input("f16", [2.0**-14] * 3), 1e6)  # 1e6 is infinite in f16
    big = g.Add(g.input("i64", [1] * 3), 2**53 + 1)
    top = g.Sub(2**64 - 1, g.input("u64", [1] * 3))
    double = g.Mul(g.input("f64", [1] * 3), 0.1)
    listed = g.Mul(g.input("u8", [100] * 3), [1, 2, 3])
    results = check(g)
    assert results[half][0] == np.float16(1e6 / 2**14)
    assert (results[big][0], results[top][0]) == (2**53 + 2, 2**64 - 2)
    assert results[double][0] == 0.1
    assert results[listed].tolist() == [100, 200, 44]


@pytest.mark.parametrize(
    ("dtype", "left", "right"),
    [
        ("f32", (), ()),
        ("f32", (37, 1), (1, 41)),
        ("f16", (5, 24), (24,)),
        ("f16", (5, 23), (5, 1)),
        ("u8", (9, 11, 3), (3,)),
        ("bf16", (2, 3, 5, 16), (1,)),
        ("i64", (2, 1, 3, 1, 2, 1, 3, 1), (3, 1, 2, 1, 2, 1, 5)),
        ("f32", (3, 0, 2), (1, 2)),
    ],
    ids=str,
)
def test_both_sides_broadcast(check, dtype, left, right):
    g = Graph()
    g.Sub(g.random(dtype, *left), g.random(dtype, *right))
    check(g)


@pytest.mark.parametrize("dtype", ["u8", "f16", "f32", "i64"])
def test_tails_and_unaligned_views(check, dtype):
    for length in [1, 2, 3, 7, 8, 15, 16, 17, 33, 255, 257, 4097, 70001]:
        for offsets in [(0, 0), (1, 3)]:
            g = Graph(length)
            x = g.random(dtype, length)
            y = g.Add(x, x)
            g.layouts = {x: Layout(offsets[0]), y: Layout(offsets[1], resident=True)}
            check(g)


@pytest.mark.parametrize(
    ("source", "destination"),
    [
        (Layout(gap=3), Layout(gap=8)),
        (Layout(order=(2, 0, 1)), Layout(resident=True)),
        (Layout(resident=True), Layout(order=(0, 2, 1))),
        (Layout(steps=(-1, 1, -1), resident=True), Layout(1, steps=(1, -2, 3))),
        (Layout(steps=(0, 1, 0)), Layout(steps=(2, 1, 1), resident=True)),
    ],
    ids=["padded rows", "turned input", "turned output", "reversed", "repeated"],
)
def test_strided_views(check, source, destination):
    g = Graph()
    shape = (3, 37, 40)
    stored = [1 if step == 0 else n for n, step in zip(shape, source.steps or shape)]
    x = g.input("f16", np.broadcast_to(draw(g.generator, "f16", stored), shape))
    y = g.Add(x, g.random("f16", *shape))
    g.layouts = {x: source, y: destination}
    check(g)


@pytest.mark.parametrize(
    "layout", [Layout(), Layout(1), Layout(steps=(-1,))], ids=["exactly", "shifted", "reversed"]
)
@pytest.mark.parametrize("resident", [False, True], ids=["shared", "resident"])
def test_outputs_written_over_inputs(check, layout, resident):
    g = Graph()
    a, b = g.random("f32", 100003), g.random("f32", 100003)
    total, difference = g.Add(a, b), g.Sub(a, b)
    g.layouts = {a: Layout(resident=resident), b: Layout(resident=resident), total: layout}
    g.aliases = {total: b, difference: a}
    check(g)


@pytest.mark.parametrize("dtype", TYPES)
def test_fill(check, dtype):
    g = Graph()
    x = g.random(dtype, 5, 6, 19)
    value = True if dtype == "bool" else -1.3 if dtype in FLOATS else int(edge_values(dtype).max())
    g.Fill(x, value)
    g.Fill(x, value, starts=[1, 0, 3], ends=[4, 6, 18])
    g.Fill(x, g.random(dtype), starts=[2, 2, 2], ends=[2, 5, 5])
    check(g)


def test_an_input_may_be_an_output_twice_over(check):
    g = Graph()
    x = g.random("f32", 33)
    g.Identity(g.keep(g.Identity(x)))
    check(g)
