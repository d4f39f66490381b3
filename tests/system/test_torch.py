"""torch.compile(backend="gpufuse") keeps PyTorch's meaning, and outlives forks and daemons."""

import gc
import multiprocessing
import tomllib
from concurrent.futures import ThreadPoolExecutor

import pytest

torch = pytest.importorskip("torch")

from torch import nn
from torch.nn.functional import scaled_dot_product_attention as attention
from torch.testing import assert_close

import harness
from gpufuse.torch import FallbackWarning, backend
from gpufuse.torch.line import line_to
from machine import Machine
from pytorch.stand_ins import recording

pytestmark = [pytest.mark.unsanitized, pytest.mark.usefixtures("inference")]


@pytest.fixture
def record(daemon):
    with recording(daemon, in_numpy=False) as record:
        yield record


@pytest.fixture
def in_numpy(daemon):
    with recording(daemon, in_numpy=True) as record:
        yield record


@pytest.fixture
def own_daemon(start_daemon):
    daemon = start_daemon()
    yield daemon
    if connection := line_to(str(daemon.socket)).connection:
        connection.close()


def compiled(function, dynamic=None, **options):
    return torch.compile(function, backend=backend, dynamic=dynamic, options=options or None)


def layer(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(64, 8), nn.ReLU())


X = torch.linspace(-1, 1, 128).view(2, 64)


@pytest.mark.parametrize("project", [".", "client/python"])
def test_the_entry_point_names_the_back_end(project):
    settings = tomllib.loads((harness.ROOT / project / "pyproject.toml").read_text())
    points = settings["project"]["entry-points"]["torch_dynamo_backends"]
    assert points == {"gpufuse": f"gpufuse.torch:{backend.__name__}"}


def test_it_is_found_by_name_and_starts_a_daemon(tmp_path):
    (metadata := tmp_path / "gpufuse-0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: gpufuse\nVersion: 0\n")
    points = "[torch_dynamo_backends]\ngpufuse = gpufuse.torch:backend"
    (metadata / "entry_points.txt").write_text(points)
    program = f"""
import sys, gpufuse
assert "torch" not in sys.modules
sys.path.append({str(tmp_path)!r})
import torch
print(torch.compile(lambda x: 2 * x + 1, backend="gpufuse")(torch.arange(3.0)).tolist())
print(gpufuse.connect().status()["jobs"])
"""
    with Machine() as machine:
        assert machine.python(program, timeout=280).stdout.splitlines() == ["[1.0, 3.0, 5.0]", "1"]


def test_what_we_lack_runs_in_pytorch_with_one_warning(in_numpy):
    def function(x):
        y = torch.lgamma((x * 2).exp().t()).flatten()
        return torch.digamma(y.abs() + 1) + torch.lgamma(x + 3).sum() / y.shape[0]

    ours = compiled(function, dynamic=True)
    with pytest.warns(FallbackWarning, match="lgamma.*no such operator.*digamma") as caught:
        for x in torch.rand(3, 4), torch.rand(5, 7):
            assert_close(ours(x), function(x))
    assert sum(each.category is FallbackWarning for each in caught) == 1
    assert (len(in_numpy.workloads), in_numpy.jobs) == (3, 6)


def test_sizes_that_depend_on_data_are_left_to_pytorch(in_numpy):
    def function(x):
        return (x * 2)[x > 0].sum() + x

    captured = torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
    with captured, pytest.warns(FallbackWarning, match="depends on data"):
        assert_close(compiled(function)(X), function(X))


def test_gradients_are_pytorchs(record):
    ours, theirs = layer(), layer()
    with torch.enable_grad(), pytest.warns(FallbackWarning, match="gradients"):
        compiled(ours)(X).sum().backward()
        theirs(X).sum().backward()
    assert_close(ours[0].weight.grad, theirs[0].weight.grad)
    assert record.jobs == 0


def test_a_bad_index_raises_pytorchs_error(record):
    table = nn.Embedding(5, 4)
    ours = compiled(table)
    for index in 5, -1:
        with pytest.raises(IndexError):
            ours(torch.tensor([0, index]))
    assert_close(ours(torch.tensor([0, 4])), table.weight[[0, 4]])


