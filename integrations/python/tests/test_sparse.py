"""Key ranges, key lists and `invariant`, against dense masks in float64."""

import math

import numpy as np
import pytest
import torch
from batches import SEQ_LENS, STARTS, packed, reference, visible_reference
from compilers import compile_whole

import heedful
from heedful import key_ranges


@pytest.mark.parametrize("array", [list, np.array, lambda x: torch.tensor(x).int()])
def test_ranges_may_be_unsorted_overlapping_empty_or_too_long(array):
    tensors, ranges = packed(), [[[5, 99], [0, 2], [9, 3], [1, 3]]] * 12
    plan = heedful.Plan(STARTS, SEQ_LENS, causal=True, key_ranges=array(ranges))
    expected = reference(*tensors, lambda p, j: (j <= p) & ((j < 3) | (j >= 5)))
    torch.testing.assert_close(plan.run_with_lse(*tensors), expected)


def test_constructors_give_their_patterns():
    step = [0, 4, 5], [4, 7]
    assert key_ranges.from_spans(*step, [[(1, 3)], []]) == [[[0, n]] for n in (1, 3, 3, 4, 7)]
    assert key_ranges.first_keys_and_window(*step, first=1, window=2)[2:] == [
        [[0, 3], [0, 0]],
        [[0, 1], [2, 4]],
        [[0, 1], [5, 7]],
    ]
    assert key_ranges.from_parents([0, 3], [8], np.array([-1, 0, 0]))[2] == [[0, 6], [7, 8]]
    visible = torch.tensor([[True, False, True], [False, False, False]])
    assert key_ranges.from_mask(visible) == [[[0, 1], [2, 3]], [[0, 0], [0, 0]]]
    assert key_ranges.from_mask(visible, most_per_query=1) is None


def test_only_some_sequences_are_causal():
    tensors, flags = packed(), torch.tensor([False, True, True, True])
    plan = heedful.Plan(STARTS, SEQ_LENS, key_ranges=key_ranges.causal_for(STARTS, SEQ_LENS, flags))
    expected, _ = reference(*tensors, lambda p, j: (j <= p) | (len(j) == SEQ_LENS[0]))
    torch.testing.assert_close(plan.run(*tensors), expected)


@pytest.mark.parametrize("index_block, list_heads", [(1, 1), (1, 2), (8, 2)])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_a_query_sees_the_keys_that_it_lists(index_block, list_heads, dtype):
    q, k, v = torch.randn(3, 4, 16), torch.randn(60, 2, 16), torch.randn(60, 2, 8)
    lists = torch.rand(3, list_heads, 64 // index_block).argsort()[..., :6].to(dtype)
    lists[..., 0], lists[..., 1] = -1, torch.iinfo(dtype).max // 2 + 4
    listed = (lists[..., None] == torch.arange(60) // index_block).any(2).transpose(0, 1)
    visible = listed.repeat_interleave(4 // list_heads, 0).tril(57)
    plan = heedful.Plan([0, 3], [60], causal=True)
    out = plan.run(q, k, v, key_indices=lists, index_block=index_block)
    torch.testing.assert_close(out, visible_reference(q, k, v, visible))


def test_invariant_rows_have_the_same_bits_for_any_cut():
    q, (k, v) = torch.randn(150, 4, 32), torch.randn(2, 150, 2, 32)

    def attend(start, end):
        plan = heedful.Plan([0, end - start], [end], causal=True, invariant=True)
        return plan.run(q[start:end], k, v)

    pieces = [attend(*cut) for cut in [(0, 100), (100, 101), (101, 104), (104, 150)]]
    assert torch.equal(torch.cat(pieces), attend(0, 150))


@pytest.mark.parametrize(
    "ranges, error, message",
    [
        ([[[0, 1]]] * 11, ValueError, "key_ranges has 11 entries"),
        ([[[0, 1], [-1, 4]]] * 12, ValueError, r"key_ranges\[0\]\[1\] is \[-1, 4\]"),
        (np.full((12, 1, 2), -3), ValueError, r"key_ranges\[0\]\[0\]\[0\] is -3"),
        (np.zeros((12, 1, 3), int), ValueError, r"key_ranges has shape \[12, 1, 3\]"),
        (np.zeros((12, 2), int), ValueError, "3-dimensional"),
        (np.zeros((12, 1, 2)), TypeError, "key_ranges is float64"),
        ([[0, 1]] * 12, TypeError, r"key_ranges\[0\] must be a list of pairs"),
    ],
)
def test_bad_ranges_are_named(ranges, error, message):
    with pytest.raises(error, match=message):
        heedful.Plan(STARTS, SEQ_LENS, key_ranges=ranges)


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"key_indices": torch.zeros(12, 4, 3).int()}, ValueError, "key_indices has shape"),
        ({"key_indices": torch.zeros(12, 3).int()}, ValueError, "key_indices has shape"),
        ({"key_indices": torch.zeros(12, 1, 3)}, TypeError, "key_indices is torch.float32"),
        ({"index_block": 0}, ValueError, "index_block is 0"),
        ({"index_block": 4}, ValueError, "there are no key_indices"),
        ({"soft_cap": 30.0}, TypeError, "soft_cap"),
    ],
)
def test_bad_lists_and_misspelt_options_are_named(options, error, message):
    with pytest.raises(error, match=message):
        heedful.Plan(STARTS, SEQ_LENS).run(*packed(), **options)


