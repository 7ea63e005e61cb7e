"""The native executable: it computes what eager does, and fails with a cause and its exit code."""

import json
import os
import resource
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.export import Dim

import rushlight

RUN, USAGE, ENGINE, INPUT, IO, UNSUPPORTED, MEMORY = range(1, 8)
COMMANDS = ["info", "graph", "check", "run", "bench"]
AWKWARD = 'a "b"=\\\n\x1b[2J\x9bé☃'


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(20, 8)
        self.head = nn.Linear(8, 3)

    def forward(self, tokens, scale):
        logits = self.head(self.table(tokens) * scale[..., None])
        return {"logits": logits, "extra": {"best": logits.argmax(-1), "total": logits.sum()}}


def save_engine(function, example, path, metadata=None, **options):
    rushlight.lower(rushlight.trace(function, example, **options)).save(path, metadata=metadata)


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    torch.manual_seed(0)
    model, path = Tagger(), tmp_path_factory.mktemp("tagger") / "tagger.rush"
    sizes = {0: Dim("batch", min=1, max=8), 1: Dim("length", min=1)}
    example = {"tokens": torch.randint(20, (2, 5)), "scale": torch.rand(2, 5)}
    shapes = dict.fromkeys(example, sizes)
    save_engine(model, example, path, {"units": "eV", AWKWARD: AWKWARD}, dynamic_shapes=shapes)
    return model, path.read_bytes()


@pytest.fixture(autouse=True)
def expected(tagger, tmp_path, monkeypatch):
    """Works in a folder with tagger.rush and its inputs. Gives eager's outputs for them."""
    monkeypatch.chdir(tmp_path)
    model, engine = tagger
    Path("tagger.rush").write_bytes(engine)
    inputs = {"tokens": torch.randint(20, (3, 7)), "scale": torch.rand(3, 7)}
    save_file(inputs, "in.safetensors")
    for name, tensor in inputs.items():
        np.save(name, tensor)
    with torch.no_grad():
        result = model(**inputs)
    return {"logits": result["logits"]} | {f"extra.{k}": v for k, v in result["extra"].items()}