def test_views_keep_their_strides_and_aliases(in_numpy):
    def function(x):
        y = x.permute(2, 0, 1) + 1
        return y, y[1:, ::2], y[0].expand(2, -1, -1), x[1], y.clone(), y[1:, ::2] * 2

    x = torch.randn(6, 4, 5)[::2]
    results = compiled(function)(x)
    assert_close(results, function(x), check_stride=True)
    bases = [result.untyped_storage().data_ptr() for result in results]
    assert bases[0] == bases[1] == bases[2] != bases[4]
    assert bases[3] == x.untyped_storage().data_ptr()
    assert in_numpy.jobs == 1


def test_channels_last_stays_so(in_numpy):
    network = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
    x = torch.randn(2, 3, 6, 7).to(memory_format=torch.channels_last)
    assert_close(compiled(network)(x), network(x), check_stride=True)


def test_arguments_and_buffers_are_mutated(in_numpy):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.total = nn.Buffer(torch.zeros(4))

        def forward(self, x):
            x[1:, ::2] *= 2
            x[0] = 7
            self.total.add_(nn.functional.pad(x[:, :2], (1, 1), "circular").sum(0))
            return self.total * 2

    ours, theirs, x = compiled(Counter()), Counter(), torch.randn(3, 4)
    copy = x.clone()
    for _ in range(3):
        assert_close((ours(x), x, ours.total), (theirs(copy), copy, theirs.total))
    assert len(in_numpy.workloads) == 1


def test_autocast_and_bf16(record):
    network = layer()
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(compiled(network)(X), network(X), atol=1e-2, rtol=1e-2)
    network, x = network.bfloat16(), X.bfloat16()
    assert_close(compiled(network)(x), network(x), atol=1e-2, rtol=1e-2)
    assert record.jobs == 2


