"""Plan, append and merge_states, against attention written out in float64."""

import math
import pickle

import numpy as np
import pytest
import torch
from batches import SEQ_LENS, SLOTS, STARTS, TABLE, caches, packed, reference

import heedful


@pytest.mark.parametrize(
    "rules, sees",
    [
        ({}, lambda p, j: j >= 0 * p),
        ({"causal": True}, lambda p, j: j <= p),
        ({"sliding_window": 3}, lambda p, j: (j <= p) & (j > p - 3)),
        ({"window_left": 3, "window_right": 1}, lambda p, j: (j >= p - 3) & (j <= p + 1)),
        ({"causal": True, "chunk": 4}, lambda p, j: (j <= p) & (j // 4 == p // 4)),
    ],
)
def test_rules_choose_the_visible_keys(rules, sees):
    tensors = packed()
    out = heedful.Plan(STARTS, SEQ_LENS, **rules).run_with_lse(*tensors)
    torch.testing.assert_close(out, reference(*tensors, sees))


def test_one_plan_serves_layers_with_different_options():
    tensors, plan = packed(), heedful.Plan(STARTS, SEQ_LENS, causal=True)
    per_head, bias = torch.rand(4).bfloat16(), torch.randn(1, 1, 19)
    for options, expected in [
        ({"scale": 0.5}, {"adjust": lambda s, p, j: 2 * s}),
        ({"softcap": 1.5}, {"adjust": lambda s, p, j: 1.5 * (s / 1.5).tanh()}),
        ({"sinks": torch.nn.Parameter(per_head)}, {"sinks": per_head.double()}),
        (
            {"alibi_slopes": per_head},
            {"adjust": lambda s, p, j: s - per_head.double()[:, None, None] * (p - j)},
        ),
        ({"bias": bias}, {"adjust": lambda s, p, j: s + bias[0, 0, j]}),
        ({"mask": torch.arange(19)[None, None] != 2}, {"sees": lambda p, j: (j <= p) & (j != 2)}),
    ]:
        torch.testing.assert_close(
            plan.run(*tensors, **options), reference(*tensors, **expected)[0]
        )


@pytest.mark.parametrize("kv_layout", ["NHD", "HND"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn])
@pytest.mark.parametrize("indices", [list, np.array, lambda x: torch.tensor(x).int()])
def test_appended_keys_are_found_through_the_block_table(kv_layout, dtype, indices):
    (q, k, v), cache, scales = packed(), caches(dtype, kv_layout), {"k_scale": 0.5, "v_scale": 2.0}
    heedful.append(k, v, *cache, indices(SLOTS), kv_layout=kv_layout, **scales)
    plan = heedful.Plan(*map(indices, (STARTS, SEQ_LENS, TABLE)), causal=True, kv_layout=kv_layout)
    expected, _ = reference(q, (k * 2).to(dtype).float() / 2, (v / 2).to(dtype).float() * 2)
    torch.testing.assert_close(plan.run(q, *cache, **scales), expected)


def test_append_skips_negative_slots_in_an_interleaved_cache():
    cache, (k, v) = torch.zeros(3, 2, 4, 2, 8), torch.randn(2, 2, 2, 8)
    expected = cache.clone()
    expected[1, 0, 2], expected[1, 1, 2] = k[1], v[1]
    heedful.append(k, v, cache[:, 0], cache[:, 1], [-1, 6])
    assert torch.equal(cache, expected)


def test_append_skips_the_padding_page_and_refuses_other_repeats():
    cache, (k, v) = torch.zeros(2, 3, 4, 2, 8), torch.randn(2, 4, 2, 8)
    expected = cache.clone()
    expected[0, 1, 2], expected[1, 1, 2] = k[1], v[1]
    heedful.append(k, v, *cache, [0, 6, 0, 3], padding_page=0)
    assert torch.equal(cache, expected)
    for slots, page in [([0, 6, 0, 3], None), ([0, 6, 6, 3], 0)]:
        with pytest.raises(ValueError, match="a slot holds one token"):
            heedful.append(k, v, *cache, slots, padding_page=page)
    with pytest.raises(ValueError, match="padding_page is -1"):
        heedful.append(k, v, *cache, [0, 1, 2, 3], padding_page=-1)


def test_a_refused_append_writes_nothing():
    (_, k, v), cache = packed(), caches()
    with pytest.raises(ValueError, match="41 new tokens"):
        heedful.append(k, v[1:], *cache, SLOTS)
    frozen = cache[1].numpy()
    frozen.flags.writeable = False
    with pytest.raises(ValueError, match="v_cache is read-only"):
        heedful.append(k, v, cache[0], frozen, SLOTS)
    assert cache[0].isnan().all()


def test_the_cache_is_never_copied():
    # A million pages of a thousand keys would take 512 GB if the strides were not followed.
    cache = torch.randn(1, 1, 2, 64).expand(1 << 20, 1 << 10, 2, 64)
    out = heedful.Plan([0, 1], [3], [[999_999]]).run(torch.randn(1, 2, 64), cache, cache)
    torch.testing.assert_close(out, cache[0, :1])


@pytest.mark.parametrize("page_size", [1, 4])
@pytest.mark.parametrize("order", ["C", "F"])
def test_a_plan_keeps_its_own_copy_of_a_row_that_ends_in_repeats(page_size, order):
    q, cache = torch.randn(1, 2, 8), torch.randn(3, page_size, 2, 8)
    table = np.ones((2, 2000), np.int32, order=order)
    table[0, :2] = 2, 0
    plan, keys = heedful.Plan([0, 1, 1], [300, 0], table), cache[table[0]].flatten(0, 1)[:300]
    table[:] = 0
    assert torch.equal(plan.run(q, cache, cache), heedful.Plan([0, 1], [300]).run(q, keys, keys))


def test_the_unused_part_of_a_block_table_is_neither_read_nor_kept():
    # Reading all of this would take minutes, and keeping it 2 TB.
    table = np.broadcast_to(np.int32(0), (256, 1 << 31))
    plan = heedful.Plan(range(257), [100] * 256, table)
    assert len(pickle.dumps(plan)) < 16 * 256


@pytest.mark.parametrize("many", [range(1 << 40), np.broadcast_to(np.int64(0), 1 << 40)])
def test_sizes_are_checked_before_memory_is_taken(many):
    for arguments, message in [
        ({"seq_lens": many}, "1099511627776 sequences, but the limit is 1048576"),
        ({"query_start_loc": many}, "query_start_loc has 1099511627776 entries"),
        ({"k_offsets": many}, "k_offsets has 1099511627776 entries"),
        ({"key_ranges": many}, "key_ranges has 1099511627776 entries"),
    ]:
        with pytest.raises(ValueError, match=message):
            heedful.Plan(**{"query_start_loc": STARTS, "seq_lens": SEQ_LENS} | arguments)
    with pytest.raises(ValueError, match="slot_mapping has 1099511627776"):
        heedful.append(*packed()[1:], *caches(), many)


def test_a_plan_describes_itself_and_survives_pickling():
    (q, k, v), cache = packed(), caches(kv_layout="HND")
    heedful.append(k, v, *cache, SLOTS, kv_layout="HND")
    plan = heedful.Plan(STARTS, SEQ_LENS, TABLE, sliding_window=1, kv_layout="HND")
    copy = pickle.loads(pickle.dumps(plan))
    assert torch.equal(copy.run(q, *cache), plan.run(q, *cache))
    fields = "sequences=4, tokens=12, keys=42, causal=True, window_left=0, paged=True"
    assert repr(plan) == repr(copy) == f"Plan({fields}, kv_layout='HND')"


def test_a_refill_keeps_the_rules_and_a_refused_one_the_step():
    plan, (q, k, v) = heedful.Plan([0, 1], [5], causal=True), packed()
    plan.run(q, k, v)
    plan.refill(STARTS, SEQ_LENS)
    with pytest.raises(ValueError, match="block_table must be given if and only if"):
        plan.refill(STARTS, SEQ_LENS, TABLE)
    with pytest.raises(ValueError, match="query_start_loc has 2 entries"):
        plan.refill([0, 1], SEQ_LENS)
    torch.testing.assert_close(plan.run(q, k, v), reference(q, k, v)[0])


def test_out_is_written_in_place_and_padding_gives_zeros():
    (q, k, v), plan = packed(), heedful.Plan(STARTS, SEQ_LENS, causal=True)
    out = torch.ones(15, 4, 8)
    returned, lse = plan.run_with_lse(torch.cat([q, q[:3]]), k, v, out=out)
    assert returned is out and torch.equal(out[:12], plan.run(q, k, v))
    assert not out[12:].any() and lse[12:].isneginf().all()
    with pytest.raises(ValueError, match="out must not share memory with q"):
        plan.run(q, k, v, out=q[..., :8])


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"query_start_loc": [0, 6]}, ValueError, "query_start_loc has 2 entries"),
        ({"query_start_loc": [1, 6, 7, 7, 12]}, ValueError, r"query_start_loc\[0\] is 1"),
        ({"query_start_loc": [0, 6, 5, 7, 12]}, ValueError, r"query_start_loc\[2\] is 5"),
        ({"query_start_loc": [0, 6, 7, 7, 13]}, ValueError, "ends at token 13"),
        ({"seq_lens": [6, -1, 3, 14]}, ValueError, r"seq_lens\[1\] is -1"),
        ({"seq_lens": [6, 1 << 40, 3, 14]}, ValueError, "but the limit is"),
        ({"seq_lens": torch.ones(4)}, TypeError, "seq_lens is float32"),
        ({"seq_lens": "many"}, TypeError, "seq_lens must be a list"),
        ({"block_table": TABLE[1:]}, ValueError, "block_table has 3 entries"),
        ({"block_table": np.zeros(4, int)}, ValueError, "2-dimensional"),
        ({"block_table": [[12, 2], *TABLE[1:]]}, ValueError, r"block_table\[0\]\[0\] is 12"),
        ({"block_table": None}, ValueError, r"must be \[keys, kv_heads, dim\]"),
        ({"q_offsets": [0]}, ValueError, "q_offsets has 1 entries"),
        ({"sliding_window": 0}, ValueError, "sliding_window is 0"),
        ({"window_left": -1}, ValueError, "window_left is -1"),
        ({"sliding_window": 2, "window_left": 2}, ValueError, "only one may be"),
        ({"kv_layout": "nhd"}, ValueError, "kv_layout is 'nhd'"),
    ],
)
def test_bad_batches_are_named(change, error, message):
    arguments = {"query_start_loc": STARTS, "seq_lens": SEQ_LENS, "block_table": TABLE} | change
    with pytest.raises(error, match=message):
        heedful.Plan(**arguments).run(packed()[0], *caches())


@pytest.mark.parametrize("array", [torch.clone, torch.Tensor.numpy])
def test_merged_states_equal_attention_to_all_the_keys(array):
    q, k, v = map(array, packed())

    def attend(start, end):
        plan = heedful.Plan([0, 12], [end - start], causal=True, q_offsets=[30], k_offsets=[start])
        return plan.run_with_lse(q, k[start:end], v[start:end])

    outs, lses = zip(attend(0, 9), attend(9, 9), attend(9, 35), attend(35, 42), strict=True)
    torch.testing.assert_close(heedful.merge_states(outs, lses), attend(0, 42))
    with pytest.raises(ValueError, match="states = 4"):
        heedful.merge_states(outs, lses[1:])


@pytest.mark.parametrize("mark", [-math.inf, math.inf])
def test_either_infinity_marks_an_empty_state(mark):
    out, lse = torch.randn(3, 2, 8), torch.randn(3, 2)
    merged = heedful.merge_states([out * math.nan, out], [torch.full_like(lse, mark), lse])
    torch.testing.assert_close(merged, (out, lse))
