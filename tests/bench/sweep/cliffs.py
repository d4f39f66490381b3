"""What a plan shows of a cliff, with no device. The bounds suit a large GPU."""

import json
import math
import tempfile
from pathlib import Path

import harness
from sweep import graphs  # noqa: F401
from sweep.sketch import BYTES, Sketch

FEW_WORK_GROUPS = 48
BRIEF_BYTES, BRIEF_OPERATIONS = 16e6, 1e9  # a launch with less ends too soon to matter
OPERATIONS_EACH = 150  # for each element of a port: as long as it takes to move
SMALL_ARENA = 2**24
MOST_KERNELS = 12


def plan_of(sketch, target):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "workload.json"
        path.write_text(json.dumps(sketch.workload()))
        command = [harness.program("gpufusectl"), "explain", path, "--target", target]
        return json.loads(harness.run([*command, "--json", "--source"], folder).stdout)


def find(sketch, target):
    """A sentence for each kind of cliff that the plan has."""
    plan, found = plan_of(sketch, target), {}
    kernels = [kernel for kernel in plan["kernels"] if kernel["stage"] == "run"]
    ports = [port.entry() for port in sketch.inputs + sketch.constants] + plan["outputs"]
    elements = sum(math.prod(port["shape"]) for port in ports)
    size = sum(math.prod(port["shape"]) * BYTES[port["dtype"]] for port in ports)

    units = []  # the first kernel of each, with the work-groups of its widest
    for kernel in kernels:
        if not kernel["joins_parts"]:
            units.append(kernel | {"work_groups": 0})
        work_groups = kernel["global_size"] // kernel["local_size"]
        units[-1]["work_groups"] = max(units[-1]["work_groups"], work_groups)
    for kernel in units:
        work_groups = kernel["work_groups"]
        is_long = kernel["bytes_moved"] > BRIEF_BYTES and "Gather" not in str(kernel["ops"])
        is_long |= kernel["operations"] > BRIEF_OPERATIONS
        if is_long and work_groups < FEW_WORK_GROUPS:
            found["launch"] = f"a long {kernel['kind']} has {work_groups} work-groups"
    operations = sum(kernel["operations"] / kernel["tile_use"] for kernel in units)
    on_tensor_cores = any("mma" in kernel["source"] for kernel in kernels)
    allowed = 2.5 * sketch.useful + OPERATIONS_EACH * elements * (4 if on_tensor_cores else 1)
    if operations > allowed:
        found["work"] = f"{operations:.1e} operations, where {allowed:.1e} should do"
    if plan["arena_bytes"] > max(2 * size, SMALL_ARENA):
        found["arena"] = f"an arena of {plan['arena_bytes'] / size:.0f} times its ports"
    if (moved := sum(kernel["bytes_moved"] for kernel in units)) > 3.5 * size + 8 * SMALL_ARENA:
        found["traffic"] = f"it moves {moved / size:.0f} times its ports"
    if len(kernels) > MOST_KERNELS:
        found["kernels"] = f"{len(kernels)} kernels"
    return found


def report(names, seed, target):
    for name in names:
        sketch = Sketch(name, seed)
        if found := find(sketch, target):
            print(f"{name} {sketch.sizes()}: {'; '.join(found.values())}", flush=True)