def test_sizes_and_integers_vary_in_one_workload(in_numpy):
    def function(x, count, shift):
        steps = torch.arange(count)[:, None] + shift // 2
        return x.flatten()[1 : x.shape[1] // 2].sum() * steps / x.shape[0] ** 0.5

    ours = compiled(function, dynamic=True)
    for arguments in (torch.randn(3, 8), 5, -3), (torch.randn(6, 11), 9, 7):
        assert_close(ours(*arguments), function(*arguments))
    assert len(in_numpy.workloads) == 1


def test_a_scalar_is_not_rounded_to_a_half_type(record):
    def function(x, scale, count):
        return x * scale, x / scale, x * count

    arguments = (X / 8).half(), torch.tensor(1e5), 70_000
    assert_close(compiled(function, dynamic=True)(*arguments), function(*arguments))
    assert record.jobs == 1


def test_angles_and_lengths_at_the_edges(record):
    def function(a, b):
        return torch.atan2(a, b), torch.hypot(a, b), torch.copysign(a, b)

    sizes = torch.tensor([0, 1e-30, 1, 3, 1e30, torch.inf])
    values = torch.cat([sizes, -sizes])
    ours, theirs = (f(values[:, None], values) for f in (compiled(function), function))
    assert_close(ours, theirs, rtol=1e-5, atol=0)
    assert record.jobs == 1


def scattered(x):
    y = x.clone()
    y[torch.tensor([0, 2]), :, torch.tensor([1, 3])] = x[:2, :, 0]
    y[:, 1::2] = 0
    y[y > 1] = 3
    return y.index_add_(1, torch.tensor([0, 0]), x[:, :2])


def masked(x):
    y = x.clone()
    y[:, x[0, :, 0] > 0] = x[0, 0]
    y[..., x[1, 0] > 0] = torch.tensor([2.0])
    return y, x.masked_scatter(x > 0, y)


def bags(x):
    table, index, offsets = x[0], x.argmax(1).flatten(), torch.tensor([0, 2, 2, 7])
    modes = "sum", "mean", "max"
    return [nn.functional.embedding_bag(index, table, offsets, mode=mode) for mode in modes]


def unpooled(x):
    pooled = nn.functional.max_pool2d(x, 2, return_indices=True)
    return nn.functional.max_unpool2d(*pooled, 2, output_size=x.shape[1:])


def beyond_bytes(x):
    small = (x.abs() * 50).to(torch.uint8)
    return small + 300, small < 300, small == -250, small - 255


EVERYDAY = [
    scattered,
    masked,
    bags,
    unpooled,
    beyond_bytes,
    lambda x: nn.functional.interpolate(x[None], (3, 11), mode="bilinear", antialias=True),
    lambda x: nn.functional.interpolate(x[None], (9, 4), mode="bicubic", antialias=True),
    lambda x: x.unfold(2, 2, 2).sum(-1) + x.diagonal(0, 0, 1).sum(),
    lambda x: nn.functional.interpolate(x[None], scale_factor=2.0),
    lambda x: ((x * 2).flatten(1).shape[1], (x + 1).chunk(2, -1)),
    lambda x: nn.functional.one_hot(x.argmax(1), 9),
]


@pytest.mark.parametrize("function", EVERYDAY)
def test_everyday_code_is_one_job_at_any_size(function, in_numpy):
    ours = compiled(function, dynamic=True, precision="f32")
    for x in torch.randn(3, 4, 6), torch.randn(5, 7, 8):
        assert_close(ours(x), function(x))
    assert in_numpy.jobs == 2


def operators_of(record):
    [workload] = record.workloads
    return {op["op"] for op in workload["ops"]}


def mask_of(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


HIDING = mask_of(5, 7).index_fill(0, torch.tensor(1), -torch.inf)
HIDING[2] = torch.finfo(torch.float32).min
ATTENTIONS = {
    "no batch": ((5, 8), (7, 8), (7, 8), HIDING > 0),
    "no heads": ((3, 5, 8), (3, 7, 8), (3, 7, 8), mask_of(3, 1, 7) > -1),
    "five axes": ((2, 3, 4, 5, 8), (2, 3, 4, 7, 8), (2, 3, 4, 7, 8), mask_of(3, 1, 5, 7)),
    "other widths": ((2, 4, 5, 24), (2, 4, 7, 24), (2, 4, 7, 16), mask_of(4, 5, 7)),
    "broadcast": ((1, 4, 5, 8), (3, 1, 7, 8), (7, 8), mask_of(5, 1)),
    "a wider mask": ((2, 4, 5, 8), (2, 4, 7, 8), (2, 4, 7, 8), HIDING),
    "no queries": ((2, 4, 0, 8), (2, 4, 7, 8), (2, 4, 7, 8), None),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_of_any_operands_is_one_operator(name, dynamic, record):
    *shapes, mask = ATTENTIONS[name]
    operands = [*(torch.randn(shape).bfloat16() for shape in shapes), mask]
    ours = compiled(lambda *given: attention(*given), dynamic)(*operands)
    assert_close(ours, attention(*operands), atol=3e-2, rtol=1e-2, check_stride=ours.numel() > 0)
    assert {"Attention", "MatMul"} & operators_of(record) == {"Attention"}


def test_attention_with_shared_heads_under_autocast(record):
    def function(x, y):
        with torch.autocast("cpu", torch.bfloat16):
            return attention(x, y, y.flip(-1), is_causal=True, scale=0.5, enable_gqa=True)

    x, y = torch.randn(6, 5, 8), torch.randn(2, 7, 8)
    assert_close(compiled(function)(x, y), function(x, y), atol=3e-2, rtol=1e-2)
    assert "Attention" in operators_of(record)


def test_attention_with_dropout_is_pytorchs(in_numpy):
    x = torch.randn(2, 5, 8)
    with pytest.warns(FallbackWarning):
        assert not compiled(lambda x: attention(x, x, x, dropout_p=0.9999))(x).all()


def test_a_scaled_batch_of_products_stays_in_f16_and_in_range(record):
    a, addend = torch.full((2, 24, 32), 100.0).half(), torch.ones(24).half()
    ours = compiled(lambda c, a: torch.baddbmm(c, a, a.mT, beta=3, alpha=1e-3))(addend, a)
    assert_close(ours, torch.full((2, 24, 24), 323.0).half())
    assert "Cast" not in operators_of(record)


def rotated(x, turns):
    pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * turns[: pairs.shape[-1]]).flatten(-2)


def spectrogram(x, _):
    return torch.stft(x, 8, 2, window=torch.hann_window(8), return_complex=True).abs() ** 2


def filtered(x, turns):
    spectrum = torch.fft.rfft(x, norm="ortho") / 2 + 1j
    return torch.fft.irfft(spectrum.conj(), x.shape[1] + 1), (spectrum * turns[0]).t() - 1


@pytest.mark.parametrize("function", [rotated, spectrogram, filtered])
def test_complex_numbers_stay_in_the_job(function, record):
    ours, turns = compiled(function, dynamic=True), torch.randn(20, dtype=torch.complex64).conj()
    for x in torch.randn(3, 12), torch.randn(5, 16):
        assert_close(ours(x, turns), function(x, turns), rtol=1e-4, atol=1e-4)
    assert record.jobs == 2


@pytest.mark.parametrize("window", [torch.hann_window, torch.hamming_window, torch.blackman_window])
def test_windows_stay_in_the_job(window, in_numpy):
    def tapered(x):
        return x * window(x.shape[0]) + window(x.shape[0], False) + window(1, dtype=x.dtype)

    ours = compiled(tapered, dynamic=True)
    for x in torch.randn(9), torch.randn(400):
        assert_close(ours(x), tapered(x))
    assert in_numpy.jobs == 2


def replace_data(network):
    network[0].weight.data = torch.randn(8, 64)


def replace_parameter(network):
    network[0].weight = nn.Parameter(torch.randn(8, 64))


CHANGES = {
    "load_state_dict": lambda network: network.load_state_dict(layer(1).state_dict()),
    "assign": lambda network: network.load_state_dict(layer(1).state_dict(), assign=True),
    "one element": lambda network: network[0].weight[0, 0].fill_(-50),
    "through data": lambda network: network[0].weight.data.mul_(2),
    "data": replace_data,
    "parameter": replace_parameter,
}


UNGUARDED = {"guard_filter_fn": torch.compiler.skip_guard_on_all_nn_modules_unsafe}


@pytest.mark.parametrize("options", [{}, UNGUARDED], ids=["guarded", "unguarded"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_parameter_is_noticed(change, options, record):
    network = layer()
    ours = compiled(network, **options)
    before = ours(X)
    CHANGES[change](network)
    for _ in range(2):
        assert_close(ours(X), network(X))
    assert not torch.allclose(before, network(X))
    assert len(record.workloads) == 2


def test_a_job_sent_with_stale_buffers_may_fail_unheard(record):
    table = nn.Embedding(5, 4)
    table.offsets = nn.Buffer(torch.tensor([0, 3]))
    ours = compiled(lambda indices: table(indices + table.offsets))
    ours(torch.tensor([1, 1]))
    table.offsets.zero_()
    assert_close(ours(torch.tensor([4, 4])), table.weight[[4, 4]])


def test_parameters_made_in_inference_mode(record):
    with torch.inference_mode():
        network = layer()
        ours = compiled(network)
        assert_close(ours(X), network(X))
        network.load_state_dict(layer(1).state_dict())
        assert_close(ours(X), network(X))


def test_what_changes_at_every_call_becomes_an_input(in_numpy):
    network = layer()
    ours = compiled(network)
    for _ in range(8):
        network[0].bias += 1
        assert_close(ours(X), network(X))
    assert len(in_numpy.workloads) == 5
    assert [entry["shape"] for entry in in_numpy.workloads[-1]["constants"]] == [[8, 64]]


def test_so_does_an_attribute_that_each_call_replaces(in_numpy):
    class Smoother(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.state = layer(), torch.zeros(2, 8)

        def forward(self, x):
            self.state = self.state / 2 + self.layer(x)
            return self.state + 1

    ours, theirs = compiled(Smoother()), Smoother()
    for _ in range(9):
        assert_close(ours(X), theirs(X))
    assert len(in_numpy.workloads) < 7
    assert len(in_numpy.workloads[-1]["constants"]) == 2


@pytest.mark.parametrize("norm_first", [False, True])
def test_the_fast_paths_of_pytorchs_transformer(norm_first, in_numpy):
    block = nn.TransformerEncoderLayer(16, 2, 24, batch_first=True, norm_first=norm_first).eval()
    x, padding = torch.randn(2, 5, 16), torch.arange(5) > torch.tensor([[4], [2]])

    def function(x):
        causal = torch.ones(5, 5, dtype=torch.bool).triu(1)
        return block(x, src_key_padding_mask=padding), block.self_attn(x, x, x, attn_mask=causal)

    assert_close(compiled(function)(x), function(x))
    assert in_numpy.jobs == 1


@pytest.mark.parametrize("options", [{"bidirectional": True, "batch_first": True}, {"bias": False}])
def test_an_lstm_once_dynamo_may_trace_it(options, record):
    network, x = nn.LSTM(4, 5, 2, **options).eval(), torch.randn(2, 3, 4)
    _, state = network(x)
    with torch._dynamo.config.patch(allow_rnn=True):
        assert_close(compiled(network)(x, state), network(x, state))
    assert record.jobs == 1


def test_modules_of_one_graph_keep_their_own_weights_until_they_go(start_daemon):
    daemon = start_daemon()
    with recording(daemon, in_numpy=False) as record:
        networks, call = [layer(0), layer(1)], compiled(lambda network: network(X))
        for at in 0, 1, 0, 1:
            assert_close(call(networks[at]), networks[at](X))
        assert len(record.workloads) == 2
        held = daemon.status()["device_bytes"]
        networks.pop()
        gc.collect()
        harness.wait_until(lambda: daemon.status()["device_bytes"] < held, "the weights to go")


def test_precision_is_an_option(in_numpy, monkeypatch):
    asked, load = [], in_numpy.connection.load
    monkeypatch.setattr(
        in_numpy.connection,
        "load",
        lambda *given, **named: asked.append(named) or load(*given, **named),
    )
    assert_close(compiled(layer(), precision="f16")(X), layer()(X), atol=1e-2, rtol=0)
    assert asked == [{"precision": "f16"}]
    for options, text in (
        ({"precision": "f8"}, "f32, tf32 or f16"),
        ({"fast": 1}, 'no option "fast"'),
    ):
        with pytest.raises(Exception, match=text):
            compiled(layer(), **options)(X)


def work(socket, pipe, ours=None):
    with torch.no_grad():
        ours = ours or compiled(layer(), socket=socket)
        pipe.send(ours(X).tolist())


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_share_the_weights(method, own_daemon):
    daemon, context = own_daemon, multiprocessing.get_context(method)
    ours = compiled(layer(), socket=str(daemon.socket))
    expected, before = ours(X).tolist(), daemon.status()
    here, there = context.Pipe()
    inherited = ours if method == "fork" else None
    worker = context.Process(target=work, args=(str(daemon.socket), there, inherited))
    worker.start()
    there.close()
    assert here.recv() == expected
    worker.join()
    after = daemon.status()
    assert after["jobs"] == before["jobs"] + 1
    assert (after["weight_fills"], after["plans"]) == (before["weight_fills"], before["plans"])
    assert ours(X).tolist() == expected


def test_threads_go_on_after_the_daemon_restarts(own_daemon):
    daemon, network = own_daemon, layer().requires_grad_(False)
    ours = torch.no_grad(compiled(network, socket=str(daemon.socket)))
    assert_close(ours(X), network(X))
    daemon.restart()
    with ThreadPoolExecutor(4) as pool:
        inputs = [X * scale for scale in range(8)]
        assert_close(list(pool.map(ours, inputs)), [network(x) for x in inputs])
    assert daemon.status()["jobs"] == 8
    daemon.stop()
    with pytest.raises(Exception, match="daemon|connect") as caught:
        ours(X)
    assert caught.value.code == "connection"
