"""CUDA tensors without a GPU. The emulator shows values, and fake tensors show devices."""

import os

import pytest
import torch
from cuda_checks import CHECKS
from emulated_gpu import EmulatedGpu, open_emulator
from torch._subclasses import FakeTensorMode

import heedful
from heedful import flash_attn


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
def test_on_the_emulator(check, monkeypatch):
    if (driver := open_emulator()) is None:
        assert not os.environ.get("HEEDFUL_REQUIRE_DEVICES"), "the CUDA emulator was not found"
        pytest.skip("needs scripts/with-devices")
    check(EmulatedGpu(driver, monkeypatch))


def test_results_are_made_on_the_querys_device():
    with FakeTensorMode():
        q, k, v = (torch.empty(2, 16, 4, 64, device="cuda") for _ in "qkv")
        packed, slots = q.flatten(0, 1), torch.empty(32, dtype=torch.int64, device="cuda")
        plan = heedful.Plan(*(torch.empty(n, dtype=torch.int32, device="cuda") for n in (3, 2)))
        heedful.append(packed, packed, k, v, slots)
        results = [
            heedful.scaled_dot_product_attention(q, k, v, is_causal=True),
            *plan.run_with_lse(packed, packed, packed),
            *heedful.merge_states(q, q.sum(-1)),
            *flash_attn.flash_attn_func(q, k, v, return_attn_probs=True)[:2],
        ]
    assert {x.device.type for x in results} == {"cuda"}
