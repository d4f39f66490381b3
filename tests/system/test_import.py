"""Array files and workload files as other programs save them, read through `gpufusectl import`."""

import io
import json

import ml_dtypes
import numpy as np
import pytest
from numpy.lib import format as npy
from numpy.testing import assert_array_equal
from PIL import Image, ImageOps
from safetensors import deserialize
from safetensors.numpy import load_file, save_file

from reference.values import NAMES

VALUES = np.random.default_rng(0).integers(0, 100, (3, 4, 5))


def workload_of(constants):
    return {"version": 1, "constants": constants, "ops": [], "outputs": []}


@pytest.fixture
def read(ctl, tmp_path):
    """The arrays in some files, by way of a workload's constants; or, with status=1, the error."""

    def run(files, status=0):
        constants = [{"name": name, "file": file} for name, file in files.items()]
        (tmp_path / "in.json").write_text(json.dumps(workload_of(constants)))
        done = ctl("import", tmp_path / "in.json", "-o", tmp_path / "out.json", status=status)
        return done.stderr if status else load_file(tmp_path / "out.json.safetensors")

    return run


def test_npy_in_every_type_order_and_version(read, tmp_path):
    arrays = {}
    for dtype in NAMES.keys() - {np.dtype(ml_dtypes.bfloat16)}:
        for endianness in "<>":
            for order in "CF":
                name = f"{dtype}-{endianness == '<'}-{order}"
                arrays[name] = VALUES.astype(dtype.newbyteorder(endianness), order)
    arrays |= {"scalar": np.array(2.5), "empty": np.zeros((3, 0)), "deep": np.ones((2,) * 8)}
    for index, (name, array) in enumerate(arrays.items()):
        with open(tmp_path / name, "wb") as file:
            npy.write_array(file, array, version=(index % 3 + 1, 0))
    found = read({name: name for name in arrays})
    for name, array in arrays.items():
        assert_array_equal(found[name], array.astype(array.dtype.newbyteorder("=")), strict=True)


def test_bf16_as_ml_dtypes_saves_it(read, tmp_path):
    array = VALUES.astype(ml_dtypes.bfloat16)
    np.save(tmp_path / "w.npy", array)
    read({"w": "w.npy"})
    [(_, saved)] = deserialize((tmp_path / "out.json.safetensors").read_bytes())
    assert (saved["dtype"], bytes(saved["data"])) == ("BF16", array.tobytes())


def test_safetensors_by_name(read, tmp_path):
    arrays = {"a.weight": VALUES.astype("f2"), "b": VALUES > 50, "größe": np.array(7), "c": VALUES}
    save_file(arrays, tmp_path / "w.safetensors", metadata={"format": "pt"})
    del arrays["c"]
    found = read(dict.fromkeys(arrays, "w.safetensors"))
    assert found.keys() == arrays.keys()
    for name, array in arrays.items():
        assert_array_equal(found[name], array, strict=True)
    assert 'no tensor "d"' in read({"d": "w.safetensors"}, status=1)


@pytest.mark.parametrize(
    ("mode", "seen_as"), [("L", "L"), ("P", "RGB"), ("RGBA", "RGBA"), ("1", "L"), ("LA", "LA")]
)
def test_png(read, tmp_path, mode, seen_as):
    picture = Image.fromarray(VALUES[..., :3].astype("u1")).convert(mode)
    picture.save(tmp_path / "p.png")
    assert_array_equal(read({"p": "p.png"})["p"], np.atleast_3d(picture.convert(seen_as)))


@pytest.mark.parametrize("progressive", [False, True])
def test_jpeg(read, tmp_path, progressive):
    ramp = np.mgrid[:40, :50, :3].sum(0).astype("u1") * 2
    Image.fromarray(ramp).save(tmp_path / "p.jpg", progressive=progressive)
    difference = read({"p": "p.jpg"})["p"].astype(int) - Image.open(tmp_path / "p.jpg")
    assert abs(difference).max() <= 2


def test_a_png_keeps_its_16_bits(read, tmp_path):
    deep = (VALUES[0] * 601).astype("u2")
    Image.fromarray(deep).save(tmp_path / "p.png")
    assert_array_equal(read({"p": "p.png"})["p"], deep[..., None], strict=True)


@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_pictures_are_upright(read, tmp_path, suffix):
    rows, columns, channels = np.mgrid[:24, :40, :3]
    picture = Image.fromarray((rows * 5 + columns * 3 + channels * 5).astype("u1"))
    files = {f"p{number}": f"{number}.{suffix}" for number in range(10)}
    for number, name in enumerate(files.values()):
        exif = Image.Exif()
        exif[0x0112] = number
        picture.save(tmp_path / name, exif=exif)
    for key, found in read(files).items():
        expected = np.asarray(ImageOps.exif_transpose(Image.open(tmp_path / files[key])))
        assert found.shape == expected.shape and abs(found.astype(int) - expected).max() <= 3


def npy_bytes(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "text"),
    [
        (npy_bytes(VALUES)[:-1], "need 480"),
        (npy_bytes(VALUES.astype(complex)), "'c16'"),
        (npy_bytes(np.array([None])), "'O'"),
        (npy_bytes(np.ones((1,) * 9)), "more than 8 axes"),
        (b"\x89PNG\r\n", "cannot decode the picture"),
        (b"1,2,3\n", "expected an NPY, PNG or JPEG file"),
    ],
    ids=["cut", "complex", "objects", "rank", "picture", "text"],
)
def test_bad_files_are_named(read, tmp_path, content, text):
    (tmp_path / "bad.npy").write_bytes(content)
    message = read({"w": "bad.npy"}, status=1)
    assert text in message and 'constant "w"' in message and "bad.npy" in message


def test_large_constants_leave_the_message(ctl, tmp_path):
    large = {"name": "large", "dtype": "f32", "shape": [20_000], "data": list(range(20_000))}
    small = {"name": "small", "dtype": "f32", "shape": [2], "data": [0.1, "-inf"]}
    text = json.dumps(workload_of([large, small]), indent=1).replace("\n", "\r\n")
    (tmp_path / "in.json").write_text(text, "utf-8-sig")
    ctl("import", "in.json", "-o", "between.msgpack", cwd=tmp_path)
    ctl("import", "between.msgpack", "-o", "out.json", cwd=tmp_path)
    del large["data"]
    expected = workload_of([large | {"file": "out.json.safetensors"}, small])
    assert json.loads((tmp_path / "out.json").read_text()) == expected
    assert_array_equal(load_file(tmp_path / "out.json.safetensors")["large"], np.arange(20_000))


@pytest.mark.parametrize(
    ("content", "text"),
    [
        (b'{"version": 1,\n "ops": [],}', "line 2"),
        (b'{"ops": [], "ops": []}', "duplicate"),
        ('{"version": 1}'.encode("utf-16"), "UTF-8"),
        (b"[" * 100_000, "depth"),
        (b"[]", "a workload is a map"),
    ],
    ids=["comma", "duplicate", "utf-16", "deep", "list"],
)
def test_bad_json_is_placed(ctl, tmp_path, content, text):
    (tmp_path / "in.json").write_bytes(content)
    assert text in ctl("import", "in.json", "-o", "out.json", cwd=tmp_path, status=1).stderr
