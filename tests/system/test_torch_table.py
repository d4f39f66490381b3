"""Each row of the back end's table, against PyTorch on the operator samples that it ships.

The daemon plans every workload, but most are computed by the NumPy reference, with no kernel.
GPUFUSE_TORCH_SAMPLES is the most samples for each operator and type.
"""

import os
import random
import warnings
from operator import attrgetter

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("expecttest")

from torch._dispatch.python import enable_python_dispatcher
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from gpufuse.torch import FallbackWarning
from gpufuse.torch.compiler import offload
from gpufuse.torch.decompositions import decompositions
from gpufuse.torch.piece import Options
from gpufuse.torch.table import COMPLEX_TABLE, TABLE
from pytorch.stand_ins import recording

pytestmark = pytest.mark.unsanitized

MOST_SAMPLES = int(os.environ.get("GPUFUSE_TORCH_SAMPLES", 8))
TYPES = torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.bool
TOLERANCES = {torch.complex64: 1e-4, torch.complex128: 1e-7}
TOLERANCES |= {torch.bfloat16: 3e-2, torch.float16: 4e-3, torch.float32: 1e-4, torch.float64: 1e-7}

# Where PyTorch keeps a row's samples, if not under the operator's own name.
SAMPLED_AS = {
    "__lshift__": "bitwise_left_shift",
    "__rshift__": "bitwise_right_shift",
    "_embedding_bag": "embedding_bag",
    "_embedding_bag_forward_only": "embedding_bag",
    "_grouped_mm": "",
    "_log_softmax": "log_softmax",
    "_native_batch_norm_legit_no_training": "batch_norm",
    "_scaled_dot_product_flash_attention_for_cpu": "scaled_dot_product_attention",
    "_softmax": "softmax",
    "_to_copy": "to float long bool bfloat16",
    "_unsafe_view": "view",
    "_upsample_bicubic2d_aa": "",
    "alias": "alias_copy",
    "convert_element_type": "float",
    "convolution": "conv1d conv2d conv3d conv_transpose1d conv_transpose2d",
    "copy": "select_scatter",
    "empty": "",
    "empty_permuted": "",
    "grid_sampler_2d": "grid_sample",
    "grid_sampler_3d": "grid_sample",
    "index": "__getitem__",
    "iota": "arange",
    "lift_fresh_copy": "clone",
    "max_pool2d_with_indices": "max_pool2d",
    "max_pool3d_with_indices": "max_pool3d",
    "mkldnn_rnn_layer": "",
    "native_group_norm": "group_norm",
    "native_layer_norm": "layer_norm",
}
DECOMPOSED = """adaptive_avg_pool2d bilinear bucketize cdist diagonal elu histc index_reduce
    interpolate masked_scatter pad searchsorted split_with_sizes unfold var_mean vector_norm"""
# Variants that we refuse, that are CUDA's, or that mutate, which only torch.compile would undo.
LEFT_OUT = "partial_views", "complex", "decimals", "without_cudnn", "circular"
# Other libraries' operators have no samples, and are tested in test_torch_networks.py.
ROWS = [attrgetter(name)(torch.ops) for name in TABLE if name.startswith(("aten.", "prims."))]
OPERATORS = {operator.overloadpacket.__name__ for operator in ROWS}
NAMES = {name for each in OPERATORS for name in SAMPLED_AS.get(each, each).split()}
NAMES |= set(DECOMPOSED.split())
INFOS = {
    info.full_name: info
    for info in op_db
    if info.name.removeprefix("nn.functional.").removeprefix("linalg.") in NAMES
    and not info.variant_test_name.startswith(LEFT_OUT)
}


def drawn(info, dtype, most):
    torch.manual_seed(0)
    samples = list(info.sample_inputs("cpu", dtype))
    return random.Random(0).sample(samples, min(most, len(samples)))


