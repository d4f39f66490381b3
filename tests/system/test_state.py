"""States: what they carry, their limits, and what failure and order do to them."""

import ctypes
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest

import gpufuse
import harness
from gpufuse import _native
from serving import DOUBLE, Client, ramp, refused, workload

PAST = "past_key_values.0.key"


def decoder():
    """Appends rows of a table to the past, and sums all. An index can make it fail."""
    ports = {"table": ["batch", "rows", 4], "at": ("i64", ["n"]), PAST: ["batch", "length", 4]}
    ops = [
        ("Gather", "table", "at", "new"),
        ("Concat", PAST, "new", "present.0.key"),
        ("ReduceSum", "present.0.key", [1], "y"),
    ]
    described = workload(ports, *ops, outputs=["present.0.key", "y"])
    described["ops"][0]["attrs"] = described["ops"][1]["attrs"] = {"axis": 1}
    return described


RECURRENT = workload(
    {"h": ["batch", 4], "x": ["batch", 4]},
    ("Add", "h", "x", "new_h"),
    ("Neg", "new_h", "y"),
    outputs=["y", "new_h"],
)
TABLE = ramp(2 * 9 * 4).reshape(2, 9, 4)


def rows(*at):
    return {"table": TABLE, "at": np.array(at, np.int64)}


def check_holds(state, *at):
    np.testing.assert_array_equal(state[PAST], TABLE[:, list(at)], strict=True)


def check_goes_on(model, state, row, *before):
    outputs = model.run(rows(row), state=state)
    assert list(outputs) == ["y"]
    np.testing.assert_array_equal(outputs["y"], TABLE[:, [*before, row]].sum(1, keepdims=True))


@pytest.fixture(scope="module")
def model(shared_daemon):
    with shared_daemon.connect() as connection:
        yield connection.load(decoder())


def test_a_past_grows_to_its_capacity_and_no_further(model):
    state = model.state(capacity={"length": 4})
    assert list(state) == [PAST] and state[PAST].shape == (0, 0, 4)
    for row in range(4):
        check_goes_on(model, state, row, *range(row))
    with pytest.raises(gpufuse.Error, match="be 5, past its capacity of 4") as caught:
        model.run(rows(4), state=state)
    assert caught.value.code == "limit"
    check_holds(state, 0, 1, 2, 3)


def test_set_cut_and_copy(model):
    state = model.state({PAST: "present.0.key"})
    source = model.connection.upload(TABLE[:, :4])
    state[PAST] = source
    source.fill(0)
    other = state.copy()
    state.cut(3)
    state.cut(2, "length")
    check_holds(state, 0, 1)
    check_goes_on(model, state, 7, 0, 1)
    check_goes_on(model, other, 8, 0, 1, 2, 3)
    with pytest.raises(gpufuse.Error, match="is 3, and cannot be cut back to 4"):
        state.cut(4)
    check_holds(state, 0, 1, 7)
    state.cut(0)
    check_goes_on(model, state, 5)


def test_pipelined_jobs_see_it_in_order(model):
    state = model.state()
    jobs = [model.submit(rows(row), state=state) for row in range(4)]
    other = state.copy()
    model.submit(rows(8), state=state)
    for row, job in enumerate(jobs):
        np.testing.assert_array_equal(job.wait()["y"][:, 0], TABLE[:, : row + 1].sum(1))
    check_holds(other, 0, 1, 2, 3)
    check_holds(state, 0, 1, 2, 3, 8)


def test_other_states_start_as_zeros(connection):
    model = connection.load(RECURRENT)
    state, x = model.state(), ramp(12).reshape(3, 4)
    y = connection.shared((3, 4))
    model.run({"x": x}, {"y": y}, state=state)
    np.testing.assert_array_equal(y.array, -x)

    # As a C program would, with NULL for the state's ports.
    options = _native.JobOptions(ctypes.sizeof(_native.JobOptions), state=state._handle.pointer)
    shared = connection.share(x)
    inputs = (ctypes.c_void_p * 2)(None, shared._handle.pointer)
    outputs = (ctypes.c_void_p * 2)(y._handle.pointer, None)
    gpufuse.job.start(connection, "submit", model._handle.pointer, inputs, outputs, options).wait()
    np.testing.assert_array_equal(y.array, -2 * x)
    with pytest.raises(gpufuse.Error, match="no dimension that grows"):
        state.cut(0)


def test_a_workload_with_stages(connection):
    ops = ("Compress", "x", "keep", "kept"), ("Concat", "past", "kept", "present")
    described = workload({"x": ["n"], "keep": ("bool", ["n"]), "past": ["length"]}, *ops)
    described["ops"][1]["attrs"] = {"axis": 0}
    model = connection.load(described)
    state, x = model.state(capacity={"length": 5}), ramp(4)
    for _ in range(2):
        assert model.run({"x": x, "keep": x > 1}, state=state) == {}
    with pytest.raises(gpufuse.Error, match="capacity"):
        model.run({"x": x, "keep": x > 1}, state=state)
    assert state["past"].tolist() == [2, 3, 2, 3]


