"""Language models pick the tokens that their references do, alone and in a crowd."""

import numpy as np
import pytest

from networks import llama, runtime_session

pytestmark = [pytest.mark.unsanitized, pytest.mark.lengthy, pytest.mark.deadline(1800)]
TINY = llama.SIZES["tiny"]


@pytest.mark.parametrize(
    "dtype, bits, tolerance", [("f4", None, 1e-5), ("f2", None, 1e-2), ("f2", 4, 1e-2)]
)
def test_a_small_llama_follows_onnx_runtime(connection, tmp_path, dtype, bits, tolerance):
    path = llama.export(tmp_path, TINY, dtype, bits)
    model, session = connection.load(path), runtime_session(path)
    state, pasts, length = model.state(), llama.pasts(TINY, 0, dtype), 0
    for tokens in [3, 14, 15, 92, 65], [35], [89], [79, 32, 38], [4]:
        inputs = llama.inputs(tokens, length)
        expected, *presents = session.run(None, inputs | pasts)
        pasts, length = dict(zip(pasts, presents)), length + len(tokens)
        logits = model.run(inputs, state=state)["logits"]
        np.testing.assert_allclose(logits, expected, 0, tolerance * np.abs(expected).max())
    for name, past in pasts.items():
        np.testing.assert_allclose(state[name], past, 0, tolerance * np.abs(past).max())
