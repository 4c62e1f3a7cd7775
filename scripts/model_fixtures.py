#!/usr/bin/env python3
"""Records the attention that transformers runs for each config in the model tests.

Each model is built on the meta device and run on two tokens. What reaches the attention function
is written down, so no rule of any family is repeated here. Needs torch and transformers.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers.masking_utils import eager_mask

FOLDER = Path(__file__).resolve().parent.parent / "attention" / "tests" / "models"
# Masks are sampled at these query positions of a sequence that outruns every window and chunk.
KEYS = 40_000
PROBES = (0, 20_000, 29_999)

# Layers that keep a state in place of keys, and feed-forward blocks. They pass their input on.
SKIPPED = (
    "Experts",
    "GatedDeltaNet",
    "DeltaAttention",
    "Mamba2Mixer",
    "MambaLayer",
    "V4SparseMoeBlock",
)

Json = dict[str, Any]
MaskFunction = Callable[..., torch.Tensor]


class NoWeights(TorchFunctionMode):
    """Gives zeros wherever a real tensor meets a weight, which has a shape but no memory."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Json | None = None
    ) -> Any:
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if len({tensor.is_meta for tensor in tensors}) < 2:
            return func(*args, **kwargs)
        args, kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
        return tree_map_only(torch.Tensor, real_zeros, func(*args, **kwargs))


def real_zeros(tensor: torch.Tensor) -> torch.Tensor:
    return torch.zeros(tensor.shape, dtype=tensor.dtype)


