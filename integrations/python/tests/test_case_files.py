"""Saving calls as case files."""

import pytest
import torch
from batches import SEQ_LENS, SLOTS, STARTS, TABLE, caches, packed

import heedful
from heedful._call import OPTIONS
from heedful.testing._case import read


def replay(path):
    """Runs a case file as `heedful.testing` reads it, and gives the result and the expected one."""
    step, expected, _ = read(path)
    layer = {name: step.pop(name) for name in (*"qkv", *OPTIONS) if name in step}
    return heedful.Plan(**step).run(**layer), expected.float()


@pytest.mark.parametrize("attn_mask", [None, torch.rand(5, 9) < 0.7, torch.randn(2, 4, 1, 9)])
def test_a_saved_pytorch_call_replays(tmp_path, attn_mask):
    call = torch.randn(2, 4, 5, 16), torch.randn(2, 2, 9, 16), torch.randn(2, 2, 9, 8), attn_mask
    options = {"is_causal": attn_mask is None, "scale": 0.3, "enable_gqa": True}
    expected = torch.nn.functional.scaled_dot_product_attention(*call, **options)
    heedful.save_case(tmp_path / "case", *call, **options, expected=expected)
    torch.testing.assert_close(*replay(tmp_path / "case"))


def test_a_saved_paged_call_replays(tmp_path):
    (q, k, v), cache = packed(), caches(kv_layout="HND")
    heedful.append(k, v, *cache, SLOTS, kv_layout="HND")
    # The last row lacks a page that no query sees.
    table, offsets = [*TABLE[:3], TABLE[3][:3]], [0, 18, 3, 7]
    plan = heedful.Plan(STARTS, SEQ_LENS, table, causal=True, q_offsets=offsets, kv_layout="HND")
    options = {"softcap": 2.0, "sinks": torch.randn(4), "bias": torch.randn(1, 4, 19)}
    q = torch.cat([q, q[:2]])
    plan.save_case(tmp_path / "case", q, *cache, expected=plan.run(q, *cache, **options), **options)
    torch.testing.assert_close(*replay(tmp_path / "case"))
    with pytest.raises(OSError, match="missing"):
        plan.save_case(tmp_path / "missing" / "case", q, *cache)


def test_a_saved_sparse_and_quantized_call_replays(tmp_path):
    q, k = torch.randn(5, 4, 32), torch.randint(-127, 128, (12, 2, 32), dtype=torch.int8)
    v = torch.randint(0, 48, (12, 2, 18), dtype=torch.uint8)
    plan = heedful.Plan(
        [0, 5], [10], key_ranges=[[[0, 2], [5, 9]], *[[[1, 10]]] * 4], invariant=True
    )
    options = {"k_scales": torch.rand(12, 2, 2) / 99, "v_format": "q4_0", "index_block": 2}
    options["key_indices"] = torch.tensor([[[3, 0, -1]]]).expand(5, 1, 3)
    plan.save_case(tmp_path / "case", q, k, v, expected=plan.run(q, k, v, **options), **options)
    assert torch.equal(*replay(tmp_path / "case"))


def test_a_call_that_cannot_run_is_not_saved(tmp_path):
    with pytest.raises(ValueError, match="sinks has shape"):
        heedful.Plan(STARTS, SEQ_LENS).save_case(tmp_path / "case", *packed(), sinks=torch.ones(3))
    assert not list(tmp_path.iterdir())
