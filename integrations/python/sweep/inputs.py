"""Inputs for any model, guessed from the names that its `forward` takes."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch

TOKENS, FRAMES = 20, 64

Inputs = dict[str, Any]


def guesses(model: Any) -> Iterator[Inputs]:
    """Text alone comes first, since most models take images and sound only as extra tokens."""
    torch.manual_seed(1)
    config, taken = model.config, inspect.signature(model.forward).parameters
    needed = {name for name, x in taken.items() if x.default is x.empty} | {model.main_input_name}
    if "return_loss" in taken:
        # It compares a text with an image.
        needed.add("pixel_values")
    words = {name: x for name, x in text(config).items() if name in taken}
    if "input_ids" in words and not needed & {"pixel_values", "input_values", "input_features"}:
        yield words
    if "input_ids" not in words:
        words.pop("attention_mask", None)
    for others in (images(config), patches(config), sounds(config)):
        for inputs in others:
            if next(iter(inputs)) in taken:
                yield words | {name: x for name, x in inputs.items() if name in taken}


def text(config: Any) -> Inputs:
    """A left-padded batch."""
    ids = torch.randint(3, 30, (2, TOKENS))
    # Some models pool at the end token or at the highest, which must not be padding.
    end = getattr(config.get_text_config(), "eos_token_id", None)
    ids[:, -2:] = torch.tensor([30, end if type(end) is int else 3])
    return {
        "input_ids": ids,
        "attention_mask": (torch.arange(TOKENS) >= torch.tensor([[0], [5]])).long(),
        "bbox": torch.randint(0, 99, (2, TOKENS, 4)).sort().values,
        "decoder_input_ids": torch.randint(3, 30, (2, 11)),
    }


def images(config: Any) -> Iterator[Inputs]:
    vision = getattr(config, "vision_config", config)
    size, channels = setting(vision, 64, "image_size"), setting(vision, 3, "num_channels")
    shape = (channels, *((size, size) if isinstance(size, int) else size))
    yield {"pixel_values": torch.randn(2, *shape)}
    yield {"pixel_values": torch.randn(2, setting(vision, 2, "num_frames"), *shape)}


def patches(config: Any) -> Iterator[Inputs]:
    """Two images of different sizes, as Qwen's towers and their relatives take them."""
    side, frames = setting(config, 14, "patch_size"), setting(config, 1, "temporal_patch_size")
    if isinstance(side, int):
        pixels = torch.randn(40, 3 * frames * side * side)
        grid = torch.tensor([[1, 4, 4], [1, 4, 6]])
        yield {"grid_thw": grid, "hidden_states": pixels, "pixel_values": pixels}


def sounds(config: Any) -> Iterator[Inputs]:
    yield {"input_values": torch.randn(2, 4000)}
    yield {"input_values": torch.randn(2, 1, 4000)}
    audio = setting(config, config, "audio_config", "encoder_config")
    bins = setting(audio, 80, "num_mel_bins", "feature_projection_input_dim", "input_dim")
    frames = 2 * setting(audio, FRAMES // 2, "max_source_positions")
    real = (torch.arange(frames) < torch.tensor([[frames], [frames - 16]])).long()
    for shape in ((bins, frames), (frames, bins)):
        yield {"input_features": torch.randn(2, *shape), "input_features_mask": real}
        yield {"input_features": torch.randn(2, *shape), "attention_mask": real}


def setting(config: Any, default: Any, *names: str) -> Any:
    return next((x for name in names if (x := getattr(config, name, None)) is not None), default)
