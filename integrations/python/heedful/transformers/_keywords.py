"""The keywords that reach an attention function and mean nothing to it.

A model hands every keyword that it does not use itself to each of its layers.
"""

from typing import Any

_UNRELATED = (
    # Positions and lengths, which the mask and the rotated keys already reflect.
    "cache_position",
    "max_length_k",
    "max_length_q",
    "position_ids",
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
    "length",
    "mm_token_type_ids",
    "num_truncated_tokens",
    "offset_mapping",
    "overflow_to_sample_mapping",
    "overflowing_tokens",
    "special_tokens_mask",
    "token_type_ids",
)
_UNRELATED_PREFIXES = ("audio_", "decoder_", "image_", "output_", "pixel_", "video_", "vision_")


def refuse_unknown(layer: str, keywords: dict[str, Any], has_mask: bool) -> None:
    for name, value in keywords.items():
        if value is None or name in _UNRELATED or name.startswith(_UNRELATED_PREFIXES):
            continue
        # A mask already holds the window.
        if name != "sliding_window" or not has_mask:
            alone = " without a mask" if name == "sliding_window" else ""
            raise NotImplementedError(
                f"{layer} passes {name}{alone}, which Heedful cannot honour: "
                'use attn_implementation="eager"'
            )
