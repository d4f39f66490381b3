from sweep.sketch import graph


@graph("f32", short=(1024,), smooth=(400,), prime=(1009,), long=(2**18,))
def fourier(g, length):
    return g.DFT(g.input(g.rows(length, 2), length, 2))


@graph("f32")
def real_fourier(g):
    length = g.pick(512, 1024, 2048)
    return g.DFT(g.input(g.rows(length), length, 1), onesided=1)
