"""Jobs with stages, and unbound outputs, as the wire has them: order, limits and withdrawal."""

import numpy as np
import pytest

import gpufuse
import harness
from serving import DOUBLE, Client, check_serving, ramp, refused, workload


def counter():
    """Adds 1 to x, so many times."""
    body = {"name": "b", "inputs": ["i", "on", "y"], "outputs": ["more", "z"]}
    body["ops"] = [
        {"op": "Add", "in": ["y", 1], "out": ["z"]},
        {"op": "Less", "in": ["i", "last"], "out": ["more"]},
    ]
    ports = {"x": ["n"], "last": ("i64", [])}
    described = workload(ports, ("Loop", None, None, "x", "sum"), subgraphs=[body])
    described["ops"][0]["attrs"] = {"body": "b"}
    return described


ENDLESS = 2**62


@pytest.fixture
def client(daemon):
    with Client(daemon) as client:
        yield client


def count(client, x, last, output=None, **fields):
    last = client.shared(np.array(last, np.int64))[0]
    return client.submit(client.load(counter()), [x, last], [output], **fields)


def test_the_reply_carries_an_unbound_output(client):
    x, _ = client.shared(ramp(100))
    [made] = client.call("submit", workload=client.load(DOUBLE), inputs=[x], outputs=[None])[
        "outputs"
    ]
    assert (made["dtype"], made["shape"]) == ("f32", [100])
    assert np.array_equal(client.download(made["tensor"], 100), 2 * ramp(100))


def test_jobs_before_and_after_keep_their_order(client):
    x, values = client.shared(ramp(100))
    double, before = client.load(DOUBLE), client.status()["jobs"]
    jobs = [client.submit(double, [x], [x]), count(client, x, 40, x)]
    jobs.append(client.submit(double, [x], [x]))
    assert [client.wait(job) for job in jobs] == [{"id": job} for job in jobs]
    assert np.array_equal(values, 2 * (2 * ramp(100) + 41))
    assert client.status()["jobs"] == before + 3


@pytest.mark.parametrize("code", ["cancelled", "deadline"])
def test_an_endless_loop_is_withdrawn_between_its_turns(client, daemon, code):
    x, y = client.upload(ramp(100)), client.resident(100)
    client.wait(count(client, x, 3, y))
    job = count(client, x, ENDLESS, y, **({"deadline_ms": 300} if code == "deadline" else {}))
    check_serving(daemon)
    if code == "cancelled":
        client.call("cancel", job=job)
    with refused(code):
        client.wait(job)
    with refused(code, "earlier job failed"):
        client.wait(count(client, y, 3))
    client.check_serving()


def test_a_client_that_leaves_takes_its_loop_along(start_daemon):
    daemon = start_daemon()
    with Client(daemon) as client:
        client.wait(count(client, client.upload(ramp(100)), 3))
        count(client, client.upload(ramp(100)), ENDLESS)
        client.status()
    harness.wait_until(lambda: daemon.status()["clients"] == 1, "the connection to end")
    assert daemon.status()["device_bytes"] == 0


def test_the_limits_are_stated(start):
    daemon = start(daemon={"loop_turns": 50, "computed_elements": 1000})
    ops = ("ReduceSum", "x", "n"), ("Range", 0, "n", 1, "r"), ("Mul", "r", "r", "y")
    with daemon.connect() as connection:
        loop = connection.load(counter())
        squares = connection.load(workload({"x": ("i64", [32])}, *ops))
        assert np.array_equal(loop(ramp(100), 49), ramp(100) + 50)
        with pytest.raises(gpufuse.Error, match=r"Loop.*more than 50 turns.*loop_turns"):
            loop(ramp(100), ENDLESS)
        assert len(squares(np.arange(32) + 15)) == 976
        for each in 16, 2**45:
            with pytest.raises(gpufuse.Error, match=r"Range.*computed_elements is 1000") as caught:
                squares(np.arange(32) + each)
            assert caught.value.code == "limit"


def test_outputs_that_nobody_takes_are_freed(start):
    daemon = start(connection={"handles": 12})
    with daemon.connect() as connection:
        loop = connection.load(counter())
        for _ in range(30):
            loop.submit({"x": ramp(100), "last": 2})
            connection.sync()
        given = np.zeros(100, "f4")
        assert loop.run({"x": ramp(100), "last": 2}, {"sum": given})["sum"] is given
        assert np.array_equal(given, ramp(100) + 3)