@pytest.mark.parametrize(
    "act, words",
    [
        (lambda model: model.state({"nothing": "y"}), 'no input "nothing"'),
        (lambda model: model.state({"at": "y"}), "is i64, but"),
        (lambda model: model.state({PAST: "y", "table": "y"}), "in two"),
        (lambda model: model.state(capacity={"n": 4}), 'dimension named "n"'),
        (lambda model: model.state(capacity={"length": -1}), "0 or more"),
        (lambda model: model.connection.load(DOUBLE).state(), "name the pairs"),
        (lambda model: model.state()["table"], 'no input "table"'),
        (lambda model: model.state().__setitem__(PAST, TABLE[0]), "3 axes"),
        (lambda model: model.state().__setitem__(PAST, TABLE[..., :2]), "size 4, not 2"),
        (lambda model: model.state(capacity={"length": 2}).__setitem__(PAST, TABLE), "capacity"),
        (lambda model: model.state().cut(0, "batch"), "of that name"),
        (lambda model: model.run(rows(0) | {PAST: TABLE}, state=model.state()), "from the state"),
    ],
)
def test_mistakes_are_named(model, act, words):
    with pytest.raises(gpufuse.Error, match=words):
        act(model)


@contextmanager
def together(client):
    """The requests reach the daemon in one write."""
    socket, frames = client.socket, []
    client.socket = SimpleNamespace(sendall=frames.append)
    yield
    client.socket = socket
    socket.sendall(b"".join(frames))


class Stream:
    """The decoder and a state, on the wire."""

    def __init__(self, client):
        self.client, self.workload = client, client.load(decoder())
        self.state = client.call("state_create", workload=self.workload)["state"]
        self.table = client.upload(TABLE)
        self.y = client.resident(2, 1, 4)
        self.places = {row: client.shared(np.array([row]))[0] for row in (0, 1, 2, 99)}

    def send(self, row, **fields):
        inputs, outputs = [self.table, self.places[row], None], [None, self.y]
        return self.client.submit(self.workload, inputs, outputs, state=self.state, **fields)

    def read(self):
        [made] = self.client.call("state_read", state=self.state, input=PAST)["outputs"]
        return self.client.download(made["tensor"], *made["shape"])


@pytest.fixture
def stream(daemon):
    with Client(daemon) as client:
        yield Stream(client)


def test_a_failure_leaves_it_as_it_was_and_fails_the_jobs_behind(stream):
    client = stream.client
    assert "outputs" not in client.wait(stream.send(0))
    with together(client):
        failing, behind = stream.send(99), stream.send(1)
    with refused("index"):
        client.wait(failing)
    with refused("index", "sent behind a job that failed"):
        client.wait(behind)
    client.wait(stream.send(2))
    np.testing.assert_array_equal(stream.read(), TABLE[:, [0, 2]])


def test_a_cancelled_job_leaves_it_as_it_was(stream):
    client = stream.client
    with together(client):
        first, cancelled, behind = (stream.send(row) for row in range(3))
        client.send("cancel", job=cancelled)
    client.wait(first)
    for job in (cancelled, behind):
        with refused("cancelled"):
            client.wait(job)
    np.testing.assert_array_equal(stream.read(), TABLE[:, :1])


def test_the_wire_refuses_a_misused_state(stream):
    client, table, state = stream.client, stream.table, stream.state
    inputs = [table, stream.places[0], table]
    with refused("invalid", "must be nil"):
        client.wait(client.submit(stream.workload, inputs, [None, None], state=state))
    with refused("invalid", "another workload"):
        client.wait(client.submit(client.load(DOUBLE), [table], [None], state=state))
    client.call("state_release", state=state)
    with refused("stale", "no state"):
        client.wait(stream.send(0))


@pytest.fixture
def grower(daemon):
    with gpufuse.connect(daemon.socket, label="grower") as connection:
        yield connection


def test_memory_follows_the_length(grower):
    def held():
        grower.sync()
        [own] = [c for c in grower.status()["connections"] if c["label"] == "grower"]
        return own["device_bytes"]

    ports = {"past": ["length"], "x": [1 << 18]}
    described = workload(ports, ("Concat", "past", "x", "present"))
    described["ops"][0]["attrs"] = {"axis": 0}
    model = grower.load(described)
    state = model.state(capacity={"length": 1 << 40})
    before = held()
    for mebibytes in (1, 2, 3):
        model.run({"x": ramp(1 << 18)}, state=state)
        assert mebibytes << 20 <= held() - before <= 1.5 * (mebibytes << 20)
    state.cut(0)
    model.run({"x": ramp(1 << 18)}, state=state)
    assert held() - before < 2 << 20
    state.close()
    assert held() == before


@pytest.mark.parametrize(
    "temperature, top_k, top_p, weights",
    [
        (0, 4, 1, [0, 1, 0, 0, 0]),
        (1, 4, 1, [2, 8, 0, 4, 1]),
        (0.5, 4, 1, [4, 64, 0, 16, 1]),
        (1, 4, 0.7, [0, 8, 0, 4, 0]),
    ],
)
def test_the_sampler_draws_by_its_settings(connection, temperature, top_k, top_p, weights):
    sample = connection.load(harness.ROOT / "examples/sample.json")
    logits = connection.upload(np.tile(np.log(np.float32([2, 8, 0.5, 4, 1])), (4000, 2, 1)))
    settings = {"temperature": temperature, "top_k": [top_k], "top_p": top_p}
    tokens = sample.run({"logits": logits[:, -1]} | settings, seed=1)["token"]
    shares = np.bincount(tokens[:, 0], minlength=5) / len(tokens)
    assert np.array_equal(shares > 0, np.array(weights) > 0)
    np.testing.assert_allclose(shares, np.array(weights) / sum(weights), atol=0.03)
