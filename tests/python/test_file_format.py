"""Engine files against docs/file-format.md, and the file of version 1 that is kept for good."""

import inspect
import json
import struct
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import rushlight

DATA = Path(__file__).parents[1] / "data"
BLOCK = 262144
MASK = 2**64 - 1
P1, P2, P3 = 0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9
P4, P5 = 0x85EBCA77C2B2AE63, 0x27D4EB2F165667C5


def rotated(x, bits):
    x &= MASK
    return (x << bits | x >> (64 - bits)) & MASK


def absorbed(lane, word):
    return rotated(lane + word * P2, 31) * P1 & MASK


def xxh64(data, seed):
    words = struct.unpack_from(f"<{len(data) // 8}Q", data)
    striped = len(data) // 32 * 4
    state = seed + P5
    if striped:
        lanes = [seed + P1 + P2, seed + P2, seed, seed - P1]
        for i in range(striped):
            lanes[i % 4] = absorbed(lanes[i % 4], words[i])
        state = sum(map(rotated, lanes, (1, 7, 12, 18)))
        for lane in lanes:
            state = (state ^ absorbed(0, lane)) * P1 + P4
    state += len(data)
    for word in words[striped:]:
        state = rotated(state ^ absorbed(0, word), 27) * P1 + P4
    rest = data[len(words) * 8 :]
    if len(rest) >= 4:
        state = rotated(state ^ int.from_bytes(rest[:4], "little") * P1, 23) * P2 + P3
        rest = rest[4:]
    for byte in rest:
        state = rotated(state ^ byte * P5, 11) * P1
    state &= MASK
    state = (state ^ state >> 33) * P2 & MASK
    state = (state ^ state >> 29) * P3 & MASK
    return state ^ state >> 32


def checksum(data):
    starts = range(0, len(data), BLOCK)
    return (
        f"{sum(xxh64(data[at : at + BLOCK], seed) for seed, at in enumerate(starts)) & MASK:016x}"
    )


def split(data):
    """The bytes before the tensors, the header as JSON, and the tensors' bytes."""
    end = 8 + int.from_bytes(data[:8], "little")
    return data[:end], json.loads(data[8:end]), data[end:]


def test_version_1_gives_what_eager_gave():
    engine = rushlight.load(DATA / "version1.rush")
    recorded = load_file(DATA / "version1.safetensors")
    assert engine.metadata == {"units": "Å", "purpose": "format test"}
    assert str(inspect.signature(engine.forward)) == "(ids, extra, *, gain=2.0)"
    for call in range(2):
        result = engine(
            extra={"image": recorded[f"{call}/extra.image"]}, ids=recorded[f"{call}/ids"]
        )
        expected = {
            "logits": recorded[f"{call}/logits"],
            "parts": (recorded[f"{call}/parts.0"], recorded[f"{call}/parts.1"]),
            "calls": recorded[f"{call}/calls"],
        }
        torch.testing.assert_close(result, expected)
        assert type(result["parts"]) is tuple


def test_version_1_holds_its_tied_weight_once():
    with safe_open(DATA / "version1.rush", "pt") as file:
        assert file.metadata()["rushlight.format"] == "1"
        assert {"embedding.weight", "head.weight"} & set(file.keys()) == {"embedding.weight"}
        assert file.get_tensor("calls") == 41


def test_every_dtype_and_layout_is_stored_as_the_manual_says(tmp_path):
    model = torch.nn.Module()
    integers = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
    for index, dtype in enumerate(
        (*integers, torch.half, torch.bfloat16, torch.float, torch.double)
    ):
        model.register_buffer(f"é {index}", torch.randint(0, 9, (5, 3)).to(dtype).T)
    model.register_buffer("blocks", torch.randn(BLOCK // 4 + 5))
    model.register_buffer("empty", torch.zeros(0, 2))
    model.forward = lambda x: (x + 1, *(weight.clone() for weight in model.buffers()))
    rushlight.trace(model, torch.ones(2)).save(tmp_path / "model.rush")

    torch.testing.assert_close(
        load_file(tmp_path / "model.rush"), dict(model.named_buffers()), rtol=0, atol=0
    )
    start, header, data = split((tmp_path / "model.rush").read_bytes())
    metadata = header.pop("__metadata__")
    digits = metadata["rushlight.header_checksum"]
    assert checksum(start.replace(digits.encode(), b"0" * 16)) == digits
    assert json.loads(metadata["rushlight.tensor_checksums"]) == {
        name: checksum(data[slice(*entry["data_offsets"])]) for name, entry in header.items()
    }


def test_a_file_that_another_writer_made_from_the_manual_runs(tmp_path):
    weight = torch.randn(3, 2)
    signature = {"inputs": [{"name": "x", "role": "argument"}], "outputs": [{"name": "y"}]}
    metadata = {
        "rushlight.format": "1",
        "rushlight.header_checksum": "0" * 16,
        "rushlight.tensor_checksums": json.dumps({"w": checksum(weight.numpy().tobytes())}),
        "rushlight.graph": 'symbol n\n%x = input f32[n, 3]\n%w = constant f32[3, 2] "w"\n'
        "%y = matmul(%x, %w)\noutput %y",
        "rushlight.signature": json.dumps({**signature, "later": None}),
        "rushlight.later": "ignored",
    }
    save_file({"w": weight}, tmp_path / "model.rush", metadata)
    with pytest.raises(rushlight.Error, match="checksum does not match"):
        rushlight.load(tmp_path / "model.rush")

    start, _, data = split((tmp_path / "model.rush").read_bytes())
    engine = rushlight.load(start.replace(b"0" * 16, checksum(start).encode()) + data)
    x = torch.randn(4, 3)
    torch.testing.assert_close(engine(x), x @ weight)
    assert engine.metadata == {}
