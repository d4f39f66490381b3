"""gpufusectl reads what np.savez writes, and writes what np.load reads."""

import json
import zipfile

import numpy as np
import pytest
from numpy.testing import assert_array_equal

X = np.arange(6, dtype="f4").reshape(2, 3)
W = np.float32([10, 20, 30])
WORKLOAD = {
    "version": 1,
    "inputs": [{"name": "x", "dtype": "f32", "shape": ["rows", 3]}],
    "constants": [{"name": "w", "dtype": "f32", "shape": [3]}],
    "ops": [
        {"op": "Add", "in": ["x", "w"], "out": ["sum"]},
        {"op": "Less", "in": ["x", "w"], "out": ["a/é"]},
    ],
    "outputs": ["sum", "a/é"],
}


@pytest.fixture
def submit(daemon, tmp_path):
    (tmp_path / "w.json").write_text(json.dumps(WORKLOAD))
    return lambda *words, status=0: daemon.ctl(
        "submit", "w.json", *words, cwd=tmp_path, status=status
    )


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("x", [X, np.asfortranarray(X), X.astype(">f4"), X[:0]])
def test_one_file_in_and_one_out(submit, tmp_path, save, x):
    save(tmp_path / "in.npz", other=np.array(["text"]), w=W, x=x)
    (tmp_path / "out.npz").write_text("an earlier file")
    submit("-i", "in.npz", "-o", "out.npz")
    with np.load(tmp_path / "out.npz") as out:
        assert out.files == ["sum", "a/é"]
        assert_array_equal(out["sum"], x + W, strict=True)
        assert_array_equal(out["a/é"], x < W, strict=True)


def test_by_name(submit, tmp_path):
    np.savez(tmp_path / "in.npz", w=W, x=X)
    np.savez(tmp_path / "unnamed.npz", -X)
    inputs = ["-i", "in.npz", "-i", "x=unnamed.npz"]
    submit(*inputs, "--output", "sum=both.npz", "--output", "a/é=both.npz")
    submit(*inputs, "--output", "sum=one.npz")
    with np.load(tmp_path / "both.npz") as both, np.load(tmp_path / "one.npz") as one:
        assert (both.files, one.files) == (["sum", "a/é"], ["sum"])
        assert_array_equal(one["sum"], W - X)


def test_the_layout_of_large_files(submit, tmp_path, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 4)
    np.savez(tmp_path / "in.npz", w=W, x=X)
    assert "= 10 21 32 13 24 35" in submit("-i", "in.npz").stdout


def test_bad_files_are_named(submit, tmp_path):
    def refusal(*words):
        return submit("-i", "w=good.npz", *words, status=1).stderr

    np.savez(tmp_path / "good.npz", w=W, x=X)
    good, bad = (tmp_path / "good.npz").read_bytes(), tmp_path / "bad.npz"
    bad.write_bytes(good[:-30])
    assert "bad.npz cannot be opened as an NPZ file" in refusal("-i", "x=bad.npz")
    bad.write_bytes(good.replace(X.tobytes(), (X + 1).tobytes()))
    assert "bad.npz: it is damaged: CRC error" in refusal("-i", "x=bad.npz")
    np.savez(bad, y=X)
    assert 'no array "x" (it has 1; the first is "y.npy")' in refusal("-i", "x=bad.npz")
    assert 'input "x" (f32 [rows, 3]) is missing' in refusal("-i", "bad.npz")
    np.savez(bad, x=np.array([None]))
    assert "its elements have the type 'O'" in refusal("-i", "x=bad.npz")
    with zipfile.ZipFile(bad, "w") as archive:
        archive.writestr("x.npy", "text")
    assert 'its "x" is not an NPY file' in refusal("-i", "x=bad.npz")
    with zipfile.ZipFile(bad, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", "text")
        archive.filelist[0].file_size = 1 << 50
    assert "claims more bytes" in refusal("-i", "x=bad.npz")
    assert "cannot write none/out.npz" in refusal("-i", "good.npz", "-o", "none/out.npz")
