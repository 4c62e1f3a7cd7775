"""What transformers gets for a mask: ranges of keys, in the guise of eager attention's tensor."""

from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from transformers import masking_utils

from .._dispatch import for_operator
from ..ops import named
from ._documents import inside
from ._pattern import Grid, as_key_ranges, visible_keys


def step_mask(**arguments: Any) -> torch.Tensor:
    """Takes what transformers gives to every mask function."""
    batch, tokens, keys = arguments["batch_size"], arguments["q_length"], arguments["kv_length"]
    dtype, padding = arguments.get("dtype", torch.float32), arguments.get("attention_mask")
    key_ranges = ranges = None
    # Ranges are planned on the host, which would have to wait for a GPU to read them.
    is_on_host = torch.device(arguments.get("device") or "cpu").type == "cpu"
    if is_on_host and keys > 0 and (padding is None or padding.shape[:-1] == (batch,)):
        kv_offset, real = arguments.get("kv_offset", 0), None
        if padding is not None:
            # A static cache has more keys than the padding covers; those are not real either.
            real = masking_utils.prepare_padding_mask(padding, keys, kv_offset)
            real = real[:, kv_offset : kv_offset + keys].bool()
        queries = (torch.arange(tokens) + arguments.get("q_offset", 0)).expand(batch, tokens)
        grid = Grid(queries, kv_offset, keys, real)
        function = arguments.get("mask_function", masking_utils.causal_mask_function)
        ranges = visible_keys(function, grid)
    if ranges is None:
        never_none = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        attn_mask = masking_utils.sdpa_mask(**arguments | never_none)
    else:
        key_ranges, attn_mask = as_key_ranges(ranges, grid)

    shape = (batch, 1, tokens, keys)
    if torch.compiler.is_exporting() or torch.jit.is_tracing():
        # These tracers cannot record a subclass. Export drops the values if nothing reads them.
        if torch.compiler.is_dynamo_compiling():
            return _eager_values(attn_mask, key_ranges, shape, dtype)
        # An inference tensor has no version, which alone tells whether the model has changed it.
        with torch._C._InferenceMode(False):
            mask = _eager_values(attn_mask, key_ranges, shape, dtype)
        mask.heedful_parts = attn_mask, key_ranges, mask._version
        return mask
    return StepMask(attn_mask, key_ranges, shape, dtype)


class StepMask(torch.Tensor):
    """One step's mask, with the shape and type of eager attention's but without its memory.

    A model that computes with the mask itself gets eager's values, which are only then built.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls: Any, attn_mask: Any, key_ranges: Any, shape: Any, dtype: torch.dtype) -> Any:
        device = (key_ranges if attn_mask is None else attn_mask).device
        return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)

    def __init__(self, attn_mask: Any, key_ranges: Any, shape: Any, dtype: torch.dtype) -> None:
        # A key is visible if both of these show it. One may be None.
        self.attn_mask, self.key_ranges = attn_mask, key_ranges
        # Eager's mask, once the model has used it, and so may have changed it in place.
        self._values: torch.Tensor | None = None

    def parts(self) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        """The `attn_mask` and `key_ranges` of a call."""
        return (self.attn_mask, self.key_ranges) if self._values is None else (self._values, None)

    def _materialise(self) -> torch.Tensor:
        if self._values is None:
            parts = self.attn_mask, self.key_ranges
            is_built = self.attn_mask is not None and self.attn_mask.is_floating_point()
            self._values = parts[0] if is_built else _eager_values(*parts, self.shape, self.dtype)
            # A compiler that is tracing this mask must keep finding the tensors that it began with.
            if type(self._values) is torch.Tensor:
                self.attn_mask, self.key_ranges = self._values, None
        return self._values

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.heedful.attend_rows_with_lse.default:
            call = named("attend_rows_with_lse", args)
            if isinstance(call.get("attn_mask"), cls):
                call["attn_mask"], key_ranges = call["attn_mask"].parts()
                call["key_ranges"] = inside(key_ranges, call.get("key_ranges"))
                return func(**for_operator(call))
        if func is torch.ops.aten.detach.default:
            attn_mask, key_ranges = args[0].parts()
            return cls(attn_mask, key_ranges, args[0].shape, args[0].dtype)
        args, kwargs = tree_map_only(cls, cls._materialise, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __tensor_flatten__(self) -> tuple[list[str], torch.dtype]:
        names = [name for name in ("attn_mask", "key_ranges") if getattr(self, name) is not None]
        return names, self.dtype

    @staticmethod
    def __tensor_unflatten__(inner: Any, dtype: torch.dtype, shape: Any, strides: Any) -> Any:
        return StepMask(inner.get("attn_mask"), inner.get("key_ranges"), shape, dtype)

    def __repr__(self) -> str:
        return f"StepMask(shape={list(self.shape)})"


def exported_parts(mask: torch.Tensor) -> tuple[torch.Tensor | None, torch.Tensor | None] | None:
    """Like `StepMask.parts`, for a mask that was made while exporting and has not been changed."""
    if torch.compiler.is_dynamo_compiling() or not hasattr(mask, "heedful_parts"):
        return None
    attn_mask, key_ranges, version = mask.heedful_parts
    return (attn_mask, key_ranges) if mask._version == version else None


def _eager_values(attn_mask: Any, key_ranges: Any, shape: Any, dtype: torch.dtype) -> torch.Tensor:
    visible = attn_mask
    if key_ranges is not None:
        keys = torch.arange(shape[3], device=key_ranges.device)
        in_range = ((key_ranges[..., :1] <= keys) & (keys < key_ranges[..., 1:])).any(2)[:, None]
        visible = in_range if visible is None else in_range & visible
    return visible.new_zeros(shape, dtype=dtype).masked_fill(~visible, torch.finfo(dtype).min)
