"""More weights than the device holds."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import harness
from serving import Client, check_serving, ramp, refused, status_of, workload

COUNT = 2**16
BYTES = 4 * COUNT  # of one weight, and of each tensor
WEIGHTED = workload(
    {"x": [COUNT]},
    ("Mul", "x", "a", "scaled"),
    ("Add", "scaled", "b", "y"),
    constants={"a": [COUNT], "b": [COUNT]},
)
PREPARED = workload(
    {"x": [4, 256]}, ("MatMul", "x", "w", "y"), constants={"w": [256, 256]}, precision="f16"
)


class Model:
    def __init__(self, client, number):
        self.client, self.a, self.b = client, ramp(COUNT) % 7 + number, -ramp(COUNT) - number
        self.handle = client.load_with(WEIGHTED, a=self.a, b=self.b)

    def check(self):
        x = ramp(COUNT) % 5
        assert np.array_equal(self.client.apply(self.handle, x), x * self.a + self.b)


@pytest.fixture
def small(start):
    """A daemon with room for so many weights, its headroom, and a job's tensors on a GPU."""

    def start_small(weights, **settings):
        daemon = start()
        spare = 2 * BYTES if daemon.on_gpu else 0
        start.reload(
            daemon,
            daemon={"device_memory": (weights * BYTES + spare) * 17 // 16 + BYTES // 8} | settings,
        )
        return daemon

    return start_small


def test_the_least_recently_used_weights_leave_and_come_back(small):
    with Client(small(6)) as client:
        models = [Model(client, number) for number in range(8)]
        for model in models:
            model.check()
        status = client.status()
        assert status["weight_bytes"] + status["evicted_weight_bytes"] == 16 * BYTES
        assert status["device_bytes"] == status["weight_bytes"] == 6 * BYTES
        for model in [models[5], models[0], models[5], models[7]]:
            model.check()
        after = client.status()
        assert after["weight_returns"] - status["weight_returns"] == 2
        assert after["weight_fills"] == status["weight_fills"]


@pytest.mark.concurrent
def test_models_that_do_not_fit_together_take_turns(small):
    daemon = small(3)

    def serve(number):
        with Client(daemon) as client:
            model, (x, values) = Model(client, number % 3), client.shared(ramp(COUNT) % 5)
            outputs = [client.shared(np.zeros_like(values)) for _ in range(30)]
            for job in [client.submit(model.handle, [x], [y]) for y, _ in outputs]:
                client.wait(job)
            return all(np.array_equal(y, values * model.a + model.b) for _, y in outputs)

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(serve, range(6)))
    harness.wait_until(lambda: status_of(daemon)["device_bytes"] == 0, "the memory to come back")
    assert status_of(daemon)["weight_returns"] > 0


def test_tensors_displace_weights_but_not_in_vain(small):
    with Client(small(6)) as client:
        model = Model(client, 0)
        held = client.resident(3 * COUNT)
        with refused("memory", "out of device memory"):
            client.resident(6 * COUNT)
        assert client.status()["weight_evictions"] == 0
        client.resident(3 * COUNT)
        with refused("memory", "out of device memory"):
            model.check()
        client.call("tensor_release", tensor=held)
        model.check()


def test_a_model_that_cannot_fit_is_told_so(start):
    daemon = start(daemon={"device_memory": BYTES * 3 // 2})
    with Client(daemon) as client, refused("memory", f"reads {2 * BYTES} bytes of weights"):
        Model(client, 0).check()
    check_serving(daemon)


def test_loads_stop_while_there_is_room_for_work(small):
    daemon = small(8, host_weights=4 * BYTES)
    with Client(daemon) as client:
        models = [Model(client, number) for number in range(6 if daemon.on_gpu else 5)]
        with refused("memory", "host_weights"):
            Model(client, 6)
        for model in 2 * models:
            model.check()
            assert client.status()["host_weight_bytes"] <= 4 * BYTES


def test_a_quota_counts_evicted_weights(start):
    daemon = start(daemon={"device_memory": 3 * BYTES}, user={"device_memory": 6 * BYTES})
    with Client(daemon) as client:
        for number in range(3):
            Model(client, number)
        with refused("limit", "device_memory"):
            Model(client, 3)


def test_a_constant_that_only_prepares_another_leaves_the_device(start):
    x, w = (ramp(1024) % 3).reshape(4, 256), (ramp(COUNT) % 5).reshape(256, 256)
    with Client(start()) as client:
        handle = client.load_with(PREPARED, w=w)
        assert np.array_equal(client.apply(handle, x), x @ w)
        harness.wait_until(lambda: client.status()["evicted_weight_bytes"] == BYTES, "it to go", 20)
        assert np.array_equal(client.apply(handle, x), x @ w)
        status = client.status()
        assert status["weight_bytes"] <= BYTES and status["weight_returns"] == 0