def check(function, arguments, keywords):
    """Says whether the back end took all of it."""
    leaves, layout = tree_flatten((arguments, keywords))
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]

    def flat(*given):
        rest = iter(given)
        filled = [next(rest) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        positional, named = tree_unflatten(filled, layout)
        return tree_leaves(function(*positional, **named))

    try:
        with enable_python_dispatcher():
            traced = make_fx(flat, decompositions(), "fake", _allow_non_fake_inputs=True)(*tensors)
    except (RuntimeError, NotImplementedError):  # PyTorch cannot trace it, so we would never see it
        return False
    with warnings.catch_warnings(record=True, action="always") as caught:
        compiled = offload(traced, set(), Options())
    refused = any(each.category is FallbackWarning for each in caught)
    with warnings.catch_warnings(action="error", category=FallbackWarning):
        results = compiled(*tensors)
    for ours, theirs in zip(results, flat(*tensors), strict=True):
        if isinstance(theirs, torch.Tensor):
            error = TOLERANCES.get(theirs.dtype, 0)
            size = theirs.nan_to_num(0, 0, 0).abs().max().item() if error and theirs.numel() else 0
            torch.testing.assert_close(
                ours, theirs, rtol=error, atol=error * min(size, 10), equal_nan=True
            )
    return not refused


def viewed(function):
    """A copy follows, since a view alone is left to PyTorch."""
    return lambda *given, **named: [x.clone() for x in tree_leaves(function(*given, **named))]


def is_well_defined(info, sample):
    """Ties are in no promised order, and the reference sorts nothing that is empty."""
    if info.name in ("sort", "topk"):
        count = sample.input.numel()
        return count and (sample.input.unique().numel() == count or sample.kwargs.get("stable"))
    if info.name.endswith("interpolate"):  # of bytes, PyTorch's decomposition is not what it runs
        return sample.input.is_floating_point()
    if info.name.endswith("grid_sample"):  # PyTorch may work out the places in the half type
        return sample.input.dtype == torch.float32
    return not sample.kwargs.get("dropout_p")


def check_samples(info, dtype, most):
    taken = 0
    for sample in drawn(info, dtype, most):
        if is_well_defined(info, sample):
            try:
                taken += check(viewed(info.op), (sample.input, *sample.args), sample.kwargs)
            except Exception as failure:
                failure.add_note(f"{dtype}: {sample.summary()}")
                raise
    return taken


def test_every_row_has_samples():
    found = {info.name.rpartition(".")[2] for info in INFOS.values()}
    assert found == NAMES


@pytest.mark.parametrize("name", INFOS)
def test_samples_agree_in_numpy(name, daemon):
    info, taken = INFOS[name], 0
    # The reference takes GridSample from ONNX's evaluator, whose cubic border is not PyTorch's.
    with recording(daemon, in_numpy="grid_sample" not in name) as record:
        for at, dtype in enumerate(each for each in TYPES if info.supports_dtype(each, "cpu")):
            taken += check_samples(info, dtype, MOST_SAMPLES // 4 if at else MOST_SAMPLES)
    assert taken and record.jobs


@pytest.mark.parametrize("name", ["add", "scatter_add", "log1p", "nn.functional.conv2d", "var"])
def test_samples_agree_on_the_device(name, daemon):
    with recording(daemon, in_numpy=False) as record:
        assert check_samples(INFOS[name], torch.float32, 2) and record.jobs


COMPLEX_NAMES = {name.split(".")[1] for name in COMPLEX_TABLE} | {"conj", "real", "imag"}
COMPLEX_INFOS = {
    info.full_name: info
    for info in op_db
    if (info.name in COMPLEX_NAMES or (info.name.startswith("fft.") and "shift" not in info.name))
    and "rounding" not in info.full_name.replace("no_rounding", "")
}


@pytest.mark.parametrize("name", COMPLEX_INFOS)
def test_complex_samples_agree_in_numpy(name, daemon):
    info = COMPLEX_INFOS[name]
    dtype = torch.complex64 if info.supports_dtype(torch.complex64, "cpu") else torch.float32
    with recording(daemon, in_numpy=True):
        assert check_samples(info, dtype, MOST_SAMPLES) or name.startswith("div")


SCALAR_ROWS = [row for row in ROWS if "Scalar" in row._overloadname and "fill" not in str(row)]


@pytest.mark.parametrize("row", SCALAR_ROWS, ids=str)
def test_a_number_is_promoted_as_in_pytorch(row, daemon):
    """The samples have tensors where these rows have numbers."""
    cases = [(torch.int32, 3), (torch.uint8, 200), (torch.bool, 2)]
    if "bitwise" not in str(row) and "shift" not in str(row):
        cases += [(torch.int32, 2.5), (torch.bfloat16, -0.3), (torch.float16, 1.1)]
    number_first = str(row._schema.arguments[0].type) == "number"
    keywords = {"rounding_mode": "floor"} if "mode" in str(row) else {}
    with recording(daemon, in_numpy=True):
        for dtype, number in cases[: 2 if "sub" in str(row) or "shift" in str(row) else None]:
            x = torch.tensor([1, 2, 3, 5]).to(dtype)
            assert check(row, (number, x) if number_first else (x, number), keywords)
