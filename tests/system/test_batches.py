"""Jobs that are ready together share their launches. Each must end as it would have alone."""

import socket
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest

import harness
from serving import NEGATE, NOBODY, Client, needs_root, refused, workload

pytestmark = pytest.mark.concurrent

WORDS, WIDTH = 32, 16
LENGTHS = [60, 5, 33, 64, 2, 17]
RANDOM = np.random.default_rng(0)
TABLE = RANDOM.normal(size=(WORDS, WIDTH)).astype("f4")
WEIGHTS = RANDOM.normal(size=(WIDTH, WIDTH)).astype("f4")


def encoder(**options):
    return workload(
        {"words": ("i64", ["n"])},
        ("Gather", "table", "words", "x"),
        ("MatMul", "x", "weights", "h"),
        ("Softmax", "h", "y"),
        constants={"table": [WORDS, WIDTH], "weights": [WIDTH, WIDTH]},
        **options,
    )


class Sentence:
    def __init__(self, client, length, resident=False, **options):
        self.client, self.length = client, length
        self.handle = client.load_with(encoder(**options), table=TABLE, weights=WEIGHTS)
        self.input, self.words = client.shared(RANDOM.integers(WORDS, size=length))
        self.output, self.result = client.shared(np.zeros((length, WIDTH), "f4"))
        self.target = client.resident(length, WIDTH) if resident else self.output

    def submit(self, **fields):
        self.result[:] = 0
        self.job = self.client.submit(self.handle, [self.input], [self.target], **fields)

    def check(self):
        self.client.wait(self.job)
        if self.target != self.output:
            self.client.call("copy", source=self.target, destination=self.output)
        scores = np.exp(TABLE[self.words].astype("f8") @ WEIGHTS)
        assert np.allclose(self.result, scores / scores.sum(1, keepdims=True), atol=1e-5)


class Harbour:
    """A daemon whose device thread can be held, so that jobs are ready together."""

    def __init__(self, stack, start, *options, **settings):
        self.stack = stack
        self.daemon, self.faults = start.faulty(*options, daemon={"hot_jobs": 2} | settings)
        self.pilot = self.connect()
        self.negate, self.x = self.pilot.load(NEGATE), self.pilot.resident(8)

    def connect(self, user=None):
        return self.stack.enter_context(Client(self.daemon, user))

    def sentences(self, lengths, user=None, **options):
        return self.warm([Sentence(self.connect(user), length, **options) for length in lengths])

    def warm(self, jobs):
        for job in jobs:
            job.submit()
            job.check()
        for _ in range(4):
            self.settle()
            self.run(jobs)
        self.settle()
        return jobs

    def settle(self):
        harness.await_builds(self.pilot)

    @contextmanager
    def held(self, jobs):
        before, self.faults.hang_in_launch = self.faults.launches, 1
        self.pilot.submit(self.negate, [self.x], [self.x])
        try:
            harness.wait_until(lambda: self.faults.launches > before, "the launch")
            for job in jobs:
                job.submit()
                job.client.status()
            yield
        finally:
            self.faults.hang_in_launch = 0

    def run(self, jobs):
        """Returns how the counts of the status grew, the pilot's launch aside."""
        with self.held(jobs):
            before = self.pilot.status()
        for job in jobs:
            job.check()
        after = self.pilot.status()
        return {key: after[key] - before[key] for key in ("batched_jobs", "batches", "launches")}


@pytest.fixture
def harbour(start):
    with ExitStack() as stack:
        yield lambda *options, **settings: Harbour(stack, start, *options, **settings)


@pytest.mark.parametrize("options", [(), ("--target", "portable")], ids=["own", "portable"])
def test_jobs_of_all_lengths_take_the_launches_of_one(harbour, options):
    port = harbour(*options)
    jobs = port.sentences(LENGTHS)
    alone = port.run(jobs[:1])
    assert alone["batched_jobs"] == 0
    uploads, counts = port.faults.uploads, port.run(jobs)
    assert (counts["batched_jobs"], counts["batches"]) == (len(jobs), 1)
    assert 0 < counts["launches"] <= alone["launches"]
    assert port.faults.uploads == uploads + 1


