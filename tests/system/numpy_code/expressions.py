"""Draws expressions, types and shapes at random."""

import numpy as np

_words = str.split

TYPES = [np.dtype(code) for code in "?BbHhIiLlefd"]
UFUNCS = sorted(
    {u.__name__ for u in vars(np).values() if isinstance(u, np.ufunc) and not u.signature}
)
LACKING = {"isnat"}
# Those whose results NumPy defines to the bit.
EXACT = _words("""
absolute add bitwise_and bitwise_count bitwise_or bitwise_xor ceil conjugate divide divmod equal
fabs floor floor_divide fmod frexp gcd greater greater_equal heaviside invert isfinite isinf isnan
lcm ldexp left_shift less less_equal logical_and logical_not logical_or logical_xor modf multiply
negative not_equal positive remainder right_shift rint sign sqrt square subtract trunc
nextafter spacing
""")
_BINARY = _words("+ - * / // % & | ^ << >> < <= == != > >=")
_UNARY = _words("""
-{} ~{} abs({}) np.floor({}) np.sign({}) np.sqrt({}) np.isnan({}) {}.T {}[...,None] {}[::-1]
{}[...,1:] {}[-1] {}.ravel() np.roll({},1) ({}>0).sum(-1) ({}!=1).cumsum() ({}<2).any(0)
({}.max(0,keepdims=True)+0) {}.argmin() np.diff({}) np.pad({},1) {}.astype("f2") {}.astype("f4")
{}.astype(float) {}.astype(bool) ({}>1).astype("i1") np.tile({},2) (np.sort({})+0)
""")
_NUMBERS = _words(
    "0 1 2 -3 200 70000 0.5 -0.0 2.5 1e10 True t np.float32(1.5) np.int8(-2) np.uint64(3)"
)


def edges(dtype):
    """The numbers at which arithmetic goes wrong."""
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        small = [n for n in (-7, -2, -1, 0, 1, 2, 3, 6, 8, 33, 100) if n >= info.min]
        return np.array([*small, info.min, info.max, info.max - 1], dtype)
    info = np.finfo(dtype)
    sizes = [0, 0.1, 0.5, 1, 1.5, 2, 2.5, 3, 8, 27, 1000, info.smallest_normal, info.max, np.inf]
    return np.array([*sizes, *(-float(size) for size in sizes), np.nan], dtype)


def array(random, dtype, shape):
    return random.choice(edges(dtype), shape) if shape else np.array(random.choice(edges(dtype)))


def arguments(random, dtypes, ranks):
    """Shapes that broadcast."""
    whole = random.choice([0, 1, 2, 3, 5], 3, p=[0.03, 0.1, 0.27, 0.3, 0.3])
    shapes = [[1 if random.random() < 0.15 else n for n in whole[3 - rank :]] for rank in ranks]
    return [
        *(array(random, *each) for each in zip(dtypes, shapes)),
        float(random.choice([0.25, -3])),
    ]


def expression(random, depth):
    """Of a, b, c and t, by steps whose results are exact."""
    if depth == 0:
        return random.choice(["a", "b", "c"])
    second, third = (expression(random, random.integers(depth)) for _ in range(2))
    first = expression(random, depth - 1)
    second = random.choice(_NUMBERS) if random.random() < 0.4 else second
    kind = random.random()
    if kind < 0.35:
        return "(" + random.choice(_UNARY).format(first) + ")"
    if kind < 0.9:
        return "({} {op} {})".format(
            *random.permutation([first, second]), op=random.choice(_BINARY)
        )
    return f"np.where({third}, {first}, {second})"


def function_of(*texts):
    return eval(f"lambda a, b, c, t: ({', '.join(texts)},)", {"np": np, "__name__": __name__})
