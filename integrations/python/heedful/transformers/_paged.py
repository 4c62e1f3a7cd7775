"""`generate_batch`, whose paged cache is written and read in place."""

import functools
from typing import Any, NamedTuple

import torch
from transformers.generation.continuous_batching import (
    ContinuousBatchingManager,
    PagedAttentionCache,
)

from .._arrays import is_on_gpu
from .._call import Keywords, Layout, Rules
from .._plan import Plan


class Pages(NamedTuple):
    """What a layer of full attention gets in place of a copy of all its keys."""

    # The new ones, which the model must hand on as they are.
    key: torch.Tensor
    value: torch.Tensor
    k_cache: torch.Tensor
    v_cache: torch.Tensor
    # The slot of every key of every sequence, or nothing if all keys are new.
    slots: torch.Tensor


@functools.cache
def serve_continuous_batching() -> None:
    """It knows its back ends by name, and gathers the keys for any that is not FlashAttention."""
    switch = ContinuousBatchingManager.switch_to_cb_friendly_attn
    update = PagedAttentionCache.update

    @functools.wraps(switch)
    def keep_heedful(self: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if model.config._attn_implementation != "heedful":
            switch(self, model, *args, **kwargs)

    @functools.wraps(update)
    def update_in_place(self: Any, key: Any, value: Any, layer_idx: int, kwargs: Keywords) -> Any:
        if self.config._attn_implementation != "heedful":
            return update(self, key, value, layer_idx, kwargs)
        allocator, kwargs["heedful_pages"] = self.layer_to_allocator[layer_idx], True
        # A sliding layer's cache is a ring, and a latent one is expanded by the model.
        if not allocator.supports_block_table or is_on_gpu(key):
            return update(self, key, value, layer_idx, kwargs)
        # With no slots to read, it only writes.
        slots = kwargs["read_index"][allocator.index]
        kwargs["read_index"] = {allocator.index: slots[:0]}
        key, value = update(self, key, value, layer_idx, kwargs)
        k_cache, v_cache = allocator.get_cache_for_block_table(layer_idx)
        kwargs["heedful_pages"] = Pages(key, value, k_cache, v_cache, slots)
        return key, value

    ContinuousBatchingManager.switch_to_cb_friendly_attn = keep_heedful
    PagedAttentionCache.update = update_in_place


def attend_step(
    layer: str, query: Any, key: Any, value: Any, keywords: Keywords, options: Keywords
) -> torch.Tensor:
    """One row holds all the step's sequences, which are causal. It takes the keywords it uses."""
    pages, window = keywords.pop("heedful_pages"), keywords.pop("sliding_window", None)
    starts, key_starts = keywords.pop("cu_seq_lens_q"), keywords.pop("cu_seq_lens_k")
    for name in ("read_index", "write_index", "logits_indices", "logits_processor_args"):
        keywords.pop(name, None)
    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
    table = None
    if isinstance(pages, Pages) and len(pages.slots):
        if key is not pages.key or value is not pages.value:
            raise NotImplementedError(
                f"{layer} changes its keys after the cache has them, so generate_batch needs "
                'attn_implementation="sdpa"'
            )
        k, v, page_size = pages.k_cache, pages.v_cache, pages.k_cache.shape[1]
        longest = keywords["max_length_k"]
        firsts = key_starts[:-1, None] + torch.arange(0, longest, page_size)
        table = pages.slots[firsts.clamp(max=len(pages.slots) - 1)] // page_size
    rules = Rules(causal=True, window_left=None if window is None else window - 1)
    plan = Plan._fixed(rules, Layout(starts, key_starts.diff(), table))
    return plan.run(q, k, v, **options)[None]
