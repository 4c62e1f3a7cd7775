"""The keywords that reach an attention function and mean nothing to it.

A model hands every keyword that it does not use itself to each of its layers.
"""

from typing import Any

# The mask already says what these say.
_IN_THE_MASK = ("sliding_window", "cu_seq_lens_q", "cu_seq_lens_k")

_UNRELATED = (
    # Positions and lengths, which the mask and the rotated keys already reflect.
    "cache_position",
    "max_length_k",
    "max_length_q",
    "position_ids",
    "seq_idx",
    # Requests to other parts of the model.
    "deterministic",
    "interpolate_pos_encoding",
    "labels",
    "logits_to_keep",
    "num_items_in_batch",
    "return_dict",
    "return_loss",
    "shift_labels",
    "use_cache",
    # Inputs that tokenizers and processors make for other parts.
    "grid_thw",
    "input_features",
    "input_ids",
    "mm_token_type_ids",
    "special_tokens_mask",
    "token_type_ids",
)
_UNRELATED_PREFIXES = ("audio_", "decoder_", "image_", "output_", "pixel_", "video_", "vision_")


def refuse_unknown(layer: str, keywords: dict[str, Any], has_mask: bool) -> None:
    for name, value in keywords.items():
        if value is None or name in _UNRELATED or name.startswith(_UNRELATED_PREFIXES):
            continue
        if name not in _IN_THE_MASK or not has_mask:
            alone = " without a mask" if name in _IN_THE_MASK else ""
            raise NotImplementedError(
                f"{layer} passes {name}{alone}, which Heedful cannot honour: "
                'use attn_implementation="eager"'
            )
