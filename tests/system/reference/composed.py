"""Operators that the compiler composes of others. ONNX's own evaluator computes them, in f64. It
cannot follow an interval, so a result is unknown unless the operands are exact and finite."""

from functools import partial

import numpy as np

from .values import FLOATS, NAMES, NUMPY, Value, epsilon

NAMED = (
    "GeGLU SwiGLU DynamicQuantizeLinear Pack Unpack CenterCropPad CumProd LogCumSumExp "
    "LpNormalization MeanVarianceNormalization LRN OneHot EyeLike Hardmax RotaryEmbedding "
    "NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss TensorScatter ReverseSequence Einsum "
    "CausalConvWithState MatMulInteger GroupedMatMul Det LpPool ConvInteger DeformConv "
    "GlobalLpPool GridSample AffineGrid RoiAlign RNN GRU LSTM"
)
PRODUCTS = "Einsum", "DeformConv", "RNN", "GRU", "LSTM"
RESULTS = {"DynamicQuantizeLinear": 3, "SoftmaxCrossEntropyLoss": 2, "CausalConvWithState": 2}
RESULTS |= {"RNN": 2, "GRU": 2, "LSTM": 2}


def by_evaluator(operator, *operands, **attributes):
    from onnx import helper  # slow to import, and few tests need it
    from onnx.reference import ReferenceEvaluator

    dtype = attributes.get("dtype") or operands[2 * (operator == "OneHot")].dtype
    for key in attributes.keys() & {"dtype", "output_type"}:
        attributes[key] = helper.np_dtype_to_tensor_dtype(NUMPY[attributes[key]])
    names = [f"x{i}" if x else "" for i, x in enumerate(operands)]
    results = [f"y{i}" for i in range(RESULTS.get(operator, 1))]
    arrays = {name: x.data for name, x in zip(names, operands) if x}
    if operator == "DynamicQuantizeLinear":  # which way a level rounds depends on f32
        arrays["x0"] = arrays["x0"].astype("f4")
    node = helper.make_node(operator, names, results, **attributes)
    unknown = any(not x.exact or x.unknown.any() for x in operands if x)
    unknown |= not all(np.isfinite(array).all() for array in arrays.values())

    def value(data):
        data = np.asarray(data)
        if NAMES[data.dtype] not in FLOATS:
            return Value.exactly(data, unknown=unknown)
        slack = 64 * epsilon("f32") + 2 * epsilon(dtype)  # it takes some steps in f32
        radius = slack * (1 + np.abs(data[np.isfinite(data)]).max(initial=0))
        return Value.around(dtype, data.astype(float), radius, np.full(data.shape, unknown))

    try:
        return tuple(map(value, ReferenceEvaluator(node).run(None, arrays)))
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"the evaluator refuses {operator}") from error


OPERATORS = {name: partial(by_evaluator, name) for name in NAMED.split()}
