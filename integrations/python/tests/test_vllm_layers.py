"""The back end's classes, driven as vLLM drives them, against dense attention in float64.

Where vLLM is not installed, stubs stand in for its base classes.
"""

import dataclasses
import importlib.util
import math
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import vllm_stubs
from batches import attention

import heedful.vllm

if importlib.util.find_spec("vllm") is None:
    vllm_stubs.install()
CommonAttentionMetadata = importlib.import_module(
    "vllm.v1.attention.backend"
).CommonAttentionMetadata
HeedfulBackend = importlib.import_module("heedful.vllm._backend").HeedfulBackend

HEADS, KV_HEADS, DIM, BLOCK = 4, 2, 32, 4
QUERY_LENS, SEQ_LENS, TABLE = [9, 1, 5], [9, 14, 12], [[1, 5, 9, 0], [2, 7, 3, 10], [8, 4, 6, 0]]
SLOTS = [row[j // 4] * 4 + j % 4 for row, n in zip(TABLE, SEQ_LENS, strict=True) for j in range(n)]
SPANS = {0: [(1, 6)], 2: [(0, 2), (8, 10)]}


def step(seq_lens=SEQ_LENS, **fields):
    starts = torch.tensor([0, *QUERY_LENS]).cumsum(0).int()
    common = CommonAttentionMetadata(
        *(starts, starts, torch.tensor(seq_lens).int(), 3, 15, 9, max(seq_lens)),
        *(torch.tensor(TABLE).int(), torch.empty(0)),
        **fields,
    )
    return HeedfulBackend.get_builder_cls()(None, [], None, "cpu").build(0, common)


def layer_impl(**options):
    return HeedfulBackend.get_impl_cls()(HEADS, DIM, 0.2, KV_HEADS, **options)


def reference(q, k, v, sees, seq_lens=SEQ_LENS, **options):
    parts = enumerate(zip(q.split(QUERY_LENS), k.split(seq_lens), v.split(seq_lens), strict=True))
    states = [attention(*qkv, partial(sees, seq), scale=0.2, **options) for seq, qkv in parts]
    return torch.cat([out for out, _ in states])


def through_the_cache(impl, metadata, qkv, layer=None, dtype=torch.float32, extra=0):
    (q, k, v), cache = qkv, torch.zeros(11, KV_HEADS, BLOCK, 2 * DIM + extra, dtype=dtype)
    # One more token stands for padding.
    q, k, v = (torch.cat([x, torch.full_like(x[:1], math.nan)]) for x in (q, k, v))
    impl.do_kv_cache_update(layer, k, v, cache, torch.tensor([*SLOTS, -1]))
    return impl.forward(layer, q, k, v, cache, metadata, torch.empty_like(q))[:-1]


@pytest.fixture
def qkv():
    torch.manual_seed(0)
    return torch.randn(15, HEADS, DIM), *torch.randn(2, 35, KV_HEADS, DIM)


def causal(seq, p, j):
    return j <= p


def in_one_span(seq, p, j):
    return sum((a <= p) & (p <= b) & (a <= j) & (j <= b) for a, b in SPANS.get(seq, [(0, 0)])) > 0


def test_one_step_serves_layers_of_every_kind(qkv):
    metadata, slopes, sinks = step(), [0.5, 0.25, 0.1, 0.0], torch.empty(HEADS)
    distance_cost = torch.tensor(slopes)[:, None, None]
    kinds = [
        ({}, {}),
        ({"sliding_window": 3}, {"sees": lambda seq, p, j: (j <= p) & (j > p - 3)}),
        ({"logits_soft_cap": 1.5}, {"adjust": lambda s, p, j: 1.5 * (s / 1.5).tanh()}),
        ({"alibi_slopes": slopes}, {"adjust": lambda s, p, j: s - distance_cost * (p - j)}),
        ({"sinks": sinks}, {"sinks": sinks}),
    ]
    for options, meaning in kinds:
        impl = layer_impl(**options)
        # vLLM loads the sinks after it has made the layer.
        sinks.normal_()
        expected = reference(*qkv, **{"sees": causal} | meaning)
        torch.testing.assert_close(through_the_cache(impl, metadata, qkv), expected)


@pytest.mark.parametrize("window_cuts_spans", [False, True])
def test_image_spans_see_each_other(qkv, window_cuts_spans):
    def sees(seq, p, j):
        near, spanned = j > p - 3, in_one_span(seq, p, j)
        return ((j <= p) & near) | (spanned & near if window_cuts_spans else spanned)

    layer = SimpleNamespace(mm_prefix_clamp_sliding_window=window_cuts_spans)
    out = through_the_cache(layer_impl(sliding_window=3), step(mm_req_doc_ranges=SPANS), qkv, layer)
    torch.testing.assert_close(out, reference(*qkv, sees))


def test_a_layer_that_wants_no_spans_is_causal(qkv):
    metadata = step(mm_req_doc_ranges=SPANS)
    for use_mm_prefix in (True, False):
        layer = SimpleNamespace(use_mm_prefix=use_mm_prefix)
        out = through_the_cache(layer_impl(), metadata, qkv, layer)
    torch.testing.assert_close(out, reference(*qkv, causal))
    with pytest.raises(NotImplementedError, match="doc_range_segments"):
        through_the_cache(layer_impl(), metadata, qkv, SimpleNamespace(doc_range_segments=True))


def test_a_step_can_be_copied_as_fast_prefill_copies_it(qkv):
    metadata = step()
    copy = object.__new__(type("FastPrefill", (type(metadata),), {}))
    for field in dataclasses.fields(metadata):
        setattr(copy, field.name, getattr(metadata, field.name))
    torch.testing.assert_close(through_the_cache(layer_impl(), copy, qkv), reference(*qkv, causal))


def test_a_vllm_that_was_not_checked_is_refused(monkeypatch):
    monkeypatch.setenv("HEEDFUL_VLLM", "1")
    monkeypatch.setattr("vllm.__version__", "0.37.0")
    with pytest.raises(NotImplementedError, match="version is 0.37.0"):
        heedful.vllm.register()


def test_each_request_may_have_its_own_causality(qkv):
    out = through_the_cache(layer_impl(), step(causal=torch.tensor([False, True, True])), qkv)
    torch.testing.assert_close(out, reference(*qkv, lambda seq, p, j: (j <= p) | (seq == 0)))


def test_an_encoder_reaches_both_ways_and_has_no_cache(qkv):
    (q, k, v), impl = (x[:15] for x in qkv), layer_impl(attn_type="encoder_only", sliding_window=3)
    out = impl.forward(None, q, k, v, torch.empty(0), step(QUERY_LENS), torch.empty_like(q))
    expected = reference(q, k, v, lambda seq, p, j: (p - j).abs() < 3, seq_lens=QUERY_LENS)
    torch.testing.assert_close(out, expected)


@pytest.mark.parametrize("scales", [[0.5], [0.5, 0.125]])
@pytest.mark.parametrize(
    "name, dtype", [("fp8", torch.float8_e4m3fn), ("fp8_e5m2", torch.float8_e5m2)]
)
def test_8_bit_floats_use_the_layers_scales(qkv, name, dtype, scales):
    (q, k, v), factor = qkv, torch.tensor(scales)[:, None]
    layer = SimpleNamespace(_k_scale=factor[:, 0], _k_scale_float=scales[0])
    layer._v_scale, layer._v_scale_float = 2 * factor[:, 0], 2 * scales[0]
    out = through_the_cache(layer_impl(kv_cache_dtype=name), step(), qkv, layer, torch.uint8)
    k, v = ((x / scale).to(dtype).float() * scale for x, scale in ((k, factor), (v, 2 * factor)))
    torch.testing.assert_close(out, reference(q, k, v, causal))


@pytest.mark.parametrize(
    "name, dtype, largest",
    [("int8_per_token_head", torch.int8, 127), ("fp8_per_token_head", torch.uint8, 448)],
)
def test_each_token_and_head_may_have_a_scale(qkv, name, dtype, largest):
    def stored(x):
        scale = x.abs().amax(-1, keepdim=True) / largest
        steps = (x / scale).round() if largest == 127 else (x / scale).to(torch.float8_e4m3fn)
        return steps.float() * scale

    out = through_the_cache(layer_impl(kv_cache_dtype=name), step(), qkv, None, dtype, extra=8)
    torch.testing.assert_close(out, reference(qkv[0], stored(qkv[1]), stored(qkv[2]), causal))


@pytest.mark.parametrize(
    "options, name",
    [
        ({"kv_cache_dtype": "nvfp4"}, "nvfp4"),
        ({"dual_chunk_attention_config": {}}, "dual_chunk_attention_config"),
    ],
)
def test_what_is_not_served_is_refused_when_the_layer_is_made(options, name):
    with pytest.raises(NotImplementedError, match=name):
        layer_impl(**options)
