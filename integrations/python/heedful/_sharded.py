"""PyTorch's DTensors. Batches and heads are independent, so each rank attends to its own."""

import math
import sys
from collections.abc import Callable
from typing import Any

from ._arrays import AnyArray

_HEADS = -3


def is_sharded(array: AnyArray) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(array, module.DTensor)


def attend_sharded(
    attend: Callable[..., AnyArray],
    query: AnyArray,
    key: AnyArray,
    value: AnyArray,
    attn_mask: AnyArray,
    *options: Any,
) -> AnyArray:
    """The result is sharded as the query is. Any other sharding is gathered first."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
    from torch.nn.attention.bias import CausalBias

    mesh = query.device_mesh
    # For each axis of the mesh, the query's axis that it cuts, counted from the end.
    cuts = [x.dim % query.ndim - query.ndim if type(x) is Shard else None for x in query.placements]

    def size(tensor: AnyArray, axis: int) -> int:
        return int(tensor.shape[axis]) if tensor.ndim >= -axis else 1

    def may_cut(axis: int) -> bool:
        parts = math.prod(mesh.size(index) for index, cut in enumerate(cuts) if cut == axis)
        sizes = {size(key, axis), size(value, axis)} - {1, size(query, axis)}
        # A group of query heads must stay with its own key head.
        return axis <= _HEADS and all(axis == _HEADS and n % parts == 0 for n in sizes)

    cuts = [
        cut if cut is not None and may_cut(cut) and size(query, cut) > 1 else None for cut in cuts
    ]

    def local(tensor: AnyArray) -> AnyArray:
        if tensor is None or isinstance(tensor, CausalBias):
            return tensor
        if not is_sharded(tensor):
            tensor = DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim)
        whole: list[tuple[Any, Any]] = [
            (Replicate(), Replicate() if cut is None else Partial()) for cut in cuts
        ]
        own = [
            (Shard(tensor.ndim + cut),) * 2 if cut is not None and size(tensor, cut) > 1 else both
            for cut, both in zip(cuts, whole, strict=True)
        ]
        # What all ranks share gets the sum of their gradients.
        placements, of_grad = zip(*own, strict=True)
        return tensor.redistribute(mesh, placements).to_local(grad_placements=of_grad)

    out = attend(*map(local, (query, key, value, attn_mask)), *options)
    shape = list(out.shape)
    for cut in cuts:
        if cut is not None:
            shape[cut] = size(query, cut)
    placements = [Replicate() if cut is None else Shard(out.ndim + cut) for cut in cuts]
    steps = tuple(math.prod(shape[axis + 1 :]) for axis in range(out.ndim))
    whole_shape = sys.modules["torch"].Size(shape)
    return DTensor.from_local(out.contiguous(), mesh, placements, shape=whole_shape, stride=steps)
