"""flash-attn's functions, against their documented meaning written out in float64."""

import math

import pytest
import torch
from batches import attention
from compilers import compile_whole

from heedful import flash_attn
from heedful.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache

OPTIONS = [
    {},
    {"causal": True, "softmax_scale": 0.4},
    {"window_size": (3, 1), "softcap": 1.5},
    {"window_size": (-1, 2), "alibi_slopes": torch.tensor([0.5, 0.25, 0.1, 0.0])},
    {"causal": True, "window_size": (4, -1), "alibi_slopes": torch.arange(12.0).view(3, 4) / 20},
    {
        "causal": True,
        "window_size": (None, None),
        "alibi_slopes": torch.arange(12.0).view(3, 4) / 20,
    },
]


@pytest.fixture(params=["planned", "listed", "padded"])
def any_route(request, monkeypatch):
    """Lengths that stay on a GPU become key lists or padded rows. Those work on the CPU too."""
    if request.param != "planned":
        monkeypatch.setattr(flash_attn._device_lengths, "stay_on_gpu", lambda *_: True)
    if request.param == "padded":
        monkeypatch.setattr(flash_attn._device_lengths, "_MOST_LISTED_TOKENS", 0)
        monkeypatch.setattr(flash_attn._device_lengths, "_MOST_MASK_BYTES", 120)


def reference(seq, q, k, v, softmax_scale=0.25, causal=False, window_size=(-1, -1), **others):
    """One sequence's `out` and `softmax_lse`."""
    left, right = (math.inf if side is None or side < 0 else side for side in window_size)
    softcap, slopes = others.get("softcap"), others.get("alibi_slopes", torch.zeros(4))

    def adjust(scores, p, j):
        # FlashAttention 2's causal kernel adds a multiple of the key's index, which shows in lse.
        cost = -j if causal and left == math.inf else (j - p).abs()
        scores = softcap * (scores / softcap).tanh() if softcap else scores
        return scores - slopes.expand(3, 4)[seq, :, None, None] * cost

    def sees(p, j):
        return (j - p >= -left) & (j - p <= (0 if causal else right))

    out, lse = attention(q, k, v, sees, adjust, scale=softmax_scale)
    return out, lse.T.nan_to_num(neginf=math.inf)


def stacked(sequences, options):
    states = [reference(seq, *tensors, **options) for seq, tensors in enumerate(sequences)]
    return tuple(torch.stack(parts) for parts in zip(*states, strict=True))


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("tokens, keys", [(4, 11), (9, 5), (2, 0)])
def test_padded_batches(options, tokens, keys):
    q, (k, v) = torch.randn(3, tokens, 4, 16), torch.randn(2, 3, 2, keys, 16).transpose(2, 3)
    out, lse, _ = flash_attn_func(q, k, v, **options, return_attn_probs=True)
    torch.testing.assert_close((out, lse), stacked(zip(q, k, v, strict=True), options))
    assert torch.equal(flash_attn_func(q, k, v, **options), out)


def as_pages(rows):
    """`[3, 15, ..]` as shuffled pages of 5 keys, and their table."""
    table = torch.tensor([[4, 0, 7], [2, 8, 1], [6, 3, 5]], dtype=torch.int32)
    return rows.reshape(9, 5, *rows.shape[2:])[table.flatten().argsort()], table


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("paged", [False, True])
def test_ragged_batches(options, paged, any_route):
    q, rows, lengths = torch.randn(9, 4, 16), torch.randn(2, 3, 15, 2, 16), [7, 2, 15]
    ks, vs = ([x[:n] for x, n in zip(side, lengths, strict=True)] for side in rows)
    (k, table), (v, _) = map(as_pages, rows) if paged else [(torch.cat(x), None) for x in (ks, vs)]
    bounds = torch.tensor([[0, 4, 8, 9], [0, 7, 9, 24]], dtype=torch.int32)
    out, lse, _ = flash_attn_varlen_func(
        q, k, v, *bounds, 4, 15, **options, return_attn_probs=True, block_table=table
    )
    sequences = enumerate(zip(q.split([4, 4, 1]), ks, vs, strict=True))
    outs, lses = zip(*(reference(seq, *x, **options) for seq, x in sequences), strict=True)
    torch.testing.assert_close((out, lse), (torch.cat(outs), torch.cat(lses, 1)))


def test_padding_tokens_and_empty_sequences_give_zeros(any_route):
    q, (k, v) = torch.randn(7, 4, 16), torch.randn(2, 9, 2, 16)
    v[6:], bounds = math.nan, torch.tensor([[0, 0, 2, 5], [0, 2, 2, 6]], dtype=torch.int32)
    out = flash_attn_varlen_func(q, k, v, *bounds, 3, 4)
    torch.testing.assert_close(out[2:5], reference(2, q[2:5], k[2:6], v[2:6])[0])
    assert not out[:2].any() and not out[5:].any()


