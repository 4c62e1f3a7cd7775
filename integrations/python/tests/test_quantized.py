"""Quantized caches: the bytes that `append` writes, and attention to the values that they hold."""

import math

import pytest
import torch
from batches import SEQ_LENS, SLOTS, STARTS, TABLE

import heedful


@pytest.fixture
def qkv():
    return torch.randn(12, 4, 64), torch.randn(42, 2, 64), torch.randn(42, 2, 32)


def written(cache, kv_layout="NHD"):
    return (cache if kv_layout == "NHD" else cache.transpose(1, 2)).flatten(0, 1)[SLOTS]


def check(q, k, v, caches, kv_layout="NHD", **options):
    """Attention to the caches is attention to `k` and `v`, which are their exact values."""
    plan = heedful.Plan(STARTS, SEQ_LENS, TABLE, causal=True, kv_layout=kv_layout)
    expected = heedful.Plan(STARTS, SEQ_LENS, causal=True).run(q, k, v)
    torch.testing.assert_close(plan.run(q, *caches, **options), expected)


def blocks_of(x, block_format):
    """ggml's bytes for `x`, and their values."""
    x = x.unflatten(-1, (-1, 32))
    largest = x.gather(-1, x.abs().argmax(-1, keepdim=True))
    d = largest.abs() / 127 if block_format == "q8_0" else largest / -8
    scaled = x * (1 / d)
    if block_format == "q8_0":
        steps = (scaled.double().abs() + 0.5).floor().float() * scaled.sign()
        quants = steps.to(torch.int8).view(torch.uint8)
    else:
        nibbles = (scaled + 8.5).floor().clamp(max=15).to(torch.uint8)
        steps, quants = nibbles.float() - 8, nibbles[..., :16] | nibbles[..., 16:] << 4
    stored = torch.cat([d.half().view(torch.uint8), quants], -1)
    return stored.flatten(-2), (d.half().float() * steps).flatten(-2)


@pytest.mark.parametrize("k_format, v_format", [("q8_0", "q4_0"), ("q4_0", "q8_0")])
def test_blocks_are_ggmls_byte_for_byte(qkv, k_format, v_format):
    (q, k, v), formats = qkv, {"k_format": k_format, "v_format": v_format}
    (k_bytes, k_values), (v_bytes, v_values) = blocks_of(k, k_format), blocks_of(v, v_format)
    caches = [x.new_full((12, 4, 2, x.shape[2]), 255) for x in (k_bytes, v_bytes)]
    heedful.append(k, v, *caches, SLOTS, **formats)
    assert torch.equal(written(caches[0]), k_bytes) and torch.equal(written(caches[1]), v_bytes)
    check(q, k_values, v_values, caches, **formats)


@pytest.mark.parametrize("kv_layout", ["NHD", "HND"])
@pytest.mark.parametrize("dtype, largest", [(torch.int8, 127), (torch.float8_e4m3fn, 448)])
def test_a_scale_for_each_token_is_computed(qkv, kv_layout, dtype, largest):
    (q, *new), outer = qkv, (12, 4, 2) if kv_layout == "NHD" else (12, 2, 4)
    caches = [torch.zeros(*outer, x.shape[2], dtype=dtype) for x in new]
    scales = {"k_scales": torch.full((*outer, 4), math.nan), "v_scales": torch.zeros(*outer, 1)}
    heedful.append(*new, *caches, SLOTS, kv_layout=kv_layout, **scales)
    values = []
    for x, cache, all_scales in zip(new, caches, scales.values(), strict=True):
        own = written(all_scales, kv_layout)
        groups = x.unflatten(-1, (own.shape[2], -1))
        torch.testing.assert_close(own, groups.abs().amax(-1) / largest)
        values.append(
            (written(cache.float(), kv_layout).view_as(groups) * own[..., None]).flatten(2)
        )
        torch.testing.assert_close(values[-1], x, rtol=1 / 16, atol=float(own.max()) / 2)
    check(q, *values, caches, kv_layout, **scales)


@pytest.mark.parametrize(
    "name, dtype", [("fp8_e4m3", torch.float8_e4m3fn), ("fp8_e5m2", torch.float8_e5m2)]
)
def test_8_bit_floats_may_be_bytes_with_a_scale_for_each_head(qkv, name, dtype):
    (q, k, v), scales = qkv, torch.tensor([0.5, 0.125]).view(1, 1, 2, 1)
    caches = [torch.zeros(12, 4, 2, x.shape[2], dtype=torch.uint8).numpy() for x in (k, v)]
    options = {"k_format": name, "v_format": name, "k_scales": scales}
    heedful.append(k, v, *caches, SLOTS, **options)
    assert torch.equal(written(torch.from_numpy(caches[1])), v.to(dtype).view(torch.uint8))
    check(q, (k / scales[0]).to(dtype).float() * scales[0], v.to(dtype).float(), caches, **options)


