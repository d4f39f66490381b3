from sweep.sketch import graph


@graph("f16", **{op.lower(): (op,) for op in ["Gelu", "HardSwish", "Mish", "Softplus", "Elu"]})
def activation(g, op):
    x, _, width = g.matrix()
    return g.apply(op, x + g.weight(width))


@graph("f16 bf16")
def swiglu(g):
    x, _, width = g.matrix(11008, 16384, 28672)
    gate = x.cut(1, 0, width // 2)
    return gate * g.Sigmoid(gate) * x.cut(1, width // 2, width)


@graph("f16 f32")
def odd_broadcast(g):
    x, rows, width = g.matrix(3, 7, 85, 333, 1001)
    return x * g.input(rows, 1) + g.input(width)


@graph("f32")
def outer(g):
    width = g.between(3000, 9000)
    d = g.input(g.rows(width), 1) - g.input(1, width)
    return g.Exp(d * d * -0.5)


@graph("f32 f64")
def transcendental(g):
    return g.Sin(g.Log(g.input(g.rows(1), bounds=(0.5, 4)) ** 1.7))


@graph("f32")
def black_scholes(g):
    n = g.rows(2)
    spot, strike, years = (g.input(n, bounds=(1, 3)) for _ in range(3))
    spread = g.Sqrt(years) * 0.3
    d = (g.Log(spot / strike) + years * 0.065) / spread
    paid = strike * g.Exp(years * -0.02)
    return (spot * (1 + g.Erf(d * 0.7071)) - paid * (1 + g.Erf((d - spread) * 0.7071))) * 0.5


@graph("f32")
def haversine(g):
    a, b, c, d = (g.input(n) for n in [g.rows(2)] * 4)
    return g.Sqrt(g.Sin((a - c) * 0.5) ** 2 + g.Abs(g.Cos(a) * g.Cos(c)) * g.Sin(b - d) ** 2)


@graph("f32 bf16")
def momentum(g):
    p, gradient, v = (g.input(n) for n in [g.rows(1)] * 3)
    v = v * 0.9 + gradient + p * 0.01
    return p - v * 0.1, v


@graph("f32")
def polynomial(g):
    y = x = g.input(g.rows(1), bounds=(-1, 1))
    for power in range(g.between(8, 30)):
        y = y * x + 1 / (power + 1)
    return y


@graph("f32")
def scaled_terms(g):
    n = g.many(100_000, 300_000)
    return g.Sum(*(g.input(n) * (1 + i / 64) for i in range(g.between(100, 200))))


@graph("f32")
def coupled_steps(g):
    state = [g.input(n) for n in [g.many(2**20, 2**21)] * 6]
    steps = g.between(30, 50)
    for _ in range(steps):
        state = [x + (state[i - 1] * state[i - 2] - x) * 0.001 for i, x in enumerate(state)]
    g.useful = 24 * steps * g.inputs[0].shape[0]
    return tuple(state)


@graph("f16", first=("first",), last=("last",))
def batch_norm(g, layout):
    c, side = g.pick(64, 96, 256), g.pick(14, 28, 55, 56)
    x = g.picture(layout, g.rows(c, side, side), c, side, side)
    statistics = [g.weight(c) for _ in range(3)] + [g.weight(c, bounds=(0.5, 2))]
    return g.restore(g.Relu(g.BatchNormalization(x, *statistics)))


@graph("f16")
def masked_fill(g):
    x, rows, width = g.matrix()
    return g.Where(g.input(rows, width, dtype="bool", bounds=(0, 2)), x, x * 0.25)


@graph("f16")
def dequantize(g):
    x, rows, _ = g.matrix(dtype="i8", bounds=(-128, 128))
    return x.to(g.dtype) * g.input(rows, 1)


@graph("f32")
def quantize(g):
    return g.Clip(g.Round(g.matrix()[0] * 32), -127, 127).to("i8")


@graph("i32 i64")
def integer_hash(g):
    x = g.input(g.rows(1), bounds=(0, 2**15))
    return g.Mod(g.BitwiseXor(x * 31 + 7, x), 1009)


@graph("f16")
def normalise_photos(g):
    height, width = g.pick((480, 640), (720, 1280), (375, 499))
    x = g.input(g.rows(height, width, 3), height, width, 3, dtype="u8", bounds=(0, 256))
    return ((x.to(g.dtype) / 255 - g.weight(3)) * g.weight(3)).turn(0, 3, 1, 2)