class Shell:
    def __init__(self, executable):
        self.executable = executable

    def __call__(self, line, *words, code=0, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        command = [self.executable, *shlex.split(line), *words]
        process = subprocess.run(command, check=False, timeout=60, **options)
        assert process.returncode == code, process.stderr
        assert code or not process.stderr
        return process

    def text(self, line, *words):
        return self(line, *words).stdout.decode()

    def json(self, line, *words):
        return json.loads(self.text(f"--json {line}", *words))

    def fails(self, line, code, **options):
        """The message, which must be the same as text and as JSON."""
        plain = self(line, code=code, **options)
        assert not plain.stdout
        error = json.loads(self(f"{line} --json", code=code, **options).stdout)["error"]
        assert error["code"] == code
        assert plain.stderr.decode().splitlines()[0] == f"rushlight: {error['message']}"
        return error["message"]


@pytest.fixture
def shell(executable):
    return Shell(executable)


@pytest.mark.parametrize(
    "line",
    [
        "run tagger.rush --input in.safetensors --output out",
        "run tagger.rush --input scale=scale.npy --input tokens=tokens.npy --output out",
        "run tagger.rush --input scale=in.safetensors --input tokens=tokens.npy --output out",
        "--threads=1 run --input=in.safetensors --output=out -- tagger.rush",
    ],
)
def test_run_gives_eagers_outputs(shell, expected, line):
    assert shell.text(line) == ""
    torch.testing.assert_close(load_file("out"), expected)


def test_run_takes_a_precision_and_an_engine_that_has_one(shell, expected):
    engine = rushlight.lower(rushlight.load("tagger.rush"), precision="int8", keep_fp32=["table"])
    engine.save("narrow.rush")
    narrow = engine(**load_file("in.safetensors"))["logits"]
    assert 1e-4 < (narrow - expected["logits"]).abs().max() < 0.05
    for line in ("narrow.rush", "tagger.rush --precision int8 --keep-fp32 table"):
        shell(f"run {line} --input in.safetensors --output out")
        torch.testing.assert_close(load_file("out")["logits"], narrow)
    assert "int4" in shell.fails("bench tagger.rush --precision int4", USAGE)
    assert "tail" in shell.fails("bench tagger.rush --precision int8 --keep-fp32 tail", USAGE)
    assert "int8 already" in shell.fails("bench narrow.rush --precision bf16", UNSUPPORTED)


def test_run_reads_and_writes_pipes(shell, expected):
    given = Path("in.safetensors").read_bytes()
    for streams in ["--input - --output -", "--input /dev/stdin --output /dev/stdout"]:
        saved = shell(f"run tagger.rush {streams}", input=given).stdout
        torch.testing.assert_close(safetensors.torch.load(saved), expected)


def test_run_without_a_file_to_write_shows_the_outputs(shell, expected):
    lines = shell.text("run tagger.rush --input in.safetensors").splitlines()
    first = ", ".join(map(str, expected["extra.best"].flatten()[:6].tolist()))
    assert lines[1] == f"extra.best  i64[3, 7]  {first}, ..."
    assert float(lines[2].split()[-1]) == pytest.approx(expected["extra.total"].item(), rel=1e-4)
    outputs = shell.json("run tagger.rush --input in.safetensors")["outputs"]
    assert outputs[0] == {"name": "logits", "dtype": "f32", "shape": [3, 7, 3]}


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_numpys_files_are_read_in_every_dtype_and_order(shell, version):
    arrays = {"scalar": np.array(2.5, ">f4"), "empty": np.zeros((2, 0, 3), "<i8", order="F")}
    values = np.random.default_rng(0).uniform(0, 100, (2, 3, 4))
    for code in ["b1", "u1", "i1", "i2", "i4", "i8", "f2", "f4", "f8"]:
        for name, ends in [("little", "<"), ("big", ">")]:
            for order in "CF":
                array = values > 50 if code == "b1" else values
                arrays[f"{code}_{name}_{order}"] = array.astype(ends + code, order=order)
    for name, array in arrays.items():
        with Path(f"{name}.npy").open("wb") as file:
            np.lib.format.write_array(file, array, version)
    tensors = {k: torch.from_numpy(v.astype(v.dtype.name, order="C")) for k, v in arrays.items()}
    save_engine(lambda **given: {k: v.clone() for k, v in given.items()}, tensors, "copy.rush")
    shell("run copy.rush --output out", *(f"--input={name}={name}.npy" for name in arrays))
    torch.testing.assert_close(load_file("out"), tensors, rtol=0, atol=0)


def test_a_lone_input_needs_no_name_and_may_be_bfloat16(shell):
    x = torch.randn(5).bfloat16()
    save_engine(lambda x: -x, x, "negate.rush")
    np.save("lr=0.1.npy", x.view(torch.int16).numpy().view("V2"))
    save_file({"other": x}, "other.safetensors")
    for given in ["lr=0.1.npy", "x=lr=0.1.npy", "x=other.safetensors"]:
        shell("run negate.rush --output out --input", given)
        assert torch.equal(load_file("out")["output"], -x)


def test_a_written_argument_is_an_output(shell):
    x = torch.rand(3)
    save_engine(lambda x: x.add_(1) * 2, x, "write.rush")
    np.save("x.npy", x)
    shell("run write.rush --input x.npy --output out")
    torch.testing.assert_close(load_file("out"), {"output": (x + 1) * 2, "x": x + 1})


def test_a_written_argument_keeps_its_name_from_a_result(shell):
    x = torch.rand(3)
    save_engine(lambda x: {"x": x.add_(1) * 2}, x, "write.rush")
    np.save("x.npy", x)
    shell("run write.rush --input x.npy --output out")
    torch.testing.assert_close(load_file("out"), {"x_2": (x + 1) * 2, "x": x + 1})


def test_the_seed_decides_the_random_draws(shell):
    save_engine(lambda x: x + torch.rand_like(x), torch.zeros(3, 7), "noise.rush")
    draws = [shell.text(f"run noise.rush --input scale.npy --seed {seed}") for seed in (1, 2, 1)]
    assert draws[0] == draws[2] != draws[1]


def test_info_describes_the_engine(shell, tagger):
    info = shell.json("info tagger.rush")
    assert info["inputs"] == [
        {"name": "tokens", "dtype": "i64", "shape": ["batch", "length"]},
        {"name": "scale", "dtype": "f32", "shape": ["batch", "length"]},
    ]
    assert info["outputs"][0] == {"name": "logits", "dtype": "f32", "shape": ["batch", "length", 3]}
    assert info["sizes"] == [
        {"name": "batch", "min": 1, "max": 8, "example": 2, "run_time": False},
        {"name": "length", "min": 1, "max": None, "example": 5, "run_time": False},
    ]
    weights = tagger[0].state_dict()
    assert {w["name"]: w["shape"] for w in info["weights"]} == {
        name: list(weight.shape) for name, weight in weights.items()
    }
    assert info["weight_bytes"] == sum(weight.nbytes for weight in weights.values())
    assert (info["format"], info["hosts"]) == (1, [])
    assert info["metadata"] == {"units": "eV", AWKWARD: AWKWARD}

    text = shell.text("info tagger.rush")
    assert "  tokens  i64[batch, length]\n" in text
    assert "  batch   1 to 8, traced at 2\n" in text
    assert "187 elements in 3 tensors, 748 bytes" in text
    assert all(line.isprintable() for line in text.split("\n"))


def test_long_metadata_is_abridged_as_text_and_whole_as_json(shell):
    metadata = {f"key{i:02}": "x" + "é" * 100 for i in range(25)}
    save_engine(lambda x: -x, torch.rand(2), "wordy.rush", metadata)
    assert shell.json("info wordy.rush")["metadata"] == metadata
    *_, last, rest = shell.text("info wordy.rush").splitlines()
    assert last == f"  key19  x{'é' * 59}... (201 bytes)"
    assert "5 more" in rest


def test_any_name_and_any_path_make_valid_json(shell):
    x = torch.rand(2)
    save_engine(lambda **given: {AWKWARD: -given[AWKWARD]}, {AWKWARD: x}, "-é b.rush")
    np.save("x.npy", x)
    report = shell.json("run --output out", f"--input={AWKWARD}=x.npy", "--", "-é b.rush")
    assert report["outputs"][0]["name"] == AWKWARD
    assert torch.equal(load_file("out")[AWKWARD], -x)
    error = json.loads(shell("info --json", b'\xff"\n', code=IO).stdout)["error"]
    assert '\ufffd"\n' in error["message"]


def test_graph_prints_text_or_dot(shell):
    text = shell.text("graph tagger.rush")
    assert "matmul(" in text
    assert "head.weight" in text
    assert shell.json("graph tagger.rush") == {"graph": text}
    assert shell.text("graph tagger.rush --dot").startswith("digraph")


def test_bench_times_runs_and_kernels_at_the_chosen_sizes(shell):
    report = shell.json("bench tagger.rush --size length=64 --runs 4 --threads 1")
    assert [each["shape"] for each in report["inputs"]] == [[2, 64], [2, 64]]
    assert (report["runs"], report["threads"]) == (4, 1)
    assert 0 < report["min_seconds"] <= report["median_seconds"] <= report["p90_seconds"]
    flops = sum(kernel["flops"] for kernel in report["kernels"])
    assert flops == report["profiled_runs"] * 2 * (2 * 64) * 8 * 3

    text = shell.text("bench tagger.rush --input tokens=tokens.npy --runs 1")
    assert "tokens i64[3, 7]\n" in text
    assert "scale f32[3, 7], generated\n" in text
    assert "matmul" in text


def test_help_and_version(shell):
    assert shell.text("--version") == f"rushlight {rushlight.__version__}\n"
    assert shell.json("--version") == {"version": rushlight.__version__}
    manual = (Path(__file__).parents[2] / "docs/command.md").read_text()
    for command in COMMANDS:
        assert f"  {command} " in shell.text("--help")
        text = shell.text(f"{command} --help")
        assert text == shell.text(f"help {command}") == shell.json(f"{command} -h")["help"]
        assert text.startswith(f"Usage: rushlight {command} ")
        options = [line.split()[0] for line in text.splitlines() if line.startswith("  --")]
        assert all(f"`{option}" in manual for option in options)


@pytest.mark.parametrize(
    ("line", "code", "words"),
    [
        ("", USAGE, "a command is needed"),
        ("build model.pt2 -o model.rush", USAGE, "python -m rushlight build"),
        ("show tagger.rush", USAGE, "no command 'show'"),
        ("info", USAGE, "needs an engine"),
        ("info tagger.rush other.rush", USAGE, "one engine"),
        ("info tagger.rush --dot", USAGE, "info has no option --dot"),
        ("info tagger.rush --thread 2", USAGE, "no option --thread"),
        ("graph tagger.rush --dot=yes", USAGE, "takes no value"),
        ("run tagger.rush --output", USAGE, "--output needs a value"),
        ("run tagger.rush --output a --output b", USAGE, "twice"),
        ("run tagger.rush --threads 0", USAGE, "from 1 to 1024"),
        ("run tagger.rush --seed 18446744073709551616", USAGE, "whole number"),
        ("run tagger.rush --input in.safetensors --output y.npy", USAGE, "safetensors only"),
        ("bench tagger.rush --size width=3", USAGE, "'width'; it has batch, length"),
        ("bench tagger.rush --size batch", USAGE, "NAME=N"),
        ("bench tagger.rush --size batch=9", INPUT, "from 1 to 8"),
        ("bench tagger.rush --size batch=2 --input in.safetensors", INPUT, "makes batch 3"),
        ("bench tagger.rush --size length=2000000000000000000", MEMORY, "out of memory"),
        ("run tagger.rush", INPUT, "no --input gives 'tokens', 'scale'"),
        ("run tagger.rush --input tokens=tokens.npy", INPUT, "no --input gives 'scale'"),
        ("run tagger.rush --input mask=scale.npy", INPUT, "no input 'mask'; it takes 'tokens', "),
        ("run tagger.rush --input scale.npy", INPUT, "NAME=FILE"),
        (
            "run tagger.rush --input in.safetensors --input scale=scale.npy",
            INPUT,
            "'scale' is given",
        ),
        (
            "run tagger.rush --input tokens=scale.npy",
            INPUT,
            "'tokens' is f32[3, 7], but the engine",
        ),
        ("run tagger.rush --input scale=absent.npy", IO, "absent.npy"),
        ("run tagger.rush --input .", IO, "directory"),
        ("run tagger.rush --input /dev/zero", IO, "device"),
        ("run tagger.rush --input in.safetensors --output absent/out", IO, "absent/out"),
        ("run tagger.rush --input in.safetensors --output .", IO, "directory"),
        ("info absent.rush", IO, "absent.rush"),
        ("info in.safetensors", ENGINE, "in.safetensors"),
        ("info tokens.npy", ENGINE, "tokens.npy"),
    ],
)
def test_a_wrong_command_line_gets_its_cause_and_code(shell, line, code, words):
    assert words in shell.fails(line, code)


@pytest.mark.parametrize(
    ("changes", "code", "words"),
    [
        ({"labels": torch.ones(3)}, INPUT, "no input 'labels'"),
        ({"scale": torch.ones(3, 6)}, INPUT, "scale"),
        ({"scale": torch.ones(3, 7, dtype=torch.complex64)}, INPUT, "C64"),
        ({"scale": torch.ones(9, 7), "tokens": torch.ones(9, 7).long()}, INPUT, "tokens"),
        ({"tokens": torch.full((3, 7), 20)}, RUN, "20"),
    ],
)
def test_wrong_tensors_are_named_and_leave_the_old_output(shell, changes, code, words):
    save_file(load_file("in.safetensors") | changes, "wrong.safetensors")
    Path("out").write_text("old")
    assert words in shell.fails("run tagger.rush --input wrong.safetensors --output out", code)
    assert Path("out").read_text() == "old"


@pytest.mark.parametrize("name", ["scale.npy", "in.safetensors"])
@pytest.mark.parametrize("kept", [0, 20, -1])
def test_a_truncated_input_is_refused(shell, name, kept):
    Path("cut").write_bytes(Path(name).read_bytes()[:kept])
    assert shell.fails("run tagger.rush --input scale=cut", INPUT).startswith("cut")


def test_check_finds_an_altered_weight_that_info_does_not_read(shell):
    assert shell.text("check tagger.rush") == "tagger.rush: ok\n"
    assert shell.json("check tagger.rush") == {"ok": True, "hosts": []}
    engine = Path("tagger.rush").read_bytes()
    Path("tagger.rush").write_bytes(engine[:-1] + bytes([engine[-1] ^ 1]))
    shell("info tagger.rush")
    for command in ["check", "run --input in.safetensors"]:
        assert "checksum" in shell.fails(f"{command} tagger.rush", ENGINE)


def test_an_engine_that_needs_pytorch_is_described_but_not_run(shell):
    with pytest.warns(rushlight.Warning):
        save_engine(lambda x: torch.special.bessel_j0(x) + 1, torch.rand(3, 7), "host.rush")
    name = "aten::special_bessel_j0"
    assert shell.json("info host.rush")["hosts"] == shell.json("check host.rush")["hosts"] == [name]
    assert name in shell.fails("run host.rush --input scale.npy", UNSUPPORTED)


@pytest.mark.parametrize("target", ["tagger.rush", "other.rush", "./in.safetensors", "link"])
def test_outputs_never_replace_an_engine_or_an_input(shell, target):
    Path("other.rush").write_bytes(Path("tagger.rush").read_bytes()[:-1])
    Path("link").symlink_to("in.safetensors")
    before = Path(target).read_bytes()
    line = f"run tagger.rush --input in.safetensors --output {target}"
    assert "would replace" in shell.fails(line, USAGE)
    assert Path(target).read_bytes() == before


def test_a_named_pipe_is_written_to_and_not_replaced(shell, expected):
    os.mkfifo("pipe")
    with os.fdopen(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        shell("run tagger.rush --input in.safetensors --output pipe")
        torch.testing.assert_close(safetensors.torch.load(reader.read()), expected)


def test_a_write_that_fails_leaves_the_old_file_and_no_other(shell):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))  # LLVM's OpenMP needs a small file

    save_file({"tokens": torch.ones(8, 99).long(), "scale": torch.ones(8, 99)}, "in.safetensors")
    Path("out").write_text("old")
    before = set(Path().iterdir())
    line = "run tagger.rush --input in.safetensors --output out"
    assert "too large" in shell.fails(line, IO, preexec_fn=limit_files)
    assert Path("out").read_text() == "old"
    assert set(Path().iterdir()) == before


def test_a_full_disk_is_reported_and_a_closed_pipe_is_quiet(shell):
    with Path("/dev/full").open("wb") as full:
        for line in ["info", "info --json", "run --input in.safetensors --output -"]:
            assert b"No space" in shell(f"{line} tagger.rush", code=IO, stdout=full).stderr
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as closed:
        assert shell("graph tagger.rush", code=IO, stdout=closed).stderr == b""
