"""The C code's rooms include each other in one direction, and its names are not used twice."""

import graphlib
import re
from collections import defaultdict
from functools import cache
from pathlib import PurePath

import harness

# A room may include the rooms beside it here, and whatever they may. A folder that is not listed
# is part of the room around it.
BENEATH = {
    "client/ctl": ["client/import", "daemon/kernels/targets"],
    "client/provider": ["client/import/entry"],
    "client/import/entry": ["client/import/onnx"],
    "client/import/onnx": ["client/import"],
    "client/import": ["daemon/graph/operators"],
    "client/lib": ["proto"],
    "daemon": ["daemon/server"],
    "daemon/server": ["daemon/server/requests"],
    "daemon/server/requests": ["daemon/server/jobs", "daemon/server/setup", "daemon/runtime"],
    "daemon/server/jobs": ["daemon/server/connections"],
    "daemon/server/connections": ["daemon/server/objects"],
    "daemon/server/objects": ["daemon/server/loop", "daemon/runtime/tune"],
    "daemon/server/loop": ["daemon/base"],
    "daemon/server/setup": ["daemon/base"],
    "daemon/runtime": ["daemon/runtime/tune"],
    "daemon/runtime/tune": ["daemon/runtime/models"],
    "daemon/runtime/models": ["daemon/runtime/dispatch"],
    "daemon/runtime/dispatch": ["daemon/runtime/build"],
    "daemon/runtime/build": ["daemon/runtime/device", "daemon/cache"],
    "daemon/runtime/device": ["daemon/base", "daemon/kernels/targets"],
    "daemon/cache": ["daemon/base", "daemon/kernels"],
    "daemon/base": ["proto"],
    "daemon/kernels/targets": ["daemon/kernels/kinds"],
    "daemon/kernels/kinds": ["daemon/kernels/writer"],
    "daemon/kernels/writer": ["daemon/kernels"],
    "daemon/kernels": ["daemon/fusion"],
    "daemon/fusion": ["daemon/graph/operators"],
    "daemon/graph/operators": ["daemon/graph/primitives", "daemon/graph/stages"],
    "daemon/graph/stages": ["daemon/graph/workload"],
    "daemon/graph/primitives": ["daemon/graph/workload"],
    "daemon/graph/workload": ["daemon/graph/sizes"],
    "daemon/graph/sizes": ["daemon/graph/support"],
    "daemon/graph/support": ["proto"],
    "proto": [],
}


@cache
def sources():
    return {
        path.relative_to(harness.ROOT): path.read_text()
        for folder in ("client", "daemon", "proto")
        for path in (harness.ROOT / folder).rglob("*")
        if path.suffix in (".c", ".h", ".def")
    }


def includes():
    for path, text in sources().items():
        for name in re.findall(r'^#include "(.*)"', text, re.M):
            yield path, PurePath(name)


def room_of(path):
    return next(str(folder) for folder in path.parents if str(folder) in BENEATH)


def reach(room):
    return {room}.union(*map(reach, BENEATH[room]))


def test_a_room_includes_only_those_beneath_it():
    upwards = [
        f"{path} includes {header}"
        for path, header in includes()
        if room_of(header) not in reach(room_of(path))
    ]
    assert not upwards


def test_no_folders_include_each_other_in_a_circle():
    graph = defaultdict(set)
    for path, header in includes():
        graph[path.parent] |= {header.parent} - {path.parent}
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order[0] == PurePath("proto")


def test_the_manual_has_every_room():
    manual = (harness.ROOT / "docs/architecture.md").read_text()
    assert set(BENEATH) <= set(re.findall(r"^\| `([a-z/]+)` \|", manual, re.M))


def test_no_struct_is_defined_twice_in_the_daemon():
    files = defaultdict(list)
    for path, text in sources().items():
        if path.parts[0] != "client":
            for name in re.findall(r"\b(?:struct|union|enum) (\w+) \{", text):
                files[name].append(str(path))
    assert not {name: paths for name, paths in files.items() if len(paths) > 1}
