"""Options for the tests that need more than the package."""

import pytest
import torch

from heedful import _native


def pytest_addoption(parser):
    parser.addoption("--models", action="store_true", help="also test models from the hub")
    parser.addoption("--smollm2-example", help="the built candle example, to compare with eager")


def pytest_configure(config):
    config.addinivalue_line("markers", "models: downloads a pretrained model")


def pytest_runtest_setup(item):
    if item.get_closest_marker("models") and not item.config.getoption("--models"):
        pytest.skip("needs --models")


@pytest.fixture(autouse=True)
def seeded_inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def no_dense_mask(monkeypatch):
    from transformers import masking_utils

    sdpa_mask = masking_utils.sdpa_mask

    def guarded(**arguments):
        assert arguments["config"]._attn_implementation == "eager", "a dense mask was built"
        return sdpa_mask(**arguments)

    monkeypatch.setattr(masking_utils, "sdpa_mask", guarded)


@pytest.fixture
def calls(monkeypatch):
    """The records that reach the native module."""
    calls, attend = [], _native.attend
    monkeypatch.setattr(_native, "attend", lambda *x: calls.append(x[4]) or attend(*x))
    return calls
