"""Makes a failing case smaller for as long as it keeps failing."""

from dataclasses import replace

import numpy as np

import reference
from reference.values import NUMPY


def pruned(case):
    """Without whatever the outputs do not need."""
    needed, ops = set(case.workload["outputs"]), []
    subgraphs, used = {each["name"]: each for each in case.workload.get("subgraphs", [])}, []

    def note(op):
        needed.update(operand for operand in op["in"] if isinstance(operand, str))
        for key in op.get("attrs", {}).keys() & reference.control.SUBGRAPHS:
            used.append(subgraph := subgraphs[op["attrs"][key]])
            needed.update(subgraph["outputs"])
            for inner in subgraph["ops"]:
                note(inner)

    for op in reversed(case.workload["ops"]):
        if needed & set(op["out"]):
            ops.insert(0, op)
            note(op)
    inputs, constants = (
        [port for port in case.workload[key] if port["name"] in needed]
        for key in ("inputs", "constants")
    )
    bound = {port["name"] for port in inputs} | set(case.workload["outputs"])
    return replace(
        case.with_keys(ops=ops, inputs=inputs, constants=constants, subgraphs=used),
        arrays={name: array for name, array in case.arrays.items() if name in needed},
        layouts={name: layout for name, layout in case.layouts.items() if name in bound},
        aliases={a: b for a, b in case.aliases.items() if a in bound and b in bound},
    )


@np.errstate(all="ignore")
def cut_at(case, op):
    """With the operator's results given as inputs."""
    values = reference.evaluate(case.workload | {"outputs": op["out"]}, case.arrays)
    ports = [{"name": n, "dtype": v.dtype, "shape": list(v.shape)} for n, v in values.items()]
    arrays = {name: value.data.astype(NUMPY[value.dtype]) for name, value in values.items()}
    ops = [other for other in case.workload["ops"] if other is not op]
    case = case.with_keys(ops=ops, inputs=case.workload["inputs"] + ports)
    return replace(case, arrays=case.arrays | arrays)


def without(table, name):
    return {key: value for key, value in table.items() if key != name}


def smaller_cases(case):
    ops, outputs = case.workload["ops"], case.workload["outputs"]
    if case.layouts or case.aliases:
        yield replace(case, layouts={}, aliases={})
    for op in ops[:-1]:
        yield case.with_keys(outputs=op["out"][:1])
    for name in outputs if len(outputs) > 1 else []:
        yield case.with_keys(outputs=[other for other in outputs if other != name])
    for op in reversed(ops):
        if not set(op["out"]) & set(outputs):
            yield cut_at(case, op)
    for name in case.aliases:
        yield replace(case, aliases=without(case.aliases, name))
    for name in case.layouts:
        yield replace(case, layouts=without(case.layouts, name))


def shrink(case, fails):
    while smaller := next(filter(fails, map(pruned, smaller_cases(case))), None):
        case = smaller
    return case
