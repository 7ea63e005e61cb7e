"""Lowering a program of `torch.export`, from Python and from the shell."""

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn
from torch.export import Dim, export

import models
import rushlight
from checks import assert_same, check_call, count, left_to_pytorch
from rushlight.__main__ import main
from shipping import saved_and_loaded

ROWS = Dim("rows", min=1, max=8)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.shift = nn.Linear(3, 3), torch.randn(3)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, extra, scale=2, *, mask=None):
        self.calls += 1
        with torch.no_grad():
            y = x * torch.tensor([1.0, 2.0, 3.0]) + self.shift
        return {
            "y": self.layer(y) * scale + mask.sum() + self.calls,
            "kept": x[x > 0],
            "more": (extra["u"][1:] * x[:, 0], None),
            "chosen": torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
        }


def _call(rows):
    return (torch.randn(rows, 3), {"u": torch.randn(rows + 1)}, 3), {"mask": torch.rand(5)}


@pytest.mark.filterwarnings("ignore:the trace does not cover x_0=1")  # nor does the program
@pytest.mark.parametrize("form", ["plain", "decomposed", "without examples"])
def test_a_program_lowers_with_its_sizes_structures_and_state(form):
    model = Mixed()
    shapes = {"x": {0: ROWS}, "extra": {"u": {0: ROWS + 1}}, "scale": None, "mask": None}
    program = export(model, *_call(4), dynamic_shapes=shapes)
    if form == "decomposed":
        program = program.run_decompositions()
    elif form == "without examples":
        program.example_inputs = None
    engine = saved_and_loaded(rushlight.lower(program, fullgraph=True))
    for rows in (2, 3, 5, 8):
        args, kwargs = _call(rows)
        check_call(engine, model, *args, **kwargs)
    assert (count("runs"), left_to_pytorch()) == (4, {})
    assert engine.input_specs[0].shape[0].max == 8
    with pytest.raises(rushlight.Error, match=r"'x'.*9"):
        engine(*_call(9)[0], mask=torch.rand(5))
    with pytest.raises(rushlight.Error, match="'scale' is 4"):
        engine(*_call(2)[0][:2], 4, mask=torch.rand(5))


def test_the_guards_of_a_program_are_kept():
    class Branch(nn.Module):
        def forward(self, x):
            return x * 2 if x.size(0) % 2 == 0 else x

    program = export(Branch(), (torch.ones(4),), dynamic_shapes=[{0: Dim.AUTO}])
    with pytest.warns(rushlight.Warning, match="x_0 % 2 == 0, in the guards"):
        engine = rushlight.lower(program)
    check_call(engine, Branch(), torch.randn(6))
    with pytest.raises(rushlight.Error, match="'x'"):
        engine(torch.ones(5))


def test_an_exported_encoder_is_right_on_padded_batches():
    config = transformers.BertConfig(
        hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=64
    )
    model, sizes = transformers.BertModel(config).eval(), {0: ROWS, 1: Dim("length", max=64)}
    example = models.tokens(2, 7)
    program = export(model, (), example, dynamic_shapes=dict.fromkeys(example, sizes))
    engine = rushlight.lower(program, fullgraph=True)
    for batch, length in ((1, 3), (5, 40)):
        check_call(engine, model, **models.tokens(batch, length, padded=True))


@pytest.fixture
def program_file(tmp_path):
    model = nn.Sequential(nn.Linear(3, 4), nn.ReLU())
    path = tmp_path / "a modèl.pt2"
    torch.export.save(export(model, (torch.ones(2, 3),), dynamic_shapes=[{0: ROWS}]), path)
    return model, path


def test_build_writes_an_engine(program_file, tmp_path):
    model, path = program_file
    assert main(["build", str(path), "-o", str(tmp_path / "m.rush"), "--metadata", "a=b=c"]) == 0
    assert main(["build", str(path)]) == 0
    assert path.with_suffix(".rush").exists()
    engine = rushlight.load(tmp_path / "m.rush")
    assert engine.metadata == {"a": "b=c"}
    for x in (torch.randn(1, 3), torch.randn(8, 3)):
        assert_same(engine(x), model(x))


def test_build_takes_a_precision(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Linear(16, 4))
    torch.export.save(torch.export.export(model, (torch.randn(2, 16),)), tmp_path / "m.pt2")
    assert main(["build", str(tmp_path / "m.pt2"), "--precision", "bf16", "--keep-fp32", "1"]) == 0
    tensors = safetensors.torch.load_file(tmp_path / "m.rush")
    assert torch.equal(tensors["0.weight"], model[0].weight.bfloat16())
    assert torch.equal(tensors["1.weight"], model[1].weight)


def test_build_says_what_is_wrong_and_loses_nothing(program_file, tmp_path, capsys):
    model, path = program_file
    whole = path.read_bytes()
    (tmp_path / "cut.pt2").write_bytes(whole[:-100])
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    for arguments, message in (
        ([tmp_path / "absent.pt2"], "No such file"),
        ([tmp_path / "cut.pt2"], "truncated"),
        ([tmp_path / "weights.pt"], "a file of torch.save"),
        ([path, "-o", path], "the program itself"),
        ([path, "-o", tmp_path / "absent" / "m.rush"], "No such file"),
        ([path, "--import", "no_such_module"], "no_such_module"),
    ):
        assert main(["build", *map(str, arguments)]) == 1
        assert message in capsys.readouterr().err
    assert path.read_bytes() == whole
    assert not list(tmp_path.glob("*.rush"))
