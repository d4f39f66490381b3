"""Long pointwise chains beside NumPy's passes: the README's two examples, and three functions."""

from functools import partial

import numpy as np

import gpufuse
import harness
from numpy_code.programs import assert_agree
from timing import awaited_time


def colour_grade(photo):
    """As examples/colour_grade.json."""
    linear = (photo.astype(np.float32) / 255) ** 2.2
    display = np.tanh(linear * np.float32([1.12, 1, 0.86]) * 1.4) ** 0.4545
    contrast = 1 / (1 + np.exp((0.5 - display) * 5))
    toned = contrast + (1 - contrast) * np.float32([0, 0.03, 0.07])
    return np.round(np.clip(toned, 0, 1) * 255).astype(np.uint8)


def brighten(photo, gamma):
    light = (photo.astype(np.float32) / 255) ** gamma
    return np.round(255 * np.clip(1.2 * light, 0, 1)).astype(np.uint8)


def functions(x):
    return np.sin(np.log(x**1.7))


def beside_numpy(ours, theirs):
    assert_agree(np.asarray(ours()), theirs())
    own, peer = awaited_time(ours), awaited_time(theirs)
    return f"{own / 1e3:.1f} ms, {peer / own:.1f}× NumPy's speed"


def chains(bench):
    connection, random = bench.connection, np.random.default_rng(0)
    photo = random.integers(0, 256, (1080, 1920, 3), np.uint8)
    model = connection.load(harness.ROOT / "examples/colour_grade.json")
    resident = connection.upload(photo)
    text = beside_numpy(lambda: model(photo=resident), lambda: colour_grade(photo))
    yield "colour_grade on 1080 × 1920 pixels, untuned", text

    x = random.random(2**22, np.float32) + 0.5
    for title, function, first, *rest in [
        ("the README's brighten on the same", brighten, photo, 0.8),
        ("Pow, Log and Sin of 2^22 numbers", functions, x),
    ]:
        jitted = gpufuse.jit(function, connection=connection)
        ours = partial(jitted, connection.upload(first), *rest)
        yield title, beside_numpy(ours, partial(function, first, *rest))
