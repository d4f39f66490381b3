"""soak_client.py SOCKET SEED: multiplies rows of mixed lengths by the weights of a few models in
turn, until it is killed or a result is wrong. The numbers are whole, so results are exact."""

import sys
from types import SimpleNamespace

import numpy as np

from serving import Client, workload

MODELS = 8
DEPTH, WIDTH, MOST_ROWS = 64, 8192, 12
DEVICE_MEMORY = "12M"  # of which each model's weights take 2
LAYER = workload(
    {"x": ["rows", DEPTH]},
    ("MatMul", "x", "w", "product"),
    ("Relu", "product", "y"),
    constants={"w": [DEPTH, WIDTH]},
)


def small_numbers(random, *shape):
    return random.integers(-4, 5, shape).astype(np.float32)


def main(socket, seed):
    random, client = np.random.default_rng(int(seed)), Client(SimpleNamespace(socket=socket))
    weights = [small_numbers(np.random.default_rng(n), DEPTH, WIDTH) for n in range(MODELS)]
    handles = [client.load_with(LAYER, w=w) for w in weights]
    while True:
        model = random.integers(MODELS)
        for rows in random.integers(1, MOST_ROWS + 1, 8):
            x, values = client.shared(small_numbers(random, rows, DEPTH))
            y, result = client.shared(np.zeros((rows, WIDTH), np.float32))
            client.run(handles[model], [x], [y])
            assert np.array_equal(result, np.maximum(values @ weights[model], 0))
            for tensor in (x, y):
                client.call("tensor_release", tensor=tensor)


if __name__ == "__main__":
    main(*sys.argv[1:])
