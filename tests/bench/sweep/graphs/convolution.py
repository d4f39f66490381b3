import math

from sweep.sketch import graph


def convolve(g, layout, channels, filters, space, taps, stride=1, dilation=1, group=1, op="Conv"):
    rank, grows = len(space), op == "ConvTranspose"
    results = math.prod(space) * stride**rank if grows else math.prod(space) // stride**rank
    batch = max(g.rows(max(channels * math.prod(space), filters * results)) // 2, 1)
    fan = channels // group * taps**rank // (stride**rank if grows else 1)
    g.useful = 2 * batch * results * filters * fan
    x = g.picture(layout, batch, channels, *space)
    shape = (channels, filters // group) if grows else (filters, channels // group)
    pad = (taps - stride + 1) // 2 * dilation
    y = g.apply(
        op,
        x,
        g.weight(*shape, *[taps] * rank, fan=fan),
        g.weight(filters),
        strides=[stride] * rank,
        dilations=[dilation] * rank,
        pads=[pad] * 2 * rank,
        group=group,
    )
    return g.restore(g.Relu(y))


LAYOUTS = {"first": ("first",), "last": ("last",)}


def stage(g):
    channels, side = g.pick((64, 56), (96, 40), (128, 28), (256, 14), (320, 32))
    return channels, [side, side]


@graph("f16 f32", **LAYOUTS)
def plain(g, layout):
    c, space = stage(g)
    return convolve(g, layout, c, c, space, 3)


@graph("f16", **LAYOUTS)
def pointwise(g, layout):
    c, space = stage(g)
    return convolve(g, layout, c, 4 * c, space, 1)


@graph("f16", strided=(2, 1), dilated=(1, 6))
def spread(g, stride, dilation):
    c, space = stage(g)
    return convolve(g, "last", c, 2 * c, space, 3, stride, dilation)


@graph("f16", stem=(64, 7, 2), patches=(768, 16, 16))
def from_colours(g, filters, taps, stride):
    return convolve(g, "first", 3, filters, [g.pick(224, 256, 384)] * 2, taps, stride)


@graph("f16")
def to_colours(g):
    return convolve(g, "last", g.pick(64, 128), 3, [g.pick(128, 256)] * 2, 3)


@graph("f16", narrow=("last", 4, 8), wide=("last", 24, 32, 64), first=("first", 8, 16))
def grouped(g, layout, *widths):
    groups = g.pick(8, 32)
    c = groups * g.pick(*widths)
    return convolve(g, layout, c, c, [g.pick(14, 28)] * 2, 3, group=groups)


@graph(
    "f16", small=("last", 3, 5), first=("first", 3, 5), seven=("last", 7), large=("first", 13, 31)
)
def depthwise(g, layout, *taps):
    c, space = stage(g)
    return convolve(g, layout, c, c, space, g.pick(*taps), group=c)


@graph("f16", plain=(1, False), dilated=(4, False), depthwise=(1, True))
def sound(g, dilation, is_depthwise):
    c = g.pick(128, 256, 512)
    taps, groups = (g.pick(15, 31), c) if is_depthwise else (g.pick(3, 7), 1)
    return convolve(g, "first", c, c, [g.between(1000, 3000)], taps, 1, dilation, groups)


@graph("f32")
def fir_filter(g):
    return convolve(g, "first", 1, 1, [g.between(50_000, 200_000)], g.pick(33, 101, 255))


@graph("f16", **LAYOUTS)
def volume(g, layout):
    c = g.pick(32, 64)
    return convolve(g, layout, c, c, [g.pick(8, 16), 28, 28], 3)


@graph("f16", doubling=("last", 2), overlapping=("last", 4), first=("first", 4))
def transposed(g, layout, taps):
    c, space = stage(g)
    return convolve(g, layout, c, c // 2, space, taps, 2, op="ConvTranspose")


@graph("f32", vocoder=(256, 128, 16, 8), synthesis=(64, 1, 1024, 256))
def transposed_sound(g, channels, filters, taps, stride):
    space = [g.between(200, 800)]
    return convolve(g, "first", channels, filters, space, taps, stride, op="ConvTranspose")
