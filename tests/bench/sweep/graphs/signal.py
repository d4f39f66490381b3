from sweep.sketch import graph


@graph("f32", short=(1024,), smooth=(400,), prime=(1009,), long=(2**18,))
def fourier(g, length):
    return g.DFT(g.input(g.rows(length, 2), length, 2))


@graph("f32")
def real_fourier(g):
    length = g.pick(512, 1024, 2048)
    return g.DFT(g.input(g.rows(length), length, 1), onesided=1)


@graph("f16 f32", lone=(1, 1), batched=(32, 64))
def lstm(g, least, most):
    turns, batch, width = g.many(100, 200), g.between(least, most), g.pick(128, 256, 512)
    g.useful = 16 * turns * batch * width**2
    weights = [g.weight(1, 4 * width, width, fan=width) for _ in "wr"]
    x = g.input(turns, batch, width)
    return g.LSTM(x, *weights, g.weight(1, 8 * width), hidden_size=width)