def rotated(x, angles, interleaved):
    """By complex products, on the first 8 elements of each head."""
    first, second = (slice(0, 8, 2), slice(1, 8, 2)) if interleaved else (slice(0, 4), slice(4, 8))
    turned = torch.complex(x[..., first], x[..., second]) * (1j * angles[:, None]).exp()
    x = x.clone()
    x[..., first], x[..., second] = turned.real, turned.imag
    return x


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("form", ["rows", "paged", "interleaved", "halves"])
def test_new_keys_are_written_to_the_cache_and_seen(options, form, any_route):
    q, (k, v) = torch.randn(3, 2, 4, 16), torch.randn(2, 3, 2, 2, 16)
    rows, held, angles = torch.randn(2, 3, 15, 2, 16), [4, 13, 0], torch.rand(15, 4) * 6
    arguments, caches = {"cache_seqlens": torch.tensor(held, dtype=torch.int32)}, rows.clone()
    order, starts = [0, 1, 2], [0, 0, 0]
    if form == "rows":
        order, starts = [2, 0, 1], [1, 6, 0]
        arguments |= {"cache_batch_idx": torch.tensor(order), "cache_leftpad": torch.tensor(starts)}
    elif form == "paged":
        caches, arguments["block_table"] = [as_pages(x)[0] for x in rows], as_pages(rows[0])[1]
    else:
        arguments |= {"rotary_cos": angles.cos(), "rotary_sin": angles.sin()}
        arguments["rotary_interleaved"] = form == "interleaved"
    state = flash_attn_with_kvcache(
        q, *caches, k, v, **arguments, **options, return_softmax_lse=True
    )

    sequences = []
    for queries, keys, values, row, start, end in zip(q, k, v, order, starts, held, strict=True):
        if "rotary_cos" in arguments:
            keys = rotated(keys, angles[end : end + 2], form == "interleaved")
            at = angles[end : end + (2 if options else 1)]
            queries = rotated(queries, at, form == "interleaved")
        rows[0, row, end : end + 2], rows[1, row, end : end + 2] = keys, values
        sequences.append((queries, *rows[:, row, start : end + 2]))
    torch.testing.assert_close(state, stacked(sequences, options))
    expected = [as_pages(x)[0] for x in rows] if form == "paged" else rows
    torch.testing.assert_close(caches, expected)


def test_a_cache_is_whole_unless_a_length_is_given():
    q, (k, v) = torch.randn(3, 1, 4, 16).half(), torch.randn(2, 3, 9, 2, 16).half()
    assert torch.equal(flash_attn_with_kvcache(q, k, v), flash_attn_func(q, k, v))
    shortened = flash_attn_with_kvcache(q, k, v, cache_seqlens=5)
    assert torch.equal(shortened, flash_attn_func(q, k[:, :5], v[:, :5]))


def test_the_functions_compile_whole():
    def step(q, k, caches, held):
        out = flash_attn_with_kvcache(q, *caches.unbind(), k, k, cache_seqlens=held, causal=True)
        bounds = torch.arange(4) * 2
        packed = (x.flatten(0, 1) for x in (out, k, k))
        return flash_attn_func(out, k, k), flash_attn_varlen_func(*packed, bounds, bounds, 2, 2)

    q, k, caches = torch.randn(3, 2, 4, 16), torch.randn(3, 2, 2, 16), torch.randn(2, 3, 9, 2, 16)
    compiled, held = compile_whole(step), torch.arange(3)
    torch.testing.assert_close(compiled(q, k, caches.clone(), held), step(q, k, caches, held))


