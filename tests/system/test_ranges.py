"""Plans that are made ahead, for the ranges that a workload is published with."""

import json

import numpy as np
import pytest

from serving import DOUBLE, Client, ramp, refused, workload

PAIRS = workload({"x": ["n"], "y": [8]}, ("Add", "x", "y", "z"))
GRID = workload({"x": ["a", "b", "c"]}, ("Neg", "x", "y"))


def check_ready(daemon, name, least, greatest):
    with Client(daemon) as client:
        handle, before = client.call("open", name=name)["workload"], client.status()
        for count in range(least, greatest + 1):
            assert np.array_equal(client.apply(handle, ramp(count)), 2 * ramp(count))
        after = client.status()
    assert 0 < before["plans"] == after["plans"] < 25 and before["compiles"] == after["compiles"]
    assert after["foreground_compiles"] == after["background_tunings"] == 0


@pytest.mark.parametrize("way", ["wire", "python", "command", "configuration"])
def test_no_size_in_a_published_range_needs_a_plan(start, tmp_path, way):
    path = tmp_path / "a=1..2 double.json"
    path.write_text(json.dumps(DOUBLE))
    daemon = start(publish={"d": f"{path.name}  n=3..150"} if way == "configuration" else {})
    if way == "wire":
        with Client(daemon) as client:
            client.call("publish", workload=client.load(DOUBLE), name="d", ranges={"n": [3, 150]})
    elif way == "python":
        with daemon.connect() as connection:
            connection.load(path).publish("d", {"n": (3, 150)})
    elif way == "command":
        daemon.ctl("publish", "d", path, "--range", "n=3..150")
    check_ready(daemon, "d", 3, 150)


def test_batches_get_one_plan_for_the_whole_range(start):
    def plans(batch_jobs):
        with Client(start(daemon={"batch_jobs": batch_jobs})) as client:
            client.call("publish", workload=client.load(DOUBLE), name="d", ranges={"n": [3, 150]})
            return client.status()["plans"]

    assert plans(64) == plans(1) + 1


@pytest.mark.parametrize("text", ["1-256", "1...256", "1..", "1\u2026256"])
def test_a_mistyped_range_is_shown_the_form(ctl, text):
    refusal = ctl("publish", "d", "w.json", "--range", f"n={text}", status=2).stderr
    assert f'the range of n must be written as 1..256, not "{text}"' in refusal


def test_ranges_that_will_not_do_publish_nothing(start):
    with Client(start()) as client:
        for description, ranges, code, words in [
            (DOUBLE, {"m": [1, 2]}, "invalid", "no input has a dimension named 'm'"),
            (DOUBLE, {"n": [2, 1]}, "invalid", "its least size and then its greatest"),
            (DOUBLE, {"n": [-1, 1]}, "invalid", "its least size"),
            (DOUBLE, {"n": 4}, "invalid", "its least size"),
            (GRID, {"a": [1, 2]}, "invalid", "'b'"),
            (GRID, dict.fromkeys("abc", (1, 512)), "limit", "over 1024 classes"),
            (PAIRS, {"n": [9, 30]}, "invalid", "Add"),
        ]:
            with refused(code, words):
                client.call("publish", workload=client.load(description), name="w", ranges=ranges)
        assert client.status()["published"] == []
        client.call("publish", workload=client.load(PAIRS), name="w", ranges={"n": [2, 30]})
        assert client.status()["published"] == ["w"] and client.status()["plans"] == 2
