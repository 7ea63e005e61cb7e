"""Saving and loading from Python: what a file keeps, failed saves, and files that are refused."""

import collections
import contextlib
import copy
import inspect
import io
import json
import math
import os
import pickle

import pytest
import torch
from torch import nn

import rushlight
from checks import assert_same, count, left_to_pytorch
from engines import COPIES, Tally, check_one_run, mlp, quietly, through_file
from rushlight import _native
from small_nets import Apply

pytestmark = pytest.mark.filterwarnings("error::rushlight.Warning")

Pair = collections.namedtuple("Pair", ["low", "high"])

_library = torch.library.Library("engine_files", "DEF")
_library.define(
    "blend(Tensor[] parts, Tensor? absent, Tensor(a!) log, float limit, ScalarType dtype, "
    "Device device, Scalar turn, SymInt rows, *, str mode) -> (Tensor, int)"
)
_library.define("draw(Tensor x, Generator? generator) -> Tensor")


def _blend(parts, absent, log, limit, dtype, device, turn, rows, *, mode):
    assert (absent, device, mode) == (None, torch.device("cpu"), "sum")
    log += 1
    return (sum(parts).clamp(max=limit) * (turn * turn).real * rows).to(dtype), len(parts)


_library.impl("blend", _blend, "CPU")
_library.impl("draw", lambda x, generator: x + torch.rand((), generator=generator), "CPU")


def bytes_of(module, **options):
    file = io.BytesIO()
    quietly(module.save, file, **options)
    return file.getvalue()


def header_of(data):
    return json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])


def with_signature(engine, change):
    """A file with good checksums, whose signature another program has written."""
    signature = json.loads(header_of(bytes_of(engine))["__metadata__"]["rushlight.signature"])
    change(signature)
    graph = engine._runner.executable.blueprint.graph
    return _native.save(graph, json.dumps(signature), tuple(engine.buffers()), ())


@pytest.fixture(scope="module")
def model():
    return mlp()


@pytest.fixture(scope="module")
def engine(model):
    return rushlight.lower(rushlight.trace(model, torch.randn(2, 4)))


@pytest.fixture(scope="module")
def hosted():
    traced = quietly(rushlight.trace, lambda x: x.det(), torch.eye(2))
    return quietly(rushlight.lower, traced)


def test_a_file_loads_from_a_path_from_bytes_and_from_an_open_file(tmp_path, model, engine):
    path = tmp_path / "modèle 1.rush"
    engine.save(path)
    data = path.read_bytes()
    assert data == bytes_of(engine)
    with path.open("rb") as file:
        sources = [path, str(path), file, data, bytearray(data), memoryview(data), io.BytesIO(data)]
        loaded = [rushlight.load(source, device="cpu") for source in sources]
    path.unlink()
    for each in loaded * 2:
        check_one_run(each, model, torch.randn(2, 4))


@pytest.mark.parametrize("tie", [lambda weight: weight, nn.Parameter], ids=["object", "storage"])
def test_weights_are_plain_safetensors_under_their_own_names_and_tied_ones_once(tmp_path, tie):
    load_file = pytest.importorskip("safetensors.torch").load_file
    model = nn.Sequential(nn.Conv2d(2, 2, 3), nn.BatchNorm2d(2), nn.Linear(3, 3), nn.Linear(3, 3))
    model[3].weight = tie(model[2].weight)
    model.eval().to(memory_format=torch.channels_last)
    path, x = tmp_path / "model.rush", torch.randn(1, 2, 5, 5)
    rushlight.trace(model, x).save(path)
    expected = dict(model.state_dict())
    del expected["3.weight"], expected["1.num_batches_tracked"]
    assert_same(
        dict(sorted(load_file(path).items())), dict(sorted(expected.items())), rtol=0, atol=0
    )
    loaded = rushlight.load(path)
    check_one_run(loaded, model, x)
    assert bytes_of(loaded) == path.read_bytes()


def test_hooks_arithmetic_survives_tracing_saving_and_loading():
    model = Apply(lambda x: x + 2)
    model.register_forward_pre_hook(lambda _, args: args[0] + 10)
    model.register_forward_hook(lambda *_: None)
    model.register_forward_hook(lambda _, args, output: output + 30)
    loaded = through_file(rushlight.trace(model, torch.zeros(1)))
    assert [loaded(torch.tensor([x])).item() for x in (0.0, 1.0)] == [42, 43]


def test_the_signature_and_the_structure_of_the_result_survive():
    def function(pair, /, *rest: torch.Tensor, mode: str = "a", limit=math.inf, **named):
        return {"inner": {"pair": Pair(*pair), "n": 3}, "rest": [rest[0] - named["u"], None, mode]}

    def call():
        return ((torch.randn(2), torch.randn(3)), torch.randn(2)), {
            "u": torch.randn(2),
            "mode": "b",
        }

    args, kwargs = call()
    loaded = through_file(rushlight.trace(function, args, example_kwarg_inputs=kwargs))
    assert inspect.signature(loaded.forward) == inspect.signature(function)
    for args, kwargs in (call(), call()):
        check_one_run(loaded, function, *args, **kwargs)


