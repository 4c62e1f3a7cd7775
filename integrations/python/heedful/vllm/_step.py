"""One step of a group of vLLM's layers, and its plans."""

import dataclasses
from typing import Any, NamedTuple

import torch
from vllm import envs
from vllm.v1.attention.backend import AttentionMetadataBuilder, CommonAttentionMetadata

from .. import Plan


class Sight(NamedTuple):
    """What decides which keys a layer sees. One group may have several kinds of layer."""

    # Keys that a query sees on its left, its own included.
    window: int | None
    is_encoder: bool
    # Whether an image's tokens see each other. In Gemma 4's global layers they do not.
    has_spans: bool
    # Whether the window cuts an image span too, as in Gemma 4.
    window_cuts_spans: bool


# For --kv-sharing-fast-prefill, vLLM copies it field by field into a subclass.
@dataclasses.dataclass
class StepMetadata:
    """vLLM's metadata for a step. The first layer of each kind makes the plan of that kind."""

    starts: torch.Tensor
    seq_lens: torch.Tensor
    table: torch.Tensor
    causal: bool | torch.Tensor
    spans: dict[int, list[tuple[int, int]]]
    plans: dict[Sight, Plan] = dataclasses.field(default_factory=dict)

    def plan(self, sight: Sight) -> Plan:
        if sight not in self.plans:
            self.plans[sight] = self._new_plan(sight)
        return self.plans[sight]

    def _new_plan(self, sight: Sight) -> Plan:
        reach = None if sight.window is None else sight.window - 1
        rules: dict[str, Any] = {"window_left": reach, "window_right": reach}
        invariant = bool(envs.VLLM_BATCH_INVARIANT)
        if sight.is_encoder:
            return Plan(self.starts, self.starts.diff(), invariant=invariant, **rules)
        if (self.spans and sight.has_spans) or isinstance(self.causal, torch.Tensor):
            rules = {"key_ranges": self._key_ranges(sight)}
        else:
            rules["causal"] = self.causal
        return Plan(
            self.starts, self.seq_lens, self.table, kv_layout="HND", invariant=invariant, **rules
        )

    def _key_ranges(self, sight: Sight) -> torch.Tensor:
        """One range is enough for a query, since its window and its span both hold its own key."""
        starts, seq_lens = self.starts.long(), self.seq_lens.long()
        owner = torch.repeat_interleave(starts.diff())
        own = torch.arange(len(owner)) + (seq_lens - starts[1:])[owner]
        window = sight.window or int(seq_lens.max())
        causal = torch.as_tensor(self.causal).bool()
        causal = causal[owner] if causal.ndim else causal
        first, end = own + 1 - window, torch.where(causal, own + 1, own + window)

        for seq, spans in self.spans.items() if sight.has_spans else ():
            # A span's last key is part of it.
            for start, last in spans:
                inside = (owner == seq) & (start <= own) & (own <= last)
                end = torch.where(inside, end.clamp(min=last + 1), end)
                if not sight.window_cuts_spans:
                    first = torch.where(inside, first.clamp(max=start), first)
        return torch.stack([first.clamp(min=0), end], -1)[:, None]


class StepBuilder(AttentionMetadataBuilder[StepMetadata]):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> StepMetadata:
        """A common prefix needs no hint: plans find shared pages by themselves."""
        common, requests = common_attn_metadata, common_attn_metadata.num_reqs
        if common.rswa_prefix_lens is not None:
            raise NotImplementedError("Heedful does not serve rswa_prefix_lens")
        return StepMetadata(
            starts=common.query_start_loc_cpu[: requests + 1],
            seq_lens=common.seq_lens[:requests],
            table=common.block_table_tensor[:requests],
            causal=common.causal,
            spans={seq: spans for seq, spans in (common.mm_req_doc_ranges or {}).items() if spans},
        )
