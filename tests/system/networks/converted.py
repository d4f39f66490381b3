"""MiniLM after ONNX Runtime's optimisers and quantisers. Each function returns a file's path."""

import functools
import os

import onnx
import onnxruntime
from huggingface_hub import hf_hub_download

from . import FOLDER, published


def kept(convert):
    @functools.wraps(convert)
    def path_of():
        path = FOLDER / f"minilm-{convert.__name__}.onnx"
        if not path.exists():
            FOLDER.mkdir(parents=True, exist_ok=True)
            unfinished = path.with_stem(f"{path.stem}-{os.getpid()}")
            convert(published.minilm(), str(unfinished))
            unfinished.replace(path)
        return path

    return path_of


def dynamically_quantised():
    return hf_hub_download(published.MINILM, "onnx/model_quantized.onnx")


@kept
def extended(source, target):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = target
    onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


@kept
def for_transformers(source, target):
    from onnxruntime.transformers import optimizer

    optimizer.optimize_model(source, "bert", 12, 384, opt_level=0).save_model_to_file(target)


@kept
def in_four_bits(source, target):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    model = onnx.version_converter.convert_version(onnx.load(source), 21)  # the first with int4
    quantiser = MatMulNBitsQuantizer(
        model, block_size=32, op_types_to_quantize=("MatMul", "Gather")
    )
    quantiser.process()
    onnx.save(quantiser.model.model, target)


@kept
def as_bitsandbytes(source, target):
    from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer

    quantiser = MatMulBnb4Quantizer(onnx.load(source), MatMulBnb4Quantizer.NF4, block_size=64)
    quantiser.process()
    onnx.save(quantiser.model.model, target)


def calibrated(source, target, form):
    from onnxruntime import quantization

    class Samples(quantization.CalibrationDataReader):
        left = iter([published.minilm_inputs(["A few words show how large each tensor gets."])])

        def get_next(self):
            return next(self.left, None)

    quantization.quantize_static(
        source,
        target,
        Samples(),
        quantization.QuantFormat[form],
        op_types_to_quantize=["MatMul", "Gather"],
        activation_type=quantization.QuantType.QUInt8,
    )


@kept
def with_quantised_operators(source, target):
    calibrated(source, target, "QOperator")


@kept
def with_quantised_tensors(source, target):
    calibrated(source, target, "QDQ")