@pytest.mark.parametrize(
    "change, message",
    [
        ({"cache_seqlens": 9}, "room for 0 to 9 keys"),
        ({"cache_seqlens": None}, "need all of k, v and cache_seqlens"),
        ({"cache_seqlens": torch.zeros(2).int()}, "cache_seqlens has shape"),
        ({"alibi_slopes": torch.ones(2, 4)}, r"alibi_slopes has shape \[2, 4\]"),
        ({"alibi_slopes": [0.5] * 4}, "alibi_slopes is a list"),
        ({"cache_batch_idx": [2, 0, 1]}, "cache_batch_idx is a list"),
        ({"rotary_cos": torch.ones(9, 4)}, "rotary_sin"),
        ({"q": torch.ones(3, 4, 16)}, "q has shape"),
        ({"softcap": -1.0}, "softcap is -1"),
        ({"softmax_scale": math.nan}, "scale is NaN"),
        ({"q": torch.ones(3, 1, 3, 16)}, "q_heads is 3"),
        ({"q": torch.ones(3, 1, 4, 16).double()}, "q is float64"),
        ({"q": torch.ones(3, 1, 4, 8)}, "head_dim = 8"),
        ({"rotary_cos": torch.ones(2, 4), "rotary_sin": torch.ones(2, 4)}, "rotary_cos ends at 1"),
        ({"cache_leftpad": torch.tensor([0, -1, 0])}, "cache_leftpad has -1"),
    ],
)
def test_bad_arguments_are_named_and_nothing_is_written(change, message, any_route):
    caches, new = torch.zeros(2, 3, 9, 2, 16), torch.ones(3, 1, 2, 16)
    arguments = {"q": torch.ones(3, 1, 4, 16), "k": new, "v": new, "cache_seqlens": 2} | change
    with pytest.raises((TypeError, ValueError), match=message):
        flash_attn_with_kvcache(k_cache=caches[0], v_cache=caches[1], **arguments)
    assert not caches.any()
    with pytest.raises(ValueError, match="dropout_p is 0.1"):
        flash_attn_func(new, new, new, 0.1)


def test_no_check_is_skipped_under_a_compiler():
    caches, new = torch.zeros(2, 1, 9, 2, 16), torch.ones(1, 1, 2, 16)
    compiled = compile_whole(flash_attn_with_kvcache)
    for change, message in [
        (-1, "room for 0 to 9 keys"),
        (9, "room for 0 to 9 keys"),
        (2, "softcap"),
    ]:
        with pytest.raises(ValueError, match=message):
            compiled(new, *caches, new, new, cache_seqlens=torch.tensor([change]), softcap=-1.0)
    assert not caches.any()
    bounds = torch.tensor([[0, 1], [4, 9]])
    for function in (flash_attn_varlen_func, compile_whole(flash_attn_varlen_func)):
        with pytest.raises(ValueError, match=r"cu_seqlens_k\[0\] is 4"):
            function(new[0], *caches[:, 0], *bounds, 1, 5)


def test_padding_rows_may_share_a_page(any_route):
    q, (k, v), caches = (
        torch.randn(3, 1, 4, 16),
        torch.randn(2, 3, 1, 2, 16),
        torch.randn(2, 3, 4, 2, 16),
    )
    step = {"cache_seqlens": torch.tensor([0, 2, 0]), "block_table": torch.tensor([[0], [2], [0]])}
    out = flash_attn_with_kvcache(q, *caches, k, v, **step)
    assert torch.equal(caches[0, 2, 2], k[1, 0])
    torch.testing.assert_close(out[1], reference(1, q[1], *caches[:, 2, :3])[0])


@pytest.mark.parametrize("paged", [False, True])
def test_seqused_k_hides_the_rest_of_a_sequences_keys(paged, any_route):
    q, rows, used = torch.randn(3, 4, 16), torch.randn(2, 3, 15, 2, 16), torch.tensor([7, 0, 15])
    (k, table), (v, _) = map(as_pages, rows) if paged else [(x.flatten(0, 1), None) for x in rows]
    bounds = torch.arange(4), None if paged else torch.arange(4) * 15
    out = flash_attn_varlen_func(q, k, v, *bounds, 1, 15, block_table=table, seqused_k=used)
    expected = [reference(0, q[[seq]], *rows[:, seq, :n])[0] for seq, n in enumerate(used)]
    torch.testing.assert_close(out, torch.cat(expected))
    if not paged:
        with pytest.raises(ValueError, match="cu_seqlens_k gives"):
            flash_attn_varlen_func(q, k, v, *bounds, 1, 99, seqused_k=used + 1)


def test_the_packed_functions_equal_the_others():
    qkv, bounds = torch.randn(2, 5, 3, 4, 16), torch.tensor([0, 5, 10])
    expected, packed = flash_attn_func(*qkv.unbind(2), 0.0, 0.3, True), qkv.flatten(0, 1)
    for out in (
        flash_attn.flash_attn_qkvpacked_func(qkv, 0.0, 0.3, True),
        flash_attn.flash_attn_kvpacked_func(qkv[:, :, 0], qkv[:, :, 1:], 0.0, 0.3, causal=True),
        flash_attn.flash_attn_varlen_qkvpacked_func(packed, bounds, 5, 0.0, 0.3, True),
        flash_attn.flash_attn_varlen_kvpacked_func(
            packed[:, 0], packed[:, 1:], bounds, bounds, 5, 5, softmax_scale=0.3, causal=True
        ),
    ):
        assert torch.equal(out.view_as(expected), expected)
    with pytest.raises(ValueError, match="kv has shape"):
        flash_attn.flash_attn_kvpacked_func(qkv[:, :, 0], qkv)
