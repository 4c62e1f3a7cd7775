"""A case file as keyword arguments, and the simpler forms that a function may need it in."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file

from .. import _native
from .._call import OPTIONS, Rules

Arguments = dict[str, Any]

_PER_TOKEN = ("q", "mask", "bias", "key_ranges", "key_indices")
_PER_KEY = ("k", "v", "k_scales", "v_scales")
_PER_SEQUENCE = ("seq_lens", "block_table", "q_offsets", "k_offsets")

# What each argument is when a case does not set it.
DEFAULTS: Arguments = dict.fromkeys((*_PER_TOKEN, *_PER_KEY, *_PER_SEQUENCE, *OPTIONS))
DEFAULTS |= Rules()._asdict() | {"query_start_loc": None}
DEFAULTS |= {"kv_layout": "NHD", "index_block": 1, "k_scale": 1.0, "v_scale": 1.0}


class Case(NamedTuple):
    # Only those that differ from their defaults.
    arguments: Arguments
    expected_out: torch.Tensor
    expected_lse: torch.Tensor | None


def read(path: Path) -> Case:
    options = {
        name: text if name.endswith(("_format", "_layout")) else json.loads(text)
        for name, text in _native.case_options(path).items()
        if name in DEFAULTS
    }
    tensors = {name.removesuffix("_cache"): x for name, x in load_file(path).items()}
    if "expected_out" not in tensors:
        raise ValueError("it has no expected_out")
    expected = tensors.pop("expected_out"), tensors.pop("expected_lse", None)
    for side in "kv":
        # A file may leave out a scale of 1, but a call on int8 must state it.
        if tensors[side].dtype == torch.int8 and f"{side}_scales" not in tensors:
            options.setdefault(f"{side}_scale", 1.0)
    return Case(tensors | options, *expected)


def unpaged(arguments: Arguments) -> Arguments:
    """With each sequence's keys gathered from its pages."""
    arguments = dict(arguments)
    table, heads_first = arguments.pop("block_table"), arguments.pop("kv_layout", None)
    caches = {name: arguments[name] for name in _PER_KEY if name in arguments}
    caches = {name: x.transpose(1, 2) if heads_first else x for name, x in caches.items()}
    pages, page_size = caches["k"].shape[:2]
    lengths = arguments["seq_lens"].long()
    owner = torch.repeat_interleave(lengths)
    keys = torch.arange(len(owner)) - (lengths.cumsum(0) - lengths)[owner]
    # The entries of pages that no query sees may hold anything.
    page = table[owner, keys // page_size].long().clamp(0, max(pages - 1, 0))
    for name, cache in caches.items():
        cache = cache if len(cache) else cache.new_zeros(1, *cache.shape[1:])
        arguments[name] = cache.expand(max(pages, 1), page_size, -1, -1)[page, keys % page_size]
    return arguments


def each_sequence(arguments: Arguments) -> Iterator[Arguments]:
    """A call for each sequence that has new tokens."""
    starts, lengths = arguments["query_start_loc"].tolist(), arguments["seq_lens"].tolist()
    key_starts = [0, *itertools.accumulate(lengths)]
    for seq, (start, end) in enumerate(itertools.pairwise(starts)):
        parts = dict.fromkeys(_PER_TOKEN, slice(start, end))
        parts |= dict.fromkeys(_PER_SEQUENCE, slice(seq, seq + 1))
        if "block_table" not in arguments:
            own = [
                x for x in _PER_KEY if x in arguments and len(arguments[x]) == len(arguments["k"])
            ]
            parts |= dict.fromkeys(own, slice(key_starts[seq], key_starts[seq + 1]))
        call = {name: x[parts[name]] if name in parts else x for name, x in arguments.items()}
        for name in call.keys() & {"mask", "bias"}:
            call[name] = call[name][..., : lengths[seq]]
        if end > start:
            yield call | {"query_start_loc": torch.tensor([0, end - start])}