def test_a_function_that_returns_its_argument_still_does():
    loaded, x = through_file(rushlight.trace(lambda x: x, torch.zeros(2))), torch.ones(2)
    assert loaded(x) is loaded(x) is x


def test_a_file_holds_the_present_states():
    model = Tally()
    engine = rushlight.lower(rushlight.trace(model, torch.ones(3)))
    check_one_run(engine, model, torch.randn(3))
    loaded = through_file(engine)
    for _ in range(2):
        check_one_run(loaded, model, torch.randn(3))


def test_metadata_is_kept_until_other_is_given(engine):
    entries = {"units": "eV/Å", "": 'a "b"\n'}
    loaded = rushlight.load(bytes_of(engine, metadata=entries))
    assert (engine.metadata, loaded.metadata) == ({}, entries)
    for again in (through_file, rushlight.lower, *COPIES):
        assert again(loaded).metadata == entries
    assert rushlight.load(bytes_of(loaded, metadata={"a": "b"})).metadata == {"a": "b"}


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"cutoff": 5.0}, "strings to strings, unlike 'cutoff': 5.0"),
        ({"a": "b\0c"}, "holds a zero"),
        ({"a": "\udc80"}, "lone surrogate"),
        ({"rushlight.graph": ""}, r"rushlight\."),
        (["a"], "must be a mapping"),
    ],
)
def test_a_save_with_wrong_metadata_leaves_the_old_file(tmp_path, engine, metadata, message):
    path = tmp_path / "model.rush"
    path.write_bytes(b"old")
    with pytest.raises(rushlight.Error, match=message):
        engine.save(path, metadata=metadata)
    assert (path.read_bytes(), os.listdir(tmp_path)) == (b"old", [path.name])  # noqa: PTH208


def test_a_save_that_runs_out_of_room_leaves_the_old_file(tmp_path, engine):
    resource = pytest.importorskip("resource")
    path, limits = tmp_path / "model.rush", resource.getrlimit(resource.RLIMIT_FSIZE)
    path.write_bytes(b"old")
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(bytes_of(engine)) - 20, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            engine.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (b"old", [path])


def test_the_systems_refusals_are_those_of_open(tmp_path, engine):
    missing = tmp_path / "absent" / "model.rush"
    for use in (rushlight.load, engine.save):
        with pytest.raises(FileNotFoundError) as caught:
            use(missing)
        assert caught.value.filename == str(missing)
        for wrong in (3, io.StringIO(), "a\0b"):
            with pytest.raises(rushlight.Error, match=r"a path|zero byte"):
                use(wrong)
    with pytest.raises(rushlight.Error, match="device='cuda'"):
        rushlight.load(bytes_of(engine), device="cuda")


def test_saving_warns_of_hooks(engine):
    hooked = copy.deepcopy(engine)
    hooked.register_forward_pre_hook(lambda *_: None)
    with pytest.warns(rushlight.Warning, match="hooks of this module are left out of the file"):
        hooked.save(io.BytesIO())


def _from_torch_save(_data):
    file = io.BytesIO()
    torch.save({"weight": torch.ones(2)}, file)
    return file.getvalue()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "empty|truncated"),
        (lambda data: data[:100], "truncated"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum"),
        (lambda data: data.replace(b"relu", b"tanh"), "checksum"),
        (lambda data: data.replace(b'format":"1"', b'format":"2"'), "version 2|format 2"),
        (_from_torch_save, "zip|ZIP"),
        (pickle.dumps, "pickle"),
    ],
)
def test_a_bad_file_is_refused_with_its_path_and_the_cause(tmp_path, engine, damage, cause):
    path = tmp_path / "bad.rush"
    path.write_bytes(damage(bytes_of(engine)))
    with pytest.raises(rushlight.Error, match=rf"bad\.rush: .*({cause})"):
        rushlight.load(path)


def _places(data):
    """Each container of a JSON value, with each of its keys."""
    items = data.items() if isinstance(data, dict) else enumerate(data)
    for key, item in list(items):
        yield data, key
        if isinstance(item, dict | list):
            yield from _places(item)


def test_no_change_to_a_signature_gives_other_than_an_engine_or_a_clean_error(hosted):
    text = header_of(bytes_of(hosted))["__metadata__"]["rushlight.signature"]
    signature, refused = json.loads(text), 0
    graph = hosted._runner.executable.blueprint.graph
    for container, key in _places(signature):
        original = container[key]
        for wrong in (None, -1, 7, "x", [], [[]], {}, {"x": 1}):
            container[key] = wrong
            try:
                loaded = rushlight.load(_native.save(graph, json.dumps(signature), (), ()))
            except rushlight.Error:
                refused += 1
                continue
            with contextlib.suppress(RuntimeError):  # PyTorch's own, for an operator's arguments
                loaded(torch.eye(2))
        container[key] = original
    assert refused > 100