class Token:
    """One row through two products, which tensor cores stack with those of other jobs."""

    TABLE = RANDOM.normal(size=(WORDS, 96)).astype("f2")
    WEIGHTS = (RANDOM.normal(size=(96, 96)) / 10).astype("f2")
    WORKLOAD = workload(
        {"word": ("i64", [1]), "x": ("f16", [1, 96])},
        ("MatMul", "x", "weights", "h"),
        ("Gather", "table", "word", "row"),
        ("Add", "h", "row", "sum"),
        ("MatMul", "sum", "weights", "y"),
        constants={"table": ("f16", TABLE.shape), "weights": ("f16", WEIGHTS.shape)},
    )

    def __init__(self, client, word):
        self.client, x = client, RANDOM.normal(size=(1, 96)).astype("f2")
        self.handle = client.load_with(self.WORKLOAD, table=self.TABLE, weights=self.WEIGHTS)
        (first, self.word), (second, _) = client.shared(np.int64([word])), client.shared(x)
        self.inputs = [first, second]
        self.output, self.result = client.shared(np.zeros_like(x))
        self.expected = (x.astype("f8") @ self.WEIGHTS + self.TABLE[word]) @ self.WEIGHTS

    def submit(self):
        self.result[:] = 0
        self.job = self.client.submit(self.handle, self.inputs, [self.output])

    def check(self):
        self.client.wait(self.job)
        assert np.allclose(self.result, self.expected, atol=0.01)


@pytest.mark.lengthy
def test_single_rows_keep_their_own_results_and_faults(harbour):
    port = harbour()
    jobs = port.warm([Token(port.connect(), word) for word in range(19)])
    for count in 19, 3:
        assert port.run(jobs[:count])["batched_jobs"] == count
    bad = jobs[11]
    bad.word[0] = WORDS
    with port.held(jobs):
        pass
    with refused("index"):
        bad.client.wait(bad.job)
    for job in jobs[:11] + jobs[12:]:
        job.check()


class Draw:
    def __init__(self, client, seed):
        self.client, self.seed, self.first = client, seed, None
        self.handle = client.load(workload({"x": ["n"]}, ("RandomUniformLike", "x", "y")))
        self.input, _ = client.shared(np.zeros(50, "f4"))
        self.output, self.result = client.shared(np.zeros(50, "f4"))

    def submit(self):
        self.job = self.client.submit(self.handle, [self.input], [self.output], seed=self.seed)

    def check(self):
        self.client.wait(self.job)
        self.first = self.first or self.result.tobytes()
        assert self.result.tobytes() == self.first


def test_each_job_keeps_its_seed(harbour):
    port = harbour()
    jobs = port.warm([Draw(port.connect(), seed) for seed in range(3)])
    assert port.run(jobs)["batched_jobs"] == len({job.first for job in jobs}) == 3


def test_batches_resume_after_their_weights_were_evicted(harbour):
    port = harbour(device_memory=2**24 + 512)
    jobs = port.sentences(LENGTHS)
    port.pilot.call("tensor_release", tensor=port.pilot.resident(2**22))
    assert port.pilot.status()["evicted_weight_bytes"] >= TABLE.nbytes + WEIGHTS.nbytes
    jobs[0].submit()
    jobs[0].check()
    harness.wait_until(lambda: port.run(jobs)["batched_jobs"] == len(jobs), "batches", 20)


def test_one_jobs_trouble_touches_no_other(harbour):
    port = harbour()
    bad, cancelled, late, dead, *others = jobs = port.sentences([*LENGTHS, 9])
    bad.words[3] = WORDS
    before = port.pilot.status()["batched_jobs"]
    with port.held([job for job in jobs if job is not late]):
        late.submit(deadline_ms=1)
        cancelled.client.call("cancel", job=cancelled.job)
        dead.client.socket.shutdown(socket.SHUT_RDWR)
        for job, code in (cancelled, "cancelled"), (late, "deadline"):
            with refused(code):
                job.client.wait(job.job)
    for job in others:
        job.check()
    with refused("index", "Gather"):
        bad.client.wait(bad.job)
    assert not cancelled.result.any() and not late.result.any()
    assert port.pilot.status()["batched_jobs"] - before > len(others)


