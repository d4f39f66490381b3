"""Brief jobs share their copies, or do without. Each must still get its own result."""

from contextlib import ExitStack

import numpy as np
import pytest

import wire
from serving import DOUBLE, Client, jam_every_lane, ramp, refused, workload

pytestmark = pytest.mark.concurrent

COUNT = 100
MIXED = workload(
    {"x": [COUNT], "unused": [COUNT], "k": ("i64", [COUNT])},
    ("Neg", "x", "y"),
    ("Add", "k", "k", "twice"),
    outputs=["y", "twice"],
)


class Rider:
    """A client with two jobs, of which the second reads the first's result and writes over it."""

    def __init__(self, client, number):
        self.client, self.handle = client, client.load(MIXED)
        values = np.arange(COUNT + 2) + 1000 * number
        self.x, self.y, self.k, self.twice = (
            client.shared(values.astype(dtype)) for dtype in ("f4", "f4", "i8", "i8")
        )
        self.number = number

    def view(self, tensor):
        handle, array = tensor
        return {"tensor": handle, "shape": [COUNT], "offset": array.itemsize}

    def submit(self, source):
        source, y, k, twice = map(self.view, (source, self.y, self.k, self.twice))
        return self.client.submit(self.handle, [source, source, k], [y, twice])

    def check(self, sign):
        expected = np.arange(COUNT + 2) + 1000 * self.number
        for (_, array), factor in (self.y, sign), (self.twice, 2):
            assert np.array_equal(array, expected * np.r_[1, [factor] * COUNT, 1])


@pytest.fixture
def waiting(start):
    """Six riders whose kernels have run once, and a daemon that takes no job for now."""
    daemon, faults = start.faulty("--target", "portable")
    with ExitStack() as stack:
        riders = [Rider(stack.enter_context(Client(daemon)), number) for number in range(7)]
        for source in riders[0].x, riders[0].y:
            riders[0].client.wait(riders[0].submit(source))
        jam_every_lane(stack, daemon, faults)
        yield riders[1:], faults


def test_jobs_that_share_copies_get_their_own_results(waiting):
    riders, faults = waiting
    jobs = [(rider.submit(rider.x), rider.submit(rider.y))[1] for rider in riders]
    for rider in riders:
        rider.client.status()
    before, faults.stalled = faults.uploads, 0
    for rider, job in zip(riders, jobs):
        rider.client.wait(job)
        rider.check(sign=1)
    assert faults.uploads - before < 3 * 2 * len(riders)


@pytest.mark.parametrize("call", [1, 6, 12, 20])
def test_a_job_that_fails_among_others_gets_no_one_elses_result(waiting, call):
    riders, faults = waiting
    jobs = [rider.submit(rider.x) for rider in riders]
    for rider in riders:
        rider.client.status()
    faults.failing_call, faults.stalled = faults.calls + 4 + call, 0
    for rider, job in zip(riders, jobs):
        try:
            rider.client.wait(job)
            rider.check(sign=-1)
        except wire.Refused as refusal:
            assert refusal.code in ("device", "memory")
            assert (abs(rider.y[1]) // 1000 == rider.number).all()


@pytest.fixture
def alone(start):
    """Two riders whose kernels have run once, and who take turns."""
    daemon, faults = start.faulty("--target", "portable")
    with Client(daemon) as first, Client(daemon) as second:
        riders = Rider(first, 1), Rider(second, 2)
        for source in riders[0].x, riders[0].y:
            first.wait(riders[0].submit(source))
        yield riders, faults


def test_a_small_map_that_is_alone_needs_no_copy(alone):
    riders, faults = alone
    uploads, maps = faults.uploads, faults.maps
    for rider in riders * 3:
        for source, sign in (rider.x, -1), (rider.y, 1):
            rider.client.wait(rider.submit(source))
            rider.check(sign)
    assert (faults.uploads, faults.maps) == (uploads, maps + 12)


@pytest.mark.parametrize(("count", "copies"), [(1, 0), (8192, 0), (8193, 1)])
def test_the_hatch_takes_what_fits_and_no_more(start, count, copies):
    daemon, faults = start.faulty("--target", "portable")
    with Client(daemon) as client:
        double = client.load(DOUBLE)
        client.apply(double, ramp(count))
        before = faults.uploads
        assert np.array_equal(client.apply(double, -ramp(count) - 1), -2 * ramp(count) - 2)
        assert faults.uploads - before == copies


@pytest.mark.parametrize("call", [1, 2, 3], ids=["unmap", "launch", "map"])
def test_a_job_that_fails_at_the_hatch_gets_no_one_elses_result(alone, call):
    (other, rider), faults = alone
    other.client.wait(other.submit(other.x))
    faults.failing_call = faults.calls + call
    with refused("device"):
        rider.client.wait(rider.submit(rider.x))
    assert np.array_equal(rider.y[1], rider.x[1])
    rider.client.wait(rider.submit(rider.x))
    rider.check(sign=-1)
