"""The step of `flash_attn_with_kvcache`: check everything, then write, then attend."""

from typing import Any, NamedTuple

import torch
from torch.utils.flop_counter import register_flop_formula

from .._append import append
from .._call import Layout
from . import _device_lengths, _host_lengths
from ._limits import within
from ._rotary import rotated
from ._scores import Scores, State, joined


class Arguments(NamedTuple):
    q: torch.Tensor
    k_cache: torch.Tensor
    v_cache: torch.Tensor
    # [batch]: the keys that each sequence has before this step.
    held: torch.Tensor
    k: torch.Tensor | None
    v: torch.Tensor | None
    rotary_cos: torch.Tensor | None
    rotary_sin: torch.Tensor | None
    first_keys: torch.Tensor | None
    # Without one, each sequence has its own row of the cache as its one page.
    table: torch.Tensor | None
    rotary_interleaved: bool


def attend(
    step: Arguments, scores: Scores, with_lse: bool
) -> tuple[torch.Tensor, torch.Tensor | None]:
    q, k_cache, v_cache, held, k, v, cos, sin, first_keys, table, interleaved = step
    batch, tokens, _, _ = q.shape
    stays = _device_lengths.stay_on_gpu(q, held, table, first_keys)
    if table is None:
        table = torch.arange(batch, device=q.device if stays else "cpu")[:, None]
    held, table, first_keys = (_moved(x, q, stays) for x in (held, table, first_keys))
    new_keys, room = 0 if k is None else k.shape[1], k_cache.shape[1] * table.shape[1]
    seq_lens = within(held + new_keys, new_keys, room, _NO_ROOM)
    if first_keys is not None:
        first_keys = within(
            first_keys, 0, room, "cache_leftpad has {value}, but a row has {limit} keys"
        )

    positions = (seq_lens - new_keys)[:, None] + torch.arange(new_keys, device=held.device)
    if k is not None and cos is not None and sin is not None:
        k = rotated(k, positions, cos, sin, interleaved)
        # Queries that all see every key all stand at the first new position.
        stride = int(scores.causal or scores.left is not None or scores.right is not None)
        at = (seq_lens - new_keys)[:, None] + stride * torch.arange(tokens, device=held.device)
        q = rotated(q, at, cos, sin, interleaved)

    if stays:
        # The real calls read the cache as they are made, so one with no keys stands in for them.
        layout = Layout([0], [], [])
        layers = [scores.groups(batch)[0][1].layer(layout, q.flatten(0, 1), k_cache, v_cache)]
    else:
        layers = _host_lengths.layers_of_rows(
            q, k_cache, v_cache, seq_lens, table, first_keys, scores
        )
    if k is not None and v is not None:
        for layer in layers:
            layer.check()
        page_size = k_cache.shape[1]
        slots = table.gather(1, positions // page_size) * page_size + positions % page_size
        slots = slots.where((seq_lens - held == new_keys)[:, None], -1)
        append(k, v, k_cache, v_cache, _moved(_last_of_each(slots.flatten()), q, True))

    first_keys = torch.zeros_like(seq_lens) if first_keys is None else first_keys
    if stays:
        starts = torch.arange(batch + 1, device=q.device) * tokens
        keys = _device_lengths.Batch(starts, first_keys, seq_lens, table, tokens, room)
        out, lse = _device_lengths.attend(q.flatten(0, 1), k_cache, v_cache, keys, scores)
    else:
        out, lse = joined([layer.run() for layer in layers])
    out = out.unflatten(0, (batch, tokens))
    if not with_lse:
        return out, None
    first_queries = (seq_lens - first_keys - tokens).to(q.device)
    own = first_queries[:, None] + torch.arange(tokens, device=q.device)
    seqs = torch.arange(batch, device=q.device)[:, None]
    lse = scores.softmax_lse(lse.unflatten(0, (batch, tokens)), seqs, own, room)
    return out, lse.mT.contiguous()


_NO_ROOM = (
    "cache_seqlens and the new keys make {value}, but a sequence has room for 0 to {limit} keys"
)


def _moved(indices: Any, q: torch.Tensor, to_query: bool) -> Any:
    if indices is None:
        return None
    return indices.to(
        q.device if to_query else "cpu", torch.int64, non_blocking=to_query and q.is_cuda
    )


def _last_of_each(slots: torch.Tensor) -> torch.Tensor:
    """Padding rows share a page. As in flash-attn, one of the tokens that name a slot is kept."""
    in_order, order = slots.sort(stable=True)
    in_order[:-1].masked_fill_(in_order[:-1] == in_order[1:], -1)
    return slots.scatter(0, order, in_order)


def attend_traced(step: Arguments, scores: Scores) -> State:
    """A tracer sees one operator, so that no check is skipped and none comes after the write."""
    scale = None if scores.scale is None else torch.as_tensor(scores.scale, dtype=torch.float64)
    out, lse = torch.ops.heedful.attend_with_kvcache(*step, scale, *scores[1:])
    return out, lse


def _kernel(*arguments: Any) -> Any:
    count = len(Arguments._fields)
    return attend(Arguments(*arguments[:count]), Scores(*arguments[count:]), with_lse=True)


def _empty_state(q: torch.Tensor, k_cache: Any, v_cache: torch.Tensor, *others: Any) -> State:
    batch, tokens, heads, _ = q.shape
    lse = q.new_empty(batch, heads, tokens, dtype=torch.float32)
    return q.new_empty(batch, tokens, heads, v_cache.shape[3]), lse


def _flops(q: Any, k_cache: Any, v_cache: Any, *others: Any, out_shape: Any) -> int:
    table = others[Arguments._fields.index("table") - 3]
    room = k_cache[1] * (1 if table is None else table[1])
    return int(2 * q[0] * q[1] * q[2] * room * (q[3] + v_cache[3]))


torch.library.custom_op(
    "heedful::attend_with_kvcache",
    _kernel,
    schema="(Tensor q, Tensor(k!) k_cache, Tensor(v!) v_cache, Tensor held, Tensor? k, Tensor? v,"
    " Tensor? rotary_cos, Tensor? rotary_sin, Tensor? first_keys, Tensor? table,"
    " bool rotary_interleaved, Tensor? scale, bool causal, SymInt? left, SymInt? right,"
    " float? softcap, Tensor? alibi_slopes) -> (Tensor, Tensor)",
    mutates_args=("k_cache", "v_cache"),
    tags=[torch.Tag.cudagraph_unsafe],
).register_fake(_empty_state)
register_flop_formula(torch.ops.heedful.attend_with_kvcache)(_flops)