def test_a_client_that_dies_while_its_batch_runs_takes_no_one_along(harbour):
    port = harbour()
    dead, *others = jobs = port.sentences(LENGTHS[:3])
    before = port.pilot.status()["batched_jobs"]
    with port.held(jobs):
        port.faults.stalled = 1
    harness.wait_until(lambda: port.pilot.status()["batched_jobs"] > before, "the batch")
    dead.client.socket.shutdown(socket.SHUT_RDWR)
    harness.wait_until(lambda: len(port.pilot.status()["connections"]) == len(jobs), "its end")
    port.faults.stalled = 0
    for job in others:
        job.check()


def test_one_connections_jobs_share_unless_one_needs_the_other(harbour):
    port = harbour()
    client = port.connect()
    jobs = port.warm([Sentence(client, length) for length in LENGTHS[:3]])
    assert port.run(jobs)["batched_jobs"] == len(jobs)
    first, second = jobs[0], Sentence(client, jobs[0].length)
    second.output, second.target, second.result = first.output, first.output, first.result
    before = client.status()["batched_jobs"]
    with port.held([first, second]):
        pass
    second.check()
    assert client.status()["batched_jobs"] == before


def test_resident_results_are_copied_out_of_a_batch(harbour):
    port = harbour()
    jobs = port.sentences(LENGTHS[:2], resident=True, fuse=False)
    jobs += port.sentences(LENGTHS[2:3], fuse=False)
    port.warm(jobs)
    for job in jobs:
        job.words[:] = RANDOM.integers(WORDS, size=job.length)
    assert port.run(jobs)["batched_jobs"] == len(jobs)


def test_a_reproducible_job_keeps_its_bits(harbour):
    port = harbour()
    jobs = port.sentences([35, 61, 47], reproducible=True)
    alone = []
    for job in jobs:
        port.run([job])
        alone.append(job.result.tobytes())
    assert port.run(jobs)["batched_jobs"] == len(jobs)
    assert [job.result.tobytes() for job in jobs] == alone


@needs_root
def test_two_users_never_share(harbour):
    port = harbour()
    ours, theirs = port.sentences(LENGTHS[:2]), port.sentences(LENGTHS[:2], user=NOBODY)
    port.warm(ours + theirs)  # the first pair may have cooled while the second was built
    assert port.run([ours[0], theirs[0]])["batched_jobs"] == 0
    assert port.run(ours + theirs)["batches"] == 2


@pytest.mark.parametrize(("limit", "batches"), [(1, 0), (3, 2)])
def test_batch_jobs_limits_a_batch(harbour, limit, batches):
    port = harbour(batch_jobs=limit)
    counts = port.run(port.sentences([60] * 6))
    assert (counts["batches"], counts["batched_jobs"]) == (batches, batches * limit)


def test_a_lone_client_has_no_plan_for_batches_made(harbour):
    port = harbour(hot_jobs=100)
    job = Sentence(port.connect(), 60)
    for _ in range(150):
        job.submit()
        job.check()
    port.settle()
    assert port.pilot.status()["plans"] <= 2  # its class, and its hot shape


class Negated(Sentence):
    """A second job needs the first one's result, and so trails its batch if that is resident."""

    def __init__(self, client, length, resident):
        super().__init__(client, length, resident)
        self.negate = client.load(workload({"x": ["n", WIDTH]}, ("Neg", "x", "y")))
        self.negated, self.negatives = client.shared(np.zeros((length, WIDTH), "f4"))

    def submit(self):
        self.words[:] = RANDOM.integers(WORDS, size=self.length)
        super().submit()
        self.second = self.client.submit(self.negate, [self.target], [self.negated])

    def check(self):
        super().check()
        self.client.wait(self.second)
        np.testing.assert_array_equal(self.negatives, -self.result)


@pytest.mark.parametrize("resident", [True, False])
def test_a_job_that_needs_the_result_of_one_in_a_batch(harbour, resident):
    port = harbour()
    jobs = port.warm([Negated(port.connect(), length, resident) for length in LENGTHS])
    assert port.run(jobs)["batched_jobs"] >= len(jobs)
