"""A sketch's twin: its operators, done one by one by a peer's table of functions."""

import operator

SHARED = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.truediv,
    "Pow": operator.pow,
    "Mod": operator.mod,
    "Neg": operator.neg,
    "Less": operator.lt,
    "Greater": operator.gt,
    "BitwiseXor": operator.xor,
    "MatMul": operator.matmul,
    "Sum": lambda first, *others: sum(others, first),
    "Reshape": lambda x, shape: x.reshape(shape),
    "Slice": lambda x, starts, ends, axes, steps: x[
        (*[slice(None)] * axes[0], slice(starts[0], ends[0], steps[0]))
    ],
}
# These have the same name in lower case, wherever there are arrays.
BY_NAME = ["Abs", "Sqrt", "Exp", "Log", "Sin", "Cos", "Tanh", "Round", "Clip", "Where"]


def twin_of(sketch, table):
    """A function from the inputs and then the constants, to a list of the outputs."""
    names, outputs = [port.name for port in sketch.inputs + sketch.constants], sketch.outputs
    steps = [(table[op["op"]], op["in"], op["attrs"], op["out"][0]) for op in sketch.ops]

    def twin(*arguments):
        values = dict(zip(names, arguments))
        for function, operands, attributes, result in steps:
            given = [values[x] if isinstance(x, str) else x for x in operands]
            values[result] = function(*given, **attributes)
        return [values[name] for name in outputs]

    return twin
