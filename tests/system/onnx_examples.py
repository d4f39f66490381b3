"""For each version of each operator in ONNX's schemas, nodes that try its every operand, result,
attribute and type. An attribute that this file does not know is an error."""

import re
from dataclasses import dataclass, field, replace

import numpy as np
from onnx import TensorProto, defs, helper, numpy_helper

from reference.values import NUMPY


def real(*shape, low=-3.0, high=3.0):
    return np.random.default_rng(shape).uniform(low, high, shape).astype("f4")


X, SIZES, C = real(2, 4, 4, 6), real(2, 4, 4, 6, low=1, high=5), real(4, low=0.5)
PAST, SCALES = real(2, 2, 3, 6), np.float32([1, 1, 1.5, 2.5])

# In the order of the newest version, or as ("name", version) up to that version. The rest take X.
OPERANDS = {
    "Attention": [X, X[:, :2], X[:, 2:], real(4, 4), None, None, None],
    "BatchNormalization": [X, C, -C, C / 2, C],
    "Bernoulli": [SIZES / 5],
    "BitShift": [SIZES * 9, SIZES[0, 0, 0]],
    "Clip": [X, -1.0, 2.0],
    "Col2Im": [real(2, 12, 12), [4, 6], [2, 3]],
    "ConstantOfShape": [[2, 3]],
    "Conv": [X, real(4, 4, 2, 3), C],
    "ConvTranspose": [X, real(4, 4, 2, 3), C],
    "CumSum": [X, 1],
    "DFT": [X[..., :2] / 4, 5, 1],
    "DequantizeLinear": [SIZES * 9, 0.5, 3],
    "Dropout": [X, 0.5, False],
    "Expand": [C, [3, 1]],
    "Gather": [X, [1, 0, 1]],
    "GatherElements": [X, (X > 0).astype(int)],
    "GatherND": [X, [[1, 1], [0, 3]]],
    "Gemm": [X[0, 0, :, :4], X[0, 1, :, :4], X[0, 2, :, :4]],
    "GroupNormalization": [X, C, -C],
    ("GroupNormalization", 18): [X, C[:2], C[2:]],
    "InstanceNormalization": [X, C, -C],
    "LayerNormalization": [X, real(6), real(6)],
    "MatMul": [X, real(6, 3)],
    "MaxUnpool": [X, np.arange(192).reshape(X.shape) * 3 // 2, [2, 4, 5, 8]],
    "MelWeightMatrix": [5, 32, 8000, 20.0, 3900.0],
    "Multinomial": [X[0, 0]],
    "Pad": [X, [1, 2], 1.5, [-1]],
    ("Pad", 13): [X, [0, 0, 1, 2, 0, 1, 0, 1], 1.5],
    "QuantizeLinear": [X, 0.125, 30],
    "RMSNormalization": [X, real(6)],
    "Range": [1.0, 9.0, 2.0],
    "Reshape": [X, [2, -1, 3]],
    "Resize": [X, np.float32([0, 0, 0.25, 0, 1, 1, 0.75, 1.25]), SCALES, None],
    ("Resize", 10): [X, np.float32([1, 1, 0.75, 2.5])],
    "STFT": [real(2, 24, 1), 3, real(8), 8],
    "Scatter": [X, (X > 0).astype(int)[:1, :1, :1, :1], X[:1, :1, :1, :1]],
    "ScatterElements": [X, (X > 0).astype(int), -X],
    "ScatterND": [X, [[1, 1], [0, 3]], X[0, :2]],
    "Slice": [X, [0, -1], [2, 0], [1, 3], [1, -2]],
    "Split": [X, [1, 1]],
    "Squeeze": [X[:1, :, :1], [2]],
    "Tile": [X, [1, 2, 1, 3]],
    ("Tile", 1): [X, 2, 1],
    "TopK": [X, [2]],
    "Trilu": [X, 1],
    "Unsqueeze": [X, [1]],
    "Upsample": [X, SCALES],
}
OPERANDS |= {key: [SIZES, SIZES[::-1]] for key in ["Div", "Mod", "Pow"]}
OPERANDS |= {f"{key}Window": [9] for key in ["Blackman", "Hamming", "Hann"]}
OPERANDS |= {key: [SIZES] for key in ["Acosh", "Log", "Log1p", "Sqrt"]}
OPERANDS |= {key: [X / 4] for key in ["Acos", "Asin", "Atanh"]}

# The values to try, by attribute or by operator and attribute. A required one starts as its first.
# A word is tried in the versions whose text has it.
VALUES = {
    "allowzero": [1],
    "alpha": [2.0],
    "antialias": [1],
    "approximate": ["none", "tanh"],
    "auto_pad": ["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"],
    "axes": [[2], [1, 3]],
    "axis": [1, 0, 3],
    "batch_dims": [1],
    "beta": [0.25, 0.0],
    "bias": [1.0],
    "block_size": [2],
    "blocksize": [2],
    "broadcast": [1],
    "ceil_mode": [1],
    "consumed_inputs": [[0]],
    "coordinate_transformation_mode": [
        "half_pixel",
        "half_pixel_symmetric",
        "pytorch_half_pixel",
        "align_corners",
        "asymmetric",
        "tf_half_pixel_for_nn",
        "tf_crop_and_resize",
    ],
    "count_include_pad": [1],
    "cubic_coeff_a": [-0.5],
    "detect_negative": [0],
    "detect_positive": [0],
    "dilations": [[2, 1]],
    "direction": ["LEFT", "RIGHT"],
    "dtype": [TensorProto.DOUBLE],
    "end": [-1, 9],
    "ends": [[1, 3]],
    "epsilon": [0.5],
    "exclude_outside": [1],
    "exclusive": [1],
    "extrapolation_value": [7.0],
    "fmod": [1],
    "gamma": [2.0],
    "group": [2],
    "height_scale": [1.5],
    "high": [3.0],
    "inverse": [1],
    "is_causal": [1],
    "is_test": [1],
    "k": [2],
    "keep_aspect_ratio_policy": ["stretch", "not_larger", "not_smaller"],
    "keepdims": [0],
    "kernel_shape": [[2, 3]],
    "kv_num_heads": [2],
    "lambd": [1.5],
    "largest": [0],
    "left_window_size": [0, 2],
    "low": [-2.0],
    "max": [1.0],
    "mean": [2.0],
    "min": [-1.0],
    "mode": [
        "DCR",
        "CRD",
        "constant",
        "reflect",
        "edge",
        "wrap",
        "nearest",
        "linear",
        "cubic",
        "bilinear",
    ],
    "momentum": [0.5],
    "nearest_mode": ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"],
    "noop_with_empty_axes": [1],
    "num_groups": [2],
    "num_outputs": [2],
    "onesided": [0, 1],
    "output_datatype": [TensorProto.DOUBLE],
    "output_dtype": [TensorProto.UINT8],
    "output_padding": [[1, 0]],
    "output_shape": [[7, 12], [9, 13]],
    "paddings": [[0, 0, 1, 2, 0, 1, 0, 1]],
    "pads": [[1, 0, 0, 2]],
    "periodic": [0],
    "perm": [[2, 0, 3, 1]],
    "precision": [TensorProto.FLOAT, TensorProto.DOUBLE],
    "q_num_heads": [4],
    "qk_matmul_output_mode": [1, 2, 3],
    "ratio": [0.25],
    "reduction": ["none", "add", "mul", "max", "min", "mean"],
    "reverse": [1],
    "right_window_size": [0, 1],
    "round_mode": ["up", "down", "nearest"],
    "sample_size": [3],
    "saturate": [0],
    "scale": [0.25],
    "scales": [SCALES.tolist()],
    "seed": [5],
    "select_last_index": [1],
    "shape": [[2, -1, 3]],
    "softcap": [1.5],
    "softmax_precision": [TensorProto.FLOAT, TensorProto.DOUBLE],
    "sorted": [1],
    "sparse_value": [
        helper.make_sparse_tensor(*map(numpy_helper.from_array, (C[:2], np.int64([1, 4]))), [2, 3])
    ],
    "spatial": [0],
    "split": [[1, 1]],
    "start": [1, -9],
    "starts": [[0, 1]],
    "stash_type": [TensorProto.FLOAT, TensorProto.DOUBLE],
    "storage_order": [1],
    "strides": [[2, 2]],
    "to": [TensorProto.INT32, TensorProto.FLOAT16, TensorProto.BOOL],
    "training_mode": [1],
    "transA": [1],
    "transB": [1],
    "upper": [0],
    "value": [numpy_helper.from_array(np.int32([3]))],
    "value_float": [1.5],
    "value_floats": [[1.5, 2.0]],
    "value_int": [3],
    "value_ints": [[3, 4]],
    "value_string": [],  # we have no strings
    "value_strings": [],
    "width_scale": [2.0],
    ("DequantizeLinear", "output_dtype"): [TensorProto.FLOAT],
    ("DFT", "axis"): [1, 0, -2],
    ("Multinomial", "dtype"): [TensorProto.INT32],
    ("RandomNormal", "shape"): [[2, 3]],
    ("RandomUniform", "shape"): [[2, 3]],
    ("LayerNormalization", "stash_type"): [TensorProto.FLOAT],
    ("Pad", "pads"): [[0, 0, 1, 2, 0, 1, 0, 1]],
    ("Pad", "value"): [1.5],
    ("Resize", "axes"): [[0, 1, 3, 2]],
    ("Slice", "axes"): [[1, 3]],
    ("Squeeze", "axes"): [[2]],
}

TYPES = {
    f"tensor({TensorProto.DataType.Name(helper.np_dtype_to_tensor_dtype(dtype)).lower()})": dtype
    for dtype in map(np.dtype, NUMPY.values())
}


@dataclass
class Example:
    schema: defs.OpSchema
    operands: list
    attributes: dict
    results: int = 1
    types: dict = field(default_factory=dict)  # for the schema's type variables

    def __str__(self):
        shapes = [None if x is None else np.shape(x) for x in self.operands]
        name = f"{self.schema.name}-{self.schema.since_version}"
        return f"{name} of {shapes} with {self.attributes} {self.types} to {self.results}"

    def given(self, **attributes):
        return replace(self, attributes=self.attributes | attributes)

    def taking(self, first, *operands):
        """With these operands from place `first` on."""
        rest = self.operands[first + len(operands) :]
        return replace(self, operands=[*self.operands[:first], *operands, *rest])

    def array(self, place):
        variable = self.schema.inputs[min(place, len(self.schema.inputs) - 1)].type_str
        allowed = allowed_types(self.schema).get(variable) or [TYPES[variable]]
        if variable not in ("Tind", "T2") or self.schema.name == "QuantizeLinear":
            allowed = sorted(allowed, key=lambda dtype: dtype != "u1")
        usual = min(allowed, key=lambda dtype: (dtype != "f4", dtype != "i8" or len(allowed) > 2))
        dtype, data = self.types.get(variable, usual), np.asarray(self.operands[place])
        return (
            data > 0 if dtype == "?" else (abs(data) if dtype.kind == "u" else data).astype(dtype)
        )

    def parts(self, prefix):
        """The node, and its operands as initializers."""
        names = ["" if x is None else f"{prefix}x{i}" for i, x in enumerate(self.operands)]
        results = [f"{prefix}y{i}" for i in range(self.results)]
        node = helper.make_node(self.schema.name, names, results, **self.attributes)
        return node, [numpy_helper.from_array(self.array(i), n) for i, n in enumerate(names) if n]


def allowed_types(schema):
    return {
        constraint.type_param_str: [
            t for n, t in TYPES.items() if n in constraint.allowed_type_strs
        ]
        for constraint in schema.type_constraints
    }


def values_of(schema, name):
    values = VALUES.get((schema.name, name)) or VALUES[name]
    attribute = schema.attributes[name]
    if attribute.type != defs.OpSchema.AttrType.STRING:
        return values
    if name == "to":
        return [TensorProto.DataType.Name(value) for value in values]
    words = re.findall(r"\w+", attribute.description)
    assert not {*re.findall(rf'{name}\W* is \W*"(\w+)"', attribute.description)} - {*values}
    words = set(words) - ({"bilinear"} if schema.since_version > 1 else set())
    return [word for word in values if word in words]


def plain(schema):
    """With every operand, and the attributes that it needs."""
    name, version = schema.name, schema.since_version
    older = [OPERANDS[name, last] for last in range(version, 99) if (name, last) in OPERANDS]
    usual = [SIZES / 3, [1, 3]] if name.startswith("Reduce") else [X, X[::-1], -X]
    operands = older[0] if older else OPERANDS.get(name, usual)
    variadic = any(x.option == defs.OpSchema.FormalParameterOption.Variadic for x in schema.inputs)
    assert len(operands) >= len(schema.inputs)
    needed = [key for key, attribute in schema.attributes.items() if attribute.required]
    needed += schema.attributes.keys() & {"is_test", "fmod"}
    needed += {"Constant": ["value"], "Reshape": ["shape"] * (version == 1)}.get(name, [])
    needed += ["dtype"] * (name in ("RandomNormalLike", "RandomUniformLike"))
    return Example(
        schema,
        operands if variadic else operands[: len(schema.inputs)],
        {key: values_of(schema, key)[0] for key in needed},
        results=2 if name in ("Split", "TopK") else 1,
    )


def setting(example, name):
    """An example in which the attribute is allowed, and makes a difference."""
    operator, attributes = example.schema.name, example.schema.attributes
    match operator, name:
        case "Constant", _:
            return replace(example, attributes={})
        case _, "axis" if "broadcast" in attributes:
            return example.taking(1, example.operands[1][0, 0, 0, 0]).given(broadcast=1)
        case "Attention", "q_num_heads" | "kv_num_heads":
            packed = real(2, 4, 24), real(2, 4, 12), real(2, 4, 12)
            return example.taking(0, *packed).given(q_num_heads=4, kv_num_heads=2)
        case "Attention", "qk_matmul_output_mode":
            return replace(example.taking(3, real(4, 7), PAST, -PAST), results=4).given(softcap=2.0)
        case "BatchNormalization", "spatial" if example.schema.since_version == 7:
            return example.taking(1, *SIZES, *SIZES[::-1])
        case "BatchNormalization", "training_mode" | "momentum" if "training_mode" in attributes:
            return replace(example, results=3).given(training_mode=1)
        case _, "group":
            return example.taking(1, real(4, 2, 2, 3))
        case "ConvTranspose", "output_padding" | "output_shape" | "auto_pad":
            return example.given(strides=[2, 2])
        case "DFT", "onesided":
            return example.taking(0, X[..., :1] / 4)
        case "Col2Im", _:
            steps = {"strides": 4, "pads": 24, "dilations": 8}[name]
            return example.taking(0, real(2, 12, steps))
        case "MaxUnpool", _:
            return replace(example, operands=[X, np.arange(192).reshape(X.shape)])
        case "GatherND", "batch_dims":
            return example.taking(1, [[1], [3]])
        case "MaxPool", "storage_order":
            return replace(example, results=2)
        case "QuantizeLinear" | "DequantizeLinear", "block_size":
            return example.taking(1, SIZES[:, :2], SIZES[:, 2:])
        case "Resize", "keep_aspect_ratio_policy":
            return example.taking(2, None, [6, 6]).given(axes=[2, 3])
        case "Resize", "antialias" | "cubic_coeff_a" | "exclude_outside":
            return example.taking(2, np.float32([1, 1, 0.5, 0.75])).given(mode="cubic")
        case "Resize", "extrapolation_value":
            return example.given(coordinate_transformation_mode="tf_crop_and_resize")
        case _, "ceil_mode" | "count_include_pad":
            return example.given(strides=[2, 2], pads=[1, 1, 0, 1])
        case ("Split", _) | (_, "noop_with_empty_axes"):
            bare = replace(example, operands=example.operands[:1])
            return bare.given(num_outputs=2) if "num_outputs" in attributes else bare
    return example


def examples(schema):
    """Those whose values are worth comparing."""
    example = plain(schema)
    yield example
    if 0 < schema.min_input < len(schema.inputs) and schema.name not in ("Resize", "Split", "Pad"):
        yield replace(example, operands=example.operands[: schema.min_input])
    if schema.name in ("LayerNormalization", "MaxPool"):
        yield replace(example, results=len(schema.outputs))
    if schema.name == "Attention" and len(schema.inputs) > 6:
        yield example.taking(6, [2, 4]).given(is_causal=1)
    for name in schema.attributes:
        yield from (setting(example, name).given(**{name: v}) for v in values_of(schema, name))


def typed_examples(schema):
    """Each of the operands' type variables, with each type that it allows and we have."""
    example = plain(schema)
    if schema.name == "Attention":  # the manual asks for values of the queries' type
        types = allowed_types(schema)
        yield from (replace(example, types={"T1": t, "T2": t}) for t in types["T1"])
        yield from (replace(example, types={"U": t}) for t in types["U"])
        return
    for variable, types in allowed_types(schema).items():
        if schema.name == "QuantizeLinear" and variable == schema.inputs[1].type_str:
            types = [dtype for dtype in types if dtype != "i4"]  # and for a floating scale
        if variable in {operand.type_str for operand in schema.inputs}:
            yield from (replace(example, types={variable: dtype}) for dtype in types)


def model_of(chosen):
    graph = helper.make_graph([], "examples", [], [])
    for i, example in enumerate(chosen):
        node, initializers = example.parts(f"e{i}")
        graph.node.append(node)
        graph.initializer.extend(initializers)
        graph.output.extend(map(helper.make_empty_tensor_value_info, node.output))
    for node in graph.node:  # or ONNX Runtime would hand back a sparse result
        if node.op_type == "Constant":
            graph.node.append(helper.make_node("Transpose", [f"{node.output[0]}t"], node.output))
            node.output[0] += "t"
    opset = helper.make_opsetid("", chosen[0].schema.since_version)
    return helper.make_model(graph, ir_version=10, opset_imports=[opset])
