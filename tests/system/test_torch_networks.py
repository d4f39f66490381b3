"""Whole networks through torch.compile. On a CPU, the reference stands in for the daemon's kernels
unless the run is `--lengthy`."""

import pytest

torch = pytest.importorskip("torch")

from torch.utils._pytree import tree_leaves

from gpufuse.torch import backend
from pytorch.networks import NETWORKS, TEXT, enliven
from pytorch.stand_ins import recording

pytestmark = [
    pytest.mark.unsanitized,
    pytest.mark.deadline(900),
    pytest.mark.usefixtures("inference"),
]


@pytest.fixture
def in_numpy(daemon, pytestconfig):
    return not (daemon.on_gpu or pytestconfig.getoption("--lengthy"))


def assert_agree(actual, expected):
    pairs = list(zip(tree_leaves(actual), tree_leaves(expected), strict=True))
    assert pairs
    for ours, theirs in pairs:
        assert ours.stride() == theirs.stride()
        torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-4 * theirs.abs().max().item())


@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_is_one_job_and_agrees_with_eager(name, daemon, in_numpy):
    pytest.importorskip(name.split("-")[0])
    network, arguments, keywords = NETWORKS[name]()
    compiled = torch.compile(enliven(network), backend=backend)
    with recording(daemon, in_numpy) as record:
        assert_agree(compiled(*arguments, **keywords), network(*arguments, **keywords))
    assert record.jobs == 1


def test_torchvisions_own_operators(daemon):
    ops = pytest.importorskip("torchvision.ops")

    def function(x, boxes, weights, offsets, mask):
        return (
            ops.roi_align(x, boxes, (3, 2), 0.5),
            ops.roi_align(x, boxes, 2, sampling_ratio=2, aligned=True),
            ops.deform_conv2d(x, offsets, weights, stride=(2, 1), padding=(1, 0)),
            ops.deform_conv2d(x, offsets, weights, x[0, 0, 0, :6], (2, 1), (1, 0), mask=mask),
        )

    boxes = torch.tensor([[1, -1, 0.5, 6, 9], [0, 2, 2, 2.5, 2.2]])
    shapes = (6, 2, 3, 2), (2, 24, 4, 7), (2, 12, 4, 7)
    arguments = torch.randn(2, 4, 8, 8), boxes, *map(torch.randn, shapes)
    with recording(daemon, in_numpy=False) as record:
        assert_agree(torch.compile(function, backend=backend)(*arguments), function(*arguments))
    assert record.jobs == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_grouped_product_of_few_rows_and_many(daemon, dynamic):
    function, matrices = torch.nn.functional.grouped_mm, torch.randn(3, 16, 8).bfloat16().mT
    ours = torch.compile(function, backend=backend, dynamic=dynamic)
    runs = [2, 2, 7], [0, 7, 7], [17, 34, 48], [0, 0, 48], [47, 48, 48], [1, 26, 75]
    with recording(daemon, in_numpy=False) as record:
        for ends in runs:
            x, offs = torch.randn(ends[-1], 8).bfloat16(), torch.tensor(ends, dtype=torch.int32)
            expected = function(x, matrices, offs=offs)
            torch.testing.assert_close(ours(x, matrices, offs=offs), expected)
    assert record.jobs == len(runs)
    assert "GroupedMatMul" not in str(record.workloads[-1])


def test_one_workload_serves_every_batch_and_length(daemon):
    transformers = pytest.importorskip("transformers")
    sizes = transformers.BertConfig(**TEXT | {"num_hidden_layers": 1})
    network = enliven(transformers.BertModel(sizes))
    compiled = torch.compile(network, backend=backend, dynamic=True)
    with recording(daemon, in_numpy=False) as record:
        for shape in (3, 9), (3, 11), (5, 13):
            tokens, mask = torch.randint(100, shape), torch.ones(shape, dtype=torch.int64)
            mask[1, 5:] = 0
            assert_agree(compiled(tokens, mask), network(tokens, mask))
    assert (len(record.workloads), record.jobs) == (1, 3)


def test_sentence_transformers_encode(daemon, in_numpy, tmp_path):
    library = pytest.importorskip("sentence_transformers")
    import transformers

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "one", "shared", "device", "for", "all"]
    tokenizer = transformers.BertTokenizer({word: at for at, word in enumerate(words)})
    tokenizer.save_pretrained(tmp_path)
    enliven(transformers.BertModel(transformers.BertConfig(**TEXT))).save_pretrained(tmp_path)
    model = library.SentenceTransformer(str(tmp_path), device="cpu", local_files_only=True)
    batches = [["one device", "one shared device for all"], ["for all", "all", "one for all"]]
    expected = [model.encode(batch, convert_to_tensor=True) for batch in batches]
    model.compile(backend=backend)
    with recording(daemon, in_numpy) as record:
        assert_agree([model.encode(batch, convert_to_tensor=True) for batch in batches], expected)
    assert record.jobs >= len(batches)