def test_a_file_without_pythons_part_has_a_plain_signature():
    text = """
        %seen = input f32[2]
        %a = input f32[2]
        %b = input f32[2]
        %more = add(%seen, %a)
        %y = mul(%more, %b)
        output %more, %y
    """
    inputs = [{"name": "seen", "role": "state"}, *({"name": n, "role": "argument"} for n in "ab")]
    outputs = [{"name": "seen", "writes": 0}, {"name": "y"}]
    signature = json.dumps({"inputs": inputs, "outputs": outputs, "later": 1})
    loaded = rushlight.load(_native.save(_native.parse(text), signature, (torch.ones(2),), ()))
    assert str(inspect.signature(loaded.forward)) == "(a, b)"
    b = torch.full((2,), 3.0, requires_grad=True)
    assert loaded(torch.ones(2), b).tolist() == [6, 6]
    with torch.enable_grad():
        loaded(b=b, a=torch.ones(2)).sum().backward()
    assert b.grad.tolist() == [3, 3]


@pytest.mark.parametrize("duplicate", [through_file, *COPIES])
def test_an_operator_left_to_pytorch_keeps_its_arguments(duplicate):
    def function(x, log):
        blend, cpu = torch.ops.engine_files.blend, torch.device("cpu")
        arguments = math.inf, torch.float32, cpu, 2j, x.shape[0]
        y, parts = blend([x.t().double(), x.t().sin()], None, log, *arguments, mode="sum")
        return y * parts + torch.fft.fft(x).abs().sum()

    examples, sizes = (torch.randn(2, 3), torch.zeros(1)), ({0: torch.export.Dim("n")}, None)
    traced = quietly(rushlight.trace, function, examples, dynamic_shapes=sizes)
    twin = quietly(duplicate, quietly(rushlight.lower, traced))
    for rows in (2, 5):
        x, log = torch.randn(rows, 3), torch.zeros(1)
        rushlight.reset_counters()
        assert_same(twin(x, log), function(x, torch.zeros(1)))
        assert (log.item(), count("runs"), left_to_pytorch()["engine_files::blend"]) == (1, 1, 1)


def test_a_file_tells_c_where_a_hosts_axes_are_not_the_operators():
    traced = quietly(rushlight.trace, lambda x: torch.linalg.inv_ex(x.t())[0], torch.eye(3))
    file = quietly(bytes_of, traced)
    header = json.loads(file[8 : 8 + int.from_bytes(file[:8], "little")])
    (host,) = json.loads(header["__metadata__"]["rushlight.signature"])["hosts"]
    assert (host["operand_axes"], host["result_axes"]) == ([[1, 0]], [[1, 0], []])


def test_saving_warns_of_operators_left_to_pytorch(hosted):
    with pytest.warns(rushlight.Warning, match=r"a callback for each: aten::\w*det"):
        hosted.save(io.BytesIO())


def test_an_operator_that_is_given_an_object_cannot_be_saved():
    generator = torch.Generator()
    traced = quietly(
        rushlight.trace, lambda x: torch.ops.engine_files.draw(x, generator), torch.ones(1)
    )
    with pytest.raises(rushlight.Error, match="draw cannot be saved: it is given a Generator"):
        traced.save(io.BytesIO())


@pytest.mark.parametrize(
    ("name", "overload", "message"),
    [
        ("absent::operator", "default", "absent::operator, which is not registered"),
        ("aten::sin", "absent", r"aten::sin\.absent, which is not registered"),
        ("load_library", "__call__", "not registered"),
        ("aten::from_file", "default", "may not hold aten::from_file"),
        ("aten::save", "default", "may not hold aten::save"),
        ("aten::_print", "default", "may not hold aten::_print"),
        ("prim::Print", "default", "may not hold prim::Print"),
        ("debugprims::load_tensor", "default", "may not hold|not registered"),
    ],
)
def test_an_operator_that_is_unknown_or_reaches_outside_is_refused(hosted, name, overload, message):
    data = with_signature(hosted, lambda s: s["hosts"][0].update(name=name, overload=overload))
    with pytest.raises(rushlight.Error, match=message):
        rushlight.load(data)


def test_a_host_that_only_c_can_provide_is_named(hosted):
    data = with_signature(hosted, lambda s: s.update(hosts=[{"name": "my_solver"}], python=None))
    with pytest.raises(rushlight.Error, match="'my_solver', which only a C program"):
        rushlight.load(data)
