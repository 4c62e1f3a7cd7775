"""The delta rule and its convolution, in a pool and under FLA's names, against plain recurrences."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from compilers import compile_whole
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from heedful import fla
from heedful.linear import StateBatch, causal_conv, delta_rule

K_HEADS, V_HEADS, K_DIM, V_DIM = 2, 4, 8, 5
STATE = (V_HEADS, K_DIM, V_DIM)
FUNCTIONS = {name: "kda" in name for name in fla.__all__}


def inputs(*tokens, kda=False):
    q, k = (F.normalize(torch.randn(*tokens, K_HEADS, K_DIM), dim=-1) for _ in "qk")
    g = -torch.rand(*tokens, V_HEADS, *[K_DIM] * kda)
    return q, k, torch.randn(*tokens, V_HEADS, V_DIM), g, 2 * torch.rand(*tokens, V_HEADS)


def recurrence(q, k, v, g, beta, state, scale=K_DIM**-0.5):
    """One sequence's outputs, and its state before each token and after the last."""
    q, k = (x.repeat_interleave(V_HEADS // K_HEADS, 1) for x in (q, k))
    out, states = torch.empty_like(v), [state]
    for t in range(len(q)):
        state = state * g[t].exp().view(V_HEADS, -1, 1)
        u = v[t] if beta is None else beta[t, :, None] * (v[t] - (k[t, ..., None] * state).sum(1))
        states.append(state := state + k[t, ..., None] * u[:, None])
        out[t] = scale * (q[t, ..., None] * state).sum(1)
    return out, states


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_row_continues_its_own_state(name):
    (q, k, *rest), initial = inputs(2, 7, kda=FUNCTIONS[name]), torch.randn(2, *STATE)
    before = initial.clone()
    out, final = getattr(fla, name)(3 * q, 2 * k, *rest, 0.3, initial, True, True)
    assert torch.equal(initial, before)
    for row in range(2):
        expected, states = recurrence(*(x[row] for x in (q, k, *rest)), initial[row], 0.3)
        assert_close((out[row], final[row]), (expected, states[-1]))


def test_packed_sequences_have_the_bits_that_they_have_alone():
    x, bounds, initial = inputs(1, 9), [0, 4, 4, 8, 8], torch.randn(4, *STATE)
    out, final = fla.chunk_gated_delta_rule(
        *x, initial_state=initial, output_final_state=True, cu_seqlens=torch.tensor(bounds)
    )
    for index in range(4):
        own = slice(*bounds[index : index + 2])
        alone = fla.fused_recurrent_gated_delta_rule(
            *(y[:, own] for y in x), initial_state=initial[None, index], output_final_state=True
        )
        assert torch.equal(out[:, own], alone[0]) and torch.equal(final[index], alone[1][0])
    assert torch.equal(final[1], initial[1]) and not out[:, 8].any()


def test_defaults_types_and_the_order_of_axes_are_flas():
    q, k, v, g, beta = inputs(1, 5)
    out, state = fla.fused_recurrent_gated_delta_rule(q, k, v, head_first=False)
    assert state is None
    assert_close(
        out[0], recurrence(q[0], k[0], v[0], 0 * g[0], beta[0] ** 0, torch.zeros(STATE))[0]
    )

    halves, initial = [x.bfloat16() for x in (q, k, v, g, beta)], torch.randn(1, *STATE)
    out, state = fla.chunk_gated_delta_rule(*halves, None, initial.mT, True, state_v_first=True)
    expected, states = recurrence(*(x[0].float() for x in halves), initial[0])
    assert_close((out[0], state[0].mT), (expected.bfloat16(), states[-1]))


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"window": None}, TypeError, "window"),
        ({"use_gate_in_kernel": True}, NotImplementedError, "use_gate_in_kernel"),
        ({"g": torch.zeros(1, 5, V_HEADS, K_DIM)}, ValueError, "g has shape"),
        ({"beta": torch.zeros(1, 4, V_HEADS)}, ValueError, "beta"),
        ({"initial_state": torch.zeros(2, *STATE)}, ValueError, "initial_state has shape"),
        ({"cu_seqlens": torch.tensor([0, 6])}, ValueError, r"cu_seqlens\[1\] is 6"),
        ({"cu_seqlens": torch.tensor([0, 3, -1])}, ValueError, r"cu_seqlens\[2\] is -1"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(keywords, error, message):
    with pytest.raises(error, match=message):
        fla.chunk_gated_delta_rule(*inputs(1, 5)[:3], **keywords)


@pytest.mark.parametrize("which", range(6))
def test_no_gradient_is_dropped(which):
    x = [*inputs(1, 3), torch.randn(1, *STATE)]
    x[which].requires_grad_()
    with torch.enable_grad():
        results = [*fla.chunk_gated_delta_rule(*x[:5], None, x[5], True)]
        results.append(delta_rule(*x[:5], x[5].clone(), StateBatch(slots=[0])))
        for result in results:
            with pytest.raises(RuntimeError, match="no (backward pass|autograd formula)"):
                result.sum().backward()


def test_compilers_see_whole_operators():
    def layer(x, bounds, pool, conv_pool):
        batch = StateBatch(bounds, [1, 0])
        v = causal_conv(x[2][0].flatten(1), weight, None, conv_pool, batch).view_as(x[2][0])
        in_pool = delta_rule(x[0][0], x[1][0], v, x[3][0], x[4][0], pool, batch)
        packed = fla.chunk_kda(*x, output_final_state=True, cu_seqlens=bounds)
        return in_pool, pool, conv_pool, packed, fla.fused_recurrent_kda(*x)[0]

    weight = torch.randn(V_HEADS * V_DIM, 4)
    compiled = compile_whole(layer, dynamic=True)
    for bounds in ([0, 3, 7], [0, 9, 11]):
        x, bounds = inputs(1, bounds[-1], kda=True), torch.tensor(bounds)
        pools = [(torch.ones(2, *STATE), torch.ones(2, 3, len(weight))) for _ in range(2)]
        assert_close(compiled(x, bounds, *pools[0]), layer(x, bounds, *pools[1]), rtol=0, atol=0)
    with FlopCounterMode(display=False) as counter:
        fla.chunk_kda(*x)
    assert counter.get_flop_counts()["Global"] == {
        torch.ops.heedful.delta_rule: 6 * 11 * V_HEADS * K_DIM * V_DIM
    }


@pytest.mark.parametrize("value_major", [False, True])
def test_a_step_continues_starts_forks_and_saves_states(value_major):
    (q, k, v, g, _), before = inputs(7), torch.randn(6, *STATE)
    pool = before.mT.contiguous() if value_major else before.clone()
    batch = StateBatch([0, 1, 3, 6], [4, 1, 2], [4, -1, 0], [-1, -1, -1, -1, 3, -1, -1])
    arrays = (x.numpy() for x in (q, k, v, g))
    out = delta_rule(*arrays, None, pool.numpy(), batch, value_major=value_major)

    expected, after = torch.zeros_like(v), before.clone()
    starts = (before[4], torch.zeros(STATE), before[0])
    for own, start, slot in zip(np.s_[:1, 1:3, 3:6], starts, batch.slots, strict=True):
        expected[own], states = recurrence(q[own], k[own], v[own], g[own], None, start)
        after[slot] = states[-1]
    after[3] = states[2]
    assert_close((torch.from_numpy(out), pool.mT if value_major else pool), (expected, after))


@pytest.mark.parametrize("channel_major", [False, True])
def test_the_convolution_continues_from_its_last_inputs(channel_major):
    x, weight, bias, before = (torch.randn(*size) for size in ([6, 9], [9, 4], [9], [3, 3, 9]))
    pool = before.mT.contiguous() if channel_major else before.clone()
    batch = StateBatch(torch.tensor([0, 1, 6]), torch.tensor([2, 0]), torch.tensor([2, -1]))
    out = causal_conv(x, weight, bias, pool, batch, channel_major=channel_major)

    seen = [torch.cat([before[2], x[:1]]), torch.cat([torch.zeros(3, 9), x[1:]])]
    expected = [F.silu(F.conv1d(y.T, weight[:, None], bias, groups=9)).T for y in seen]
    assert_close(out, torch.cat(expected))
    after = torch.stack([seen[1][-3:], before[1], seen[0][-3:]])
    assert torch.equal(pool.mT if channel_major else pool, after)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (StateBatch([0, 2, 4], [0, 2]), "slot 2, but states has 2 slots"),
        (StateBatch([0, 2, 4], [1, 1]), "slot 1 is repeated"),
        (StateBatch([0, 2, 4], [0, -2]), r"slots\[1\] is -2"),
        (StateBatch([0, 2, 4], [0, 1], [1, 1]), "sequence 1 writes it"),
        (StateBatch([0, 2, 4], [0]), "slots has 1 entries"),
        (StateBatch([1, 4], [0]), r"query_start_loc\[0\] is 1"),
    ],
)
def test_a_refused_step_changes_no_state(batch, message):
    pool = torch.ones(2, *STATE)
    with pytest.raises(ValueError, match=message):
        delta_rule(*inputs(4), pool, batch)
    assert (pool == 1).all()


def test_a_pool_must_not_hold_an_input():
    pool = torch.ones(1, 3, 9)
    with pytest.raises(ValueError, match="states must not share memory with x"):
        causal_conv(pool[0], torch.ones(9, 4), None, pool, StateBatch([0, 3], [0]))
