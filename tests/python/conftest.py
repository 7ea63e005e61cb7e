"""Each test starts with no counts, a fixed seed, and gradients off."""

import pytest
import torch

import rushlight


@pytest.fixture(autouse=True)
def _fresh_inference_state():
    rushlight.reset_counters()
    torch.manual_seed(0)
    with torch.no_grad():
        yield
