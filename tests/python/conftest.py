"""Each test starts with no counts, a fixed seed, and gradients off."""

import pkgutil
import tomllib

import pytest
import torch

import rushlight


@pytest.fixture(autouse=True)
def _fresh_inference_state():
    rushlight.reset_counters()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def _fresh_dynamo(pytestconfig):
    """Dynamo with nothing compiled, and with the backend even if the project is not installed."""
    if "rushlight" not in torch.compiler.list_backends():
        project = tomllib.loads((pytestconfig.rootpath / "pyproject.toml").read_text())["project"]
        target = project["entry-points"]["torch_dynamo_backends"]["rushlight"]
        torch._dynamo.register_backend(pkgutil.resolve_name(target), "rushlight")
    torch.compiler.reset()
