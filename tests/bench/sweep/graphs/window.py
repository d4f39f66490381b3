from sweep.sketch import graph


def features(g, layout, growth=1):
    c, side = g.pick((64, 112), (96, 55), (256, 40))
    return g.picture(layout, g.rows(c, side, side, growth), c, side, side)


@graph("f16", first=("first", 3, 2), last=("last", 3, 2), wide=("last", 9, 1))
def max_pool(g, layout, taps, stride):
    window = {"kernel_shape": [taps] * 2, "strides": [stride] * 2, "pads": [taps // 2] * 4}
    return g.restore(g.MaxPool(features(g, layout), **window))


@graph("f32", halving=("first", 2, 2, 0), smoothing=("last", 3, 1, 1))
def average_pool(g, layout, taps, stride, pad):
    window = {"kernel_shape": [taps] * 2, "strides": [stride] * 2, "pads": [pad] * 4}
    return g.restore(g.AveragePool(features(g, layout), **window))


@graph("f16", nearest=("first", "nearest"), linear=("first", "linear"), last=("last", "linear"))
def enlarge(g, layout, mode):
    nearest = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    details = nearest if mode == "nearest" else {}
    x = features(g, layout, 4)
    return g.restore(g.Resize(x, None, [1.0, 1.0, 2.0, 2.0], mode=mode, **details))


@graph("f32", linear=("linear",), cubic=("cubic",))
def resize_photos(g, mode):
    height, width, side = g.between(400, 1100), g.between(600, 1900), g.pick(224, 384, 518)
    batch = g.rows(3, height, width)
    return g.Resize(g.input(batch, 3, height, width), None, None, [batch, 3, side, side], mode=mode)
