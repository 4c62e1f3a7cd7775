"""scaled_dot_product_attention against PyTorch's, in float64."""

import math

import numpy as np
import pytest
import torch
from compilers import compile_whole
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as torch_sdpa

from heedful import scaled_dot_product_attention as sdpa

TOLERANCES = {torch.float32: 5e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def check(q, k, v, attn_mask=None, **options):
    wide = (
        attn_mask.double() if attn_mask is not None and attn_mask.is_floating_point() else attn_mask
    )
    expected = torch_sdpa(q.double(), k.double(), v.double(), wide, **options)
    out = sdpa(q, k, v, attn_mask, **options)
    assert (out.dtype, out.shape) == (q.dtype, expected.shape)
    rms = float(expected.square().mean().sqrt().nan_to_num())
    tolerance = TOLERANCES[q.dtype]
    torch.testing.assert_close(out.double(), expected, rtol=tolerance, atol=tolerance * rms)
    if q.dtype != torch.bfloat16:
        arrays = [None if x is None else x.numpy() for x in (q, k, v, attn_mask)]
        np.testing.assert_array_equal(sdpa(*arrays, **options), out.numpy(), strict=True)


def qkv(tokens=5, keys=9, dtype=torch.float32):
    return [torch.randn(2, 4, n, 16).to(dtype) for n in (tokens, keys, keys)]


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("tokens, keys", [(1, 70), (33, 33), (7, 40), (40, 7)])
@pytest.mark.parametrize("is_causal", [False, True])
def test_causal_is_aligned_to_the_top_left(dtype, tokens, keys, is_causal):
    check(*qkv(tokens, keys, dtype), is_causal=is_causal, scale=0.4)


@pytest.mark.parametrize(
    "q, k, v, enable_gqa",
    [
        ((), (), (), False),
        ((3,), (3,), (3,), False),
        ((3,), (), (1,), False),
        ((1500,), (1500,), (1500,), False),
        ((1500,), (), (), False),
        ((2, 2000), (2, 1000), (2, 1000), True),
        ((2, 4), (2, 1), (2, 1), False),
        ((2, 1), (2, 4), (2, 4), False),
        ((1, 4), (3, 4), (1, 4), False),
        ((3, 4), (4,), (4,), False),
        ((2, 6), (2, 2), (2, 2), True),
        ((2, 6), (1, 2), (2, 3), True),
        ((2, 3, 4), (2, 1, 2), (1, 3, 2), True),
        ((0, 4), (0, 4), (0, 4), False),
        ((2, 0), (2, 0), (2, 0), False),
    ],
)
def test_outer_axes_broadcast_as_in_pytorch(q, k, v, enable_gqa):
    tensors = torch.randn(*q, 3, 8), torch.randn(*k, 5, 8), torch.randn(*v, 5, 6)
    check(*tensors, enable_gqa=enable_gqa)
    check(*tensors, torch.randn(*q, 1, 5), enable_gqa=enable_gqa)


@pytest.mark.parametrize("shape", [(5, 9), (1, 9), (5, 1), (4, 5, 9), (2, 1, 1, 9), (2, 4, 5, 9)])
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_masks_broadcast_and_rows_with_no_key_give_zeros(shape, dtype):
    visible = torch.rand(shape) < 0.6
    visible.view(-1, shape[-1])[-1] = False
    check(*qkv(dtype=dtype), visible)
    check(*qkv(dtype=dtype), torch.randn(shape).masked_fill(~visible, -math.inf).to(dtype))


@pytest.mark.parametrize("shape", [(5, 10), (6, 9), (3, 5, 9), (3, 1, 5, 9), (1, 1, 1, 5, 9)])
def test_a_mask_of_the_wrong_shape_is_refused(shape):
    q, (k, v) = torch.randn(2, 4, 5, 16), torch.randn(2, 2, 4, 9, 16)
    with pytest.raises(ValueError, match="attn_mask has shape"):
        sdpa(q, k, v, torch.ones(shape, dtype=torch.bool))


@pytest.mark.parametrize("tokens", [1, 20])
def test_the_lowest_float_is_a_bias_and_not_a_mask(tokens):
    bias = torch.zeros(2, 1, tokens, 9)
    bias[0, ..., :4] = bias[1] = torch.finfo(torch.float32).min
    check(*qkv(tokens), bias)


def test_a_mask_and_is_causal_both_apply():
    tensors, visible = qkv(), torch.rand(5, 9) < 0.6
    torch.testing.assert_close(
        sdpa(*tensors, visible, is_causal=True), sdpa(*tensors, visible.tril())
    )


@pytest.mark.parametrize("tokens, keys", [(0, 4), (4, 0)])
def test_no_queries_or_no_keys_is_valid(tokens, keys):
    assert torch.equal(sdpa(*qkv(tokens, keys)), torch.zeros(2, 4, tokens, 16))


def test_any_strides_are_honoured():
    q, k, _ = torch.randn(3, 7, 3, 4, 16)[1:].permute(2, 0, 3, 1, 4)
    check(q, k, torch.randn(2, 4, 16, 7).mT, is_causal=True)
    check(q[..., ::2], k[:1, :1, :, :1].expand(2, 4, 7, 8), k[:, :, :1].expand(2, 4, 7, 16))
    check(q, k, k, torch.randn(7, 7, 4).permute(2, 0, 1)[None])


def test_the_result_lies_in_memory_like_the_query():
    q, k, v = qkv()
    assert sdpa(q, k, v).is_contiguous()
    assert sdpa(torch.randn(2, 5, 4, 16).transpose(1, 2), k, v).transpose(1, 2).is_contiguous()


def test_reversed_unaligned_and_read_only_arrays_are_read():
    q, k, v = (x.numpy() for x in qkv())
    unaligned = np.frombuffer(b"\0" + q.tobytes(), np.float32, offset=1).reshape(q.shape)
    k, v = k[::-1, :, ::-1, ::-1], v[:, ::-1]
    np.testing.assert_array_equal(sdpa(unaligned, k, v), sdpa(q, k.copy(), v.copy()))


def test_lazily_negated_tensors_are_read_as_their_values():
    q, k, v = qkv()
    negated = torch.complex(v, v).conj().imag
    assert negated.is_neg()
    assert torch.equal(sdpa(q, k, negated), sdpa(q, k, -v))


def test_autocast_chooses_the_type():
    q, k, v = qkv()
    with torch.autocast("cpu", torch.bfloat16):
        out = sdpa(q, k, v.bfloat16())
    assert torch.equal(out, sdpa(q.bfloat16(), k.bfloat16(), v.bfloat16()))


def test_parameters_and_subclasses_that_change_nothing_are_read():
    class Tagged(torch.Tensor):
        pass

    q, k, v = qkv(dtype=torch.bfloat16)
    assert torch.equal(sdpa(q, torch.nn.Parameter(k), v.as_subclass(Tagged)), sdpa(q, k, v))


@pytest.mark.filterwarnings("ignore:Lower right causal bias")
@pytest.mark.parametrize("tokens, keys", [(3, 10), (1, 10), (6, 6), (7, 4)])
def test_causal_biases_become_offsets(tokens, keys):
    tensors, visible = qkv(tokens, keys), torch.ones(tokens, keys, dtype=torch.bool)
    for bias, diagonal in [(causal_upper_left, 0), (causal_lower_right, keys - tokens)]:
        torch.testing.assert_close(
            sdpa(*tensors, bias(tokens, keys)), torch_sdpa(*tensors, visible.tril(diagonal))
        )


def jagged(lengths, heads):
    parts = [torch.randn(length, heads, 16) for length in lengths]
    return torch.nested.nested_tensor(parts, layout=torch.jagged).transpose(1, 2)


@pytest.mark.parametrize("is_causal", [False, True])
def test_jagged_tensors_are_a_ragged_batch(is_causal):
    q, k, v = jagged([3, 8, 1], 4), jagged([5, 8, 20], 2), jagged([5, 8, 20], 2)
    out = sdpa(q, k, v, is_causal=is_causal, enable_gqa=True)
    assert out.shape == q.shape
    for ours, *tensors in zip(*(x.unbind() for x in (out, q, k, v)), strict=True):
        torch.testing.assert_close(ours, torch_sdpa(*tensors, is_causal=is_causal, enable_gqa=True))
    with pytest.raises(ValueError, match="differ in length"):
        sdpa(q, k, jagged([8, 5, 20], 2), enable_gqa=True)
    with pytest.raises(NotImplementedError, match="attn_mask"):
        sdpa(q, q, q, torch.ones(1, 1, dtype=torch.bool))


class Doubled(torch.Tensor):
    """A subclass whose memory is not its meaning."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        return 2 * result if func is torch_sdpa else result


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"dropout_p": 0.1}, ValueError, "dropout_p is 0.1"),
        ({"query": [[1.0]]}, TypeError, "query is a list"),
        ({"key": torch.zeros(2, 4, 9, 16, device="meta")}, ValueError, "must be on the CPU"),
        ({"query": torch.zeros(2, 4, 5, 16).half()}, TypeError, "must have one type"),
        ({"query": torch.zeros(16)}, ValueError, r"must end in \[tokens, dim\]"),
        ({"query": torch.zeros(2, 4, 5, 8)}, ValueError, "same last axis"),
        ({"query": torch.zeros(3, 4, 5, 16)}, ValueError, "batch axes"),
        ({"query": torch.zeros(2, 8, 5, 16)}, ValueError, "enable_gqa"),
        ({"query": torch.zeros(2, 6, 5, 16), "enable_gqa": True}, ValueError, "must divide"),
        ({"value": torch.zeros(2, 4, 8, 16)}, ValueError, "same number of tokens"),
        ({"value": torch.zeros(2, 4, 9, 1100)}, ValueError, "v_head_dim is 1100"),
        ({"attn_mask": torch.zeros(5, 10)}, ValueError, r"must broadcast to \[2, 4, 5, 9\]"),
        ({"attn_mask": torch.zeros(5, 9).long()}, TypeError, "int64, but must be bool or a float"),
        ({"attn_mask": causal_lower_right(5, 10)}, ValueError, "5 queries and 10 keys"),
        ({"attn_mask": causal_upper_left(5, 9), "is_causal": True}, ValueError, "only one may"),
        ({"attn_mask": torch.zeros(5, 9).to_sparse()}, TypeError, "attn_mask is a torch.sparse"),
        ({"attn_mask": np.ma.zeros((5, 9))}, TypeError, "attn_mask is a MaskedArray"),
        ({"key": torch.zeros(2, 4, 9, 16).as_subclass(Doubled)}, TypeError, "key is a Doubled"),
        ({"key": jagged([9, 9], 4)}, TypeError, "key is a nested tensor"),
        ({"query": jagged([5, 5], 4)}, TypeError, "key must be one with layout=torch.jagged"),
        (dict.fromkeys(("query", "key", "value"), torch.ones(5, 8).double()), TypeError, "float64"),
        ({"scale": math.nan}, ValueError, "scale is NaN"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        sdpa(**dict(zip(["query", "key", "value"], qkv(), strict=True)) | change)


@pytest.mark.parametrize("dim", [640, 1024])
@pytest.mark.parametrize("tokens", [1, 40])
def test_a_vaes_wide_head_is_served(dim, tokens):
    check(*(torch.randn(1, 1, n, dim) for n in (tokens, 40, 40)))


def gradients(function, *tensors, **options):
    leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in tensors]
    with torch.enable_grad():
        out = function(*leaves, **options)
        weights = torch.arange(out.numel()).view(out.shape).sin().to(out.dtype)
        return torch.autograd.grad(out, [x for x in leaves if x.requires_grad], weights)


BLIND_ROW = torch.rand(5, 9) < torch.tensor([0.7, 0.0, 0.7, 0.7, 0.7])[:, None]
GRADIENT_CASES = {
    "causal": ([(2, 4), (2, 4), (2, 4)], 16, [], {"is_causal": True, "scale": 0.4}),
    "grouped and masked": ([(2, 4), (2, 2), (2, 2)], 16, [BLIND_ROW], {"enable_gqa": True}),
    "broadcast": ([(3, 2, 4), (1, 4), (2, 1)], 16, [], {}),
    "a bias that is learnt": (
        [(2, 4), (2, 2), (2, 2)],
        16,
        [torch.randn(4, 1, 9)],
        {"enable_gqa": True},
    ),
    "a V of its own size": ([(4,), (4,), (4,)], 6, [BLIND_ROW], {}),
}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("case", GRADIENT_CASES)
def test_gradients_are_pytorchs(case, compiled):
    (q, k, v), v_dim, mask, options = GRADIENT_CASES[case]
    tensors = torch.randn(*q, 5, 16), torch.randn(*k, 9, 16), torch.randn(*v, 9, v_dim), *mask
    ours = compile_whole(sdpa) if compiled else sdpa
    torch.testing.assert_close(
        gradients(ours, *tensors, **options), gradients(torch_sdpa, *tensors, **options)
    )


def test_gradients_follow_a_causal_bias():
    tensors, visible = qkv(), torch.ones(5, 9, dtype=torch.bool).tril(4)
    ours = gradients(sdpa, *tensors, attn_mask=causal_lower_right(5, 9))
    torch.testing.assert_close(ours, gradients(torch_sdpa, *tensors, attn_mask=visible))