@pytest.mark.parametrize("tokens", [2, 64])
@pytest.mark.parametrize("hidden_by", ["causal", "key_ranges", "mask", "bias", "key_indices"])
@pytest.mark.parametrize("poison", [math.inf, math.nan])
def test_a_key_that_a_row_does_not_see_never_touches_it(tokens, hidden_by, poison):
    q, (k, v) = torch.randn(tokens, 2, 16), torch.randn(2, 64, 2, 16)
    visible = torch.ones(tokens, 64, dtype=torch.bool).tril(64 - tokens)
    expected = visible_reference(q, k, v, visible)
    rules = {"causal": True, "key_ranges": key_ranges.from_mask(visible)}
    options = {
        "mask": visible[:, None].long(),
        "bias": visible[:, None].float().log(),
        "key_indices": torch.arange(64).where(visible, -1)[:, None],
    }
    rules, options = ({hidden_by: x[hidden_by]} if hidden_by in x else {} for x in (rules, options))
    k[-1] = v[-1] = poison
    out = heedful.Plan([0, tokens], [64], **rules).run(q, k, v, **options)
    torch.testing.assert_close(out[:-1], expected[:-1])
    assert not out[-1].isfinite().any()


@pytest.mark.parametrize("index_block", [1, 4])
def test_a_key_list_is_a_set(index_block):
    q, (k, v), plan = torch.randn(1, 2, 16), torch.randn(2, 24, 2, 16), heedful.Plan([0, 1], [24])
    repeated, once = (
        plan.run(q, k, v, key_indices=torch.tensor([[entries]]), index_block=index_block)
        for entries in ([2, 0, 0, 2, 0], [2, 0])
    )
    torch.testing.assert_close(repeated, once)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("rules, window", [({"causal": True}, 9), ({"sliding_window": 3}, 3)])
def test_spans_see_both_ways_beside_a_causal_rule(rules, window, compiled):
    q, k, v = torch.randn(3, 9, 2, 16)
    ranges = key_ranges.from_spans([0, 9], [9], [[(2, 5)]])
    visible = torch.ones(9, 9, dtype=torch.bool).tril()
    visible[2:5, 2:5] = True

    def attend():
        return heedful.Plan([0, 9], [9], key_ranges=ranges, **rules).run(q, k, v)

    out = (compile_whole(attend, "eager") if compiled else attend)()
    torch.testing.assert_close(out, visible_reference(q, k, v, visible.triu(1 - window)))


def test_a_mask_over_all_packed_keys_is_refused():
    q, k, v = torch.randn(3, 14, 2, 16)
    mask = torch.block_diag(torch.ones(8, 8), torch.ones(6, 6))[:, None]
    with pytest.raises(ValueError, match="mask"):
        heedful.Plan([0, 8, 14], [8, 6]).run(q, k, v, mask=mask.bool())
    with pytest.raises(TypeError, match="floats are a bias"):
        heedful.Plan([0, 14], [14]).run(q, k, v, mask=mask)