class Recorder:
    """Stands in for eager attention and its masks, and notes what each layer asks of them."""

    def __init__(self) -> None:
        self.layers: list[Json] = []
        self.indices: list[int] = []
        self.lists: list[int] | None = None
        self.masks: list[tuple[torch.Tensor, MaskFunction]] = []

    def mask(self, mask_function: MaskFunction, **options: Any) -> torch.Tensor:
        options.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
        mask: torch.Tensor = eager_mask(mask_function=mask_function, **options)
        self.masks.append((mask, mask_function))
        return mask

    def visible(self, mask: torch.Tensor) -> list[list[int]] | None:
        """None if the layer has made a mask of its own, from its key lists or compressed keys."""
        # Falcon adds ALiBi to its one mask, which makes another tensor of it.
        functions = [f for built, f in self.masks if built is mask or len(self.masks) == 1]
        return [visible_keys(functions[0], query) for query in PROBES] if functions else None

    def attention(
        self,
        module: Any,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        mask: torch.Tensor,
        **options: Any,
    ) -> tuple[torch.Tensor, None]:
        batch, q_heads, tokens, head_dim = q.shape
        if q_heads % k.shape[1]:
            raise ValueError("the query heads do not fall into whole groups")
        self.indices.append(module.layer_idx)
        is_sparse = options.get("block_indices") is not None
        self.layers.append(
            {
                "heads": [q_heads, k.shape[1]],
                "dims": [head_dim, v.shape[-1]],
                "scale": options["scaling"],
                "softcap": options.get("softcap"),
                "sinks": options.get("s_aux") is not None,
                "slopes": slopes(mask[0, :, -1]) if mask.shape[1] > 1 and not is_sparse else None,
                "visible": self.visible(mask),
            }
            | self.sparsity(module, options)
        )
        return q.new_zeros(batch, tokens, q_heads, v.shape[-1]), None

    def sparsity(self, module: Any, options: Json) -> Json:
        """The sizes that a layer's indexer and compressor were built with."""
        if compressor := getattr(module, "compressor", None):
            listed = getattr(compressor.indexer, "index_topk", None)
            return {"compressed": [compressor.compress_rate, listed]}
        if options.get("block_indices") is not None:
            return {"lists": [module.indexer.topk_blocks, module.indexer.block_size]}
        if options.get("indices") is None:
            return {}
        # A layer with no indexer takes the lists of the one before.
        if indexer := module.indexer:
            pool = getattr(indexer, "index_kpool", 1)
            tail = getattr(indexer, "index_kpool_always_select_tail", False)
            self.lists = [indexer.index_topk // pool + tail, pool]
        return {"lists": self.lists}

    def bloom_attention(self, module: Any, _args: Any, inputs: Json) -> None:
        """BLOOM multiplies inside its module, and never calls the attention function."""
        self.indices.append(module.layer_idx)
        self.layers.append(
            {
                "heads": [module.num_heads] * 2,
                "dims": [module.head_dim] * 2,
                "scale": module.inv_norm_factor,
                "softcap": None,
                "sinks": False,
                "slopes": slopes(module.beta * inputs["alibi"][:, 0]),
                "visible": self.visible(inputs["attention_mask"]),
            }
        )


def visible_keys(mask_function: MaskFunction, query: int) -> list[int]:
    """The start and the end of the keys that a query sees."""
    zero = torch.tensor(0)
    row = mask_function(zero, zero, torch.tensor(query), torch.arange(KEYS))
    keys = row.expand(KEYS).nonzero().flatten()
    start, end = int(keys[0]), int(keys[-1]) + 1
    if len(keys) != end - start:
        raise SystemExit(f"query {query} sees keys that are not one range")
    return [start, end]


def slopes(bias: torch.Tensor) -> list[float]:
    """ALiBi's slopes, from a `[heads, keys]` bias."""
    return [float(f"{slope:.7g}") for slope in (bias[:, 1] - bias[:, 0]).tolist()]


def build(fields: Json) -> Any:
    """The model that transformers makes of a `config.json` with these fields."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(fields))
        whole = transformers.AutoConfig.from_pretrained(folder)
    # Some text models can be built only within their wrapper.
    is_alone = type(whole.get_text_config()) in transformers.MODEL_MAPPING
    config = whole.get_text_config() if is_alone else whole
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(
            config, attn_implementation="eager", dtype=torch.float32
        )
    model = model if is_alone else model.language_model
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, real_zeros(buffer))
        if type(module).__name__.endswith(SKIPPED):
            module.forward = lambda hidden_states, *_args, **_options: hidden_states
    return model.eval()


def observe(fields: Json) -> Json:
    """The distinct layers and their order, or the sort of error that transformers raises."""
    recorder = Recorder()
    transformers.AttentionInterface.register("eager", recorder.attention)
    transformers.AttentionMaskInterface.register("eager", recorder.mask)
    try:
        model = build(fields)
        for module in model.modules():
            if type(module).__name__ == "BloomAttention":
                module.register_forward_pre_hook(recorder.bloom_attention, with_kwargs=True)
        with torch.no_grad(), NoWeights():
            model(inputs_embeds=torch.zeros(1, 2, model.config.hidden_size), use_cache=False)
    except Exception as error:  # noqa: BLE001 - transformers has no one type for a bad config.
        print(f"{fields}: {error!r:.300}", file=sys.stderr)
        return {"refused": type(error).__name__}
    layers = recorder.layers
    distinct = [layer for i, layer in enumerate(layers) if layer not in layers[:i]]
    return {
        "positions": getattr(model.config, "max_position_embeddings", None),
        "indices": recorder.indices,
        "order": [distinct.index(layer) for layer in layers],
        "layers": distinct,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="compare, and write nothing")
    check = parser.parse_args().check
    transformers.logging.set_verbosity_error()

    configs = json.loads((FOLDER / "configs.json").read_text())
    observed = {name: observe(fields) for name, fields in configs.items()}
    path = FOLDER / "transformers.json"
    if check:
        recorded = json.loads(path.read_text())["models"]
        changed = [name for name in observed if observed[name] != recorded.get(name)]
        print(f"{len(changed)} of {len(observed)} configs differ", *changed, sep="\n")
        return 1 if changed else 0

    head = {"version": transformers.__version__, "keys": KEYS, "probes": PROBES}
    rows = ",\n".join(f"{json.dumps(name)}: {json.dumps(seen)}" for name, seen in observed.items())
    path.write_text(f'{json.dumps(head)[:-1]}, "models": {{\n{rows}\n}}}}\n')
    return 0


if __name__ == "__main__":
    sys.exit(main())
