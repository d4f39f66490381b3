"""A quick set of random graphs. campaign.py runs as many as there is time for."""

import pytest

import reference
from graphs.case import Case
from graphs.recipes import random_case
from graphs.shrink import shrink
from graphs.staged_recipes import staged_case


@pytest.mark.parametrize("seed", range(24))
def test_fused_unfused_and_numpy_agree(check, seed):
    case = random_case(seed)
    for fuse in (True, False):
        check(case.with_keys(fuse=fuse), most_unknown=1)


@pytest.mark.parametrize("first", range(100, 112, 4))
def test_one_workload_is_right_at_many_sizes(check, first):
    ran = [
        check.at_many_sizes(random_case(seed, 2048), seed, 5) for seed in range(first, first + 4)
    ]
    assert sum(ran) >= 5


def test_jobs_are_right_in_a_batch_with_strangers_of_other_sizes(check):
    seeds = range(100, 105)
    assert sum(check.with_strangers(random_case(seed, 2048), seed, 4) for seed in seeds) > 0


@pytest.mark.parametrize("seed", range(6))
def test_graphs_with_stages_agree_with_numpy(check, seed):
    check(staged_case(seed, 512), most_unknown=1)


@pytest.mark.unsanitized
def test_every_operator_is_drawn():
    missing = set(reference.OPERATORS)
    for seed in range(3000):
        draw = staged_case if seed % 8 == 0 else random_case
        missing -= {op["op"] for op in draw(seed, 512).workload["ops"]}
        if not missing:
            break
    assert not missing


def test_a_failing_case_is_shrunk_and_saved(tmp_path):
    def fails(case):
        return "Conv" in [op["op"] for op in case.workload["ops"]]

    cases = (random_case(seed, 512) for seed in range(1000))
    small = shrink(next(c for c in cases if fails(c) and len(c.workload["ops"]) > 4), fails)
    assert len(small.workload["ops"]) == 1
    small.save(tmp_path)
    assert Case.load(tmp_path).describe() == small.describe()
