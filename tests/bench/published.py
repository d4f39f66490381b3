"""Published files: MiniLM in int8 beside its f32 file with precision f16, and Piper's speech.

Calls go from host memory to host memory, and their results are checked against ONNX Runtime.
"""

import argparse
import time
from pathlib import Path
from statistics import median

import numpy as np
from huggingface_hub import hf_hub_download

import harness
from networks import distance, print_kernels, published, run_kernels, runtime_session
from timing import awaited_time

FILES = {
    "minilm.onnx": (published.MINILM, "onnx/model.onnx"),
    "minilm-int8.onnx": (published.MINILM, "onnx/model_quantized.onnx"),
    "piper.onnx": published.PIPER,
}
TOKENS = 128
SAMPLES_A_SECOND = 22_050
PHONEMES = range(20, 120)  # in a sentence
WARMING_SENTENCES = 10


def parse_options(words):
    parser = argparse.ArgumentParser(prog="tests/bench published", description=__doc__)
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help=f"of {', '.join(ROWS)}; by default all")
    add("--files", type=Path, help=f"a folder with {', '.join(FILES)}, in place of downloads")
    add("--batches", type=int, nargs="+", default=[1, 32], help="of MiniLM")
    add("--sentences", type=int, default=40, help="new ones, for Piper")
    add("--tune", default="normal", choices=["off", "rapid", "normal"], help="for MiniLM")
    add("--kernels", action="store_true", help="print the kernels, with their times")
    add("--device", help="the daemon's device selector")
    return parser.parse_args(words)


def file(options, name):
    return options.files / name if options.files else hf_hub_download(*FILES[name])


def hot_time(model, inputs):
    harness.heat(model.connection, lambda: model(**inputs))
    return awaited_time(lambda: model(**inputs))


def quantised(daemon, options):
    forms = [("minilm.onnx", "f16", 0.01), ("minilm-int8.onnx", None, 0.1)]
    for batch in options.batches:
        ids = np.random.default_rng(0).integers(1000, 30000, (batch, TOKENS))
        inputs = {"input_ids": ids, "attention_mask": ids**0, "token_type_ids": ids * 0}
        for name, precision, tolerance in forms:
            path = file(options, name)
            [expected] = runtime_session(path).run(None, inputs)
            with daemon.connect() as connection:
                model = connection.load(path, precision=precision)
                untuned = tuned = hot_time(model, inputs)
                kernels = run_kernels(model, inputs)
                if options.tune != "off":
                    tunings = model.tune(inputs=inputs, level=options.tune)
                    tuned = hot_time(model, inputs)
                    if options.kernels:
                        print_kernels(tunings, kernels)
                error = distance(model(**inputs), expected)
            assert error < tolerance, f"{name} is {error:.1e} off"
            times = f"{untuned:,.0f} µs untuned, {tuned:,.0f} tuned"
            print(f"{name}, batch {batch}: {len(kernels)} kernels, {times}, error {error:.1e}")


def sentence(phonemes, noise=1):
    """Letters at random, with the voice's marks at the ends and between them."""
    ids = np.zeros((1, 2 * phonemes + 3), np.int64)
    ids[0, ::2] = 1, *np.random.default_rng(phonemes).integers(14, 39, phonemes), 2
    scales = np.float32([0.667 * noise, 1, 0.8 * noise])
    return {"input": ids, "input_lengths": np.array([ids.size]), "scales": scales}


def speak(model, lengths):
    """For each sentence, the seconds of sound and the seconds that they took."""
    times = []
    for inputs in map(sentence, lengths):
        start = time.perf_counter()
        times.append((model(**inputs).size / SAMPLES_A_SECOND, time.perf_counter() - start))
    return times


def speech(daemon, options):
    path = file(options, "piper.onnx")
    lengths = np.random.default_rng(0).permutation(PHONEMES)
    with daemon.connect() as connection:
        model, start = connection.load(path), time.perf_counter()
        plain = sentence(lengths[0], noise=0)
        actual = model(**plain)
        print(f"Piper's first sentence took {time.perf_counter() - start:.1f} s")
        error = distance(actual, runtime_session(path).run(None, plain)[0])
        assert error < 1e-2, f"Piper is {error:.1e} off"
        for length in lengths[:WARMING_SENTENCES]:
            model(**sentence(length))
        harness.await_builds(daemon)

        before = connection.status()
        spoken, spent = zip(*speak(model, lengths[WARMING_SENTENCES:][: options.sentences]))
        after = connection.status()
    speeds = np.divide(spoken, spent)
    print(
        f"{len(spent)} new sentences, of {median(spoken):.1f} s in {median(spent) * 1e3:.1f} ms:",
        f"{median(speeds):,.0f}× real time in the median, {sum(spoken) / sum(spent):,.0f}× in all,",
        f"{min(speeds):,.0f}× at worst; error {error:.1e};",
        {key: after[key] - before[key] for key in ("plans", "compiles", "foreground_compiles")},
    )


ROWS = {"int8": quantised, "piper": speech}


def main(words):
    options = parse_options(words)
    harness.use_build()
    for name in options.rows or ROWS:
        with harness.Daemon(device=options.device) as daemon:
            print(daemon.status()["device"])
            ROWS[name](daemon, options)