@pytest.mark.parametrize(
    "dtype, options, error, message",
    [
        (torch.uint8, {}, TypeError, "v_format must say what it holds"),
        (torch.uint8, {"v_format": "q3_k"}, ValueError, "v_format is 'q3_k'"),
        (torch.uint8, {"v_format": "q8_0"}, ValueError, "34"),
        (torch.half, {"v_format": "fp8_e4m3"}, TypeError, "v_format is fp8_e4m3"),
        (torch.half, {"v_scales": torch.ones(1, 1, 2, 1)}, ValueError, "with v_scales must be i8"),
        (torch.int8, {}, ValueError, "v_scale"),
        (torch.int8, {"v_scale": 0.0}, ValueError, "v_scale is 0"),
        (torch.int8, {"v_scales": torch.zeros(1, 1, 2, 1)}, ValueError, "v_scales"),
        (torch.int8, {"v_scales": torch.ones(12, 4, 2, 5)}, ValueError, "v_scales has 5 groups"),
        (torch.int8, {"v_scales": torch.ones(12, 4, 2)}, ValueError, "v_scales has shape"),
        (torch.int8, {"v_scales": torch.ones(12, 3, 2, 1)}, ValueError, "v_scales has shape"),
    ],
)
def test_bad_formats_are_named_and_nothing_is_written(qkv, dtype, options, error, message):
    (q, k, v), caches = qkv, (torch.zeros(12, 4, 2, 64), torch.zeros(12, 4, 2, 32, dtype=dtype))
    with pytest.raises(error, match=message):
        heedful.append(k, v, *caches, SLOTS, **options)
    assert not caches[0].any()
    with pytest.raises(error, match=message):
        heedful.Plan(STARTS, SEQ_LENS, TABLE).run(q, *caches, **options)


@pytest.mark.parametrize(
    "dtype, width, options",
    [
        (torch.uint8, 34, {"v_format": "q8_0"}),
        (torch.uint8, 18, {"v_format": "q4_0"}),
        (torch.int8, 32, {"v_scales": torch.zeros(1, 2, 1, 1)}),
    ],
)
def test_nan_stays_nan_and_what_is_too_large_saturates(dtype, width, options):
    k, v, caches = torch.zeros(2, 1, 32), torch.ones(2, 1, 32), [torch.zeros(1, 2, 1, 32)]
    v[0, 0, 3], v[1] = math.nan, 6e5
    caches.append(torch.zeros(1, 2, 1, width, dtype=dtype))
    heedful.append(k, v, *caches, [0, 1], **options)
    plan = heedful.Plan([0, 2], [2], [[0]], key_ranges=[[[0, 1]], [[1, 2]]])
    out = plan.run(k, *caches, **options)
    assert out[0, 0, 3].isnan() and ((5e5 < out[1]) & (out[1] < 6.1e5)).all()


def test_scales_may_lie_among_their_caches_bytes_but_nothing_may_overlap():
    (k, v), whole = torch.randn(2, 3, 2, 16), torch.zeros(2, 4, 2, 40, dtype=torch.int8)
    k_cache, k_scales, v_cache, v_scales = whole.split([16, 4, 16, 4], 3)
    scales = {"k_scales": k_scales.view(torch.float32), "v_scales": v_scales.view(torch.float32)}
    for caches, change, message in [
        ((k_cache, k_cache), {}, "v_cache must not share memory with k_cache"),
        ((k_cache, v_cache), {"v_scales": scales["k_scales"]}, "v_scales must not share memory"),
        ((k_cache, whole[..., 17:33]), {}, "v_cache must not share memory with k_scales"),
    ]:
        with pytest.raises(ValueError, match=message):
            heedful.append(k, v, *caches, range(3), **scales | change)
    assert not whole.any()
    heedful.append(k, v, k_cache, v_cache, range(3), **scales)
    stored = (k_cache * scales["k_scales"])[0, :3], (v_cache * scales["v_scales"])[0, :3]
    torch.testing.assert_close(stored, (k, v), rtol=0, atol=0.02)
