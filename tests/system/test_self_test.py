"""gpufusectl doctor --self-test, on a sound driver and on broken ones."""

import json

import pytest


def answers(daemon, **options):
    report = json.loads(daemon.ctl("doctor", "--self-test", "--json", **options).stdout)
    return [finding for finding in report["findings"] if finding["check"] == "kernels"]


@pytest.mark.unsanitized
def test_a_sound_driver_passes(start, pytestconfig):
    target = pytestconfig.getoption("--target")
    daemon = start(*(["--target", target] if target else []))
    found = answers(daemon, status=None, timeout=280)
    assert len(found) > 25 and not [each["finding"] for each in found if not each["ok"]]
    kernels = {kernel["name"] for kernel in daemon.report("cache", "ls")["kernels"]}
    kinds = {"map", "reduce", "contraction", "window", "attention"}
    assert kernels >= {f"{kind}_kernel" for kind in kinds}


@pytest.mark.unsanitized
def test_kernels_that_write_nothing_fail_every_question(start):
    daemon, _ = start.faulty(faults={"idle_builds": 1, "old_subgroups": 1})
    found = [each["finding"] for each in answers(daemon, status=1) if not each["ok"]]
    assert len(found) > 25 and all("elements are wrong" in finding for finding in found)
    assert not any("f64" in finding for finding in found), "this device lacks it, which is no fault"


def test_a_daemon_that_crashes_ends_it_with_a_fault(start):
    daemon, faults = start.faulty()
    faults.crash_in_launch = 1
    [found] = answers(daemon, status=1)
    assert not found["ok"] and found["finding"].startswith("arithmetic in u8")
    assert daemon.wait() != 0
