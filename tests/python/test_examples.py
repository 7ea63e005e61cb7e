"""Each example does what it says, natively."""

import pytest
import timm
import torch
from PIL import Image
from torchvision.transforms.functional import to_pil_image, to_tensor

import rushlight
from examples import (
    embeddings,
    fine_tune,
    generate,
    grad_cam,
    greedy,
    lstm,
    molecules,
    newton,
    physics,
    point_sets,
    steer,
)

pytestmark = pytest.mark.usefixtures("native_training")


def test_fine_tuning_teaches_the_topics_of_unseen_messages():
    assert fine_tune.main(steps=10) == list(fine_tune.MESSAGES)


def test_steering_changes_the_text_as_it_does_in_eager(monkeypatch):
    plain, steered = steer.main(tokens=12)
    assert plain != steered
    monkeypatch.setattr(rushlight, "compile", lambda model, **_: model)
    assert steer.main(tokens=12) == (plain, steered)


def test_generation_continues_each_prompt_with_eagers_tokens(capsys):
    texts = generate.write(steer.MODEL, tokens=4)
    for text, prompt in zip(texts, generate.PROMPTS, strict=True):
        assert text.startswith(f"{prompt} ")
    assert "for the same tokens" in capsys.readouterr().out


def checks_in_a_corner():
    """A grey picture whose lower right quarter is a chessboard."""
    colours = torch.full((3, 288, 288), 0.5)
    squares = torch.arange(144) // 12
    colours[:, 144:, 144:] = (squares[:, None] + squares) % 2
    return colours


def test_grad_cam_gives_eagers_class_and_heat():
    model = timm.create_model(grad_cam.MODEL, pretrained=True).eval()
    fast = rushlight.compile(model, fullgraph=True)
    pixels = 4 * checks_in_a_corner() - 2 + torch.randn(3, 288, 288) / 10
    ours, theirs = (grad_cam.grad_cam(each, model.layer3, pixels) for each in (fast, model))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3)


def test_grad_cam_saves_a_picture_that_is_lit_where_the_object_is(tmp_path):
    colours = checks_in_a_corner()
    grad_cam.main(to_pil_image(colours), tmp_path / "heat.png")
    saved = to_tensor(Image.open(tmp_path / "heat.png"))
    assert saved[:, 144:, 144:].mean() > 2 * saved[:, :144, :144].mean()


def test_the_physics_informed_network_finds_the_exact_solution():
    assert physics.main(steps=300) < 0.01


def test_the_batched_lstm_gives_the_loops_states():
    assert lstm.main(width=16, count=8) < 1e-5


def test_greedy_decoding_stops_at_the_end_of_each_word():
    assert greedy.main() == greedy.WORDS


def test_newtons_method_solves_and_differentiates_each_orbit():
    assert max(newton.main(orbits=1000)) < 1e-9


def test_embeddings_without_a_mask_are_the_loops_and_find_the_answer():
    nearest, error = embeddings.main()
    assert "rushes" in nearest
    assert error < 1e-5


def test_attention_pooling_tells_the_shapes_apart():
    assert point_sets.main(epochs=6) > 0.9


def test_the_graph_network_learns_the_forces():
    assert molecules.main(steps=100) < 0.3
