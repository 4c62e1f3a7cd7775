"""Model files for ggml's programs, written with NumPy alone."""

import json
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

import gguf
import numpy as np
from hosts import kept, made_once, run
from huggingface_hub import snapshot_download
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float32]
SENTENCE = "The weather today is cold, and it will rain in the evening."


def image() -> Path:
    pixels = np.random.default_rng(0).bytes(512 * 512 * 3)
    return kept("image.ppm", lambda path: path.write_bytes(b"P6 512 512 255\n" + pixels))


def whisper(size: str) -> Path:
    return kept(f"whisper-{size}.bin", lambda path: _write_whisper(size, path))


@made_once("speech.wav")
def speech(path: Path) -> None:
    """SENTENCE, spoken."""
    run("sh", "-c", 'espeak-ng -s 140 --stdout "$0" | sox -V1 - -r 16000 "$1"', SENTENCE, path)


def _download(name: str) -> Path:
    return Path(snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"]))


def _weights(folder: Path) -> Iterator[tuple[str, Floats]]:
    """The safetensors package gives NumPy no bf16."""
    data = (folder / "model.safetensors").read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    for name, entry in json.loads(data[8:start]).items():
        if name != "__metadata__":
            first, end = (start + offset for offset in entry["data_offsets"])
            if entry["dtype"] == "BF16":
                values = (np.frombuffer(data[first:end], "<u2").astype("<u4") << 16).view("<f4")
            else:
                values = np.frombuffer(data[first:end], "<f4")
            yield name, values.reshape(entry["shape"])


def _start(path: Path, family: str, layers: int, sizes: tuple[int, int, int, int]) -> Any:
    width, feed_forward, heads, kv_heads = sizes
    writer = gguf.GGUFWriter(path, family)
    writer.add_block_count(layers)
    writer.add_context_length(8192)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(feed_forward)
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    return writer


def _finish(writer: Any, tensors: dict[str, Floats]) -> None:
    q8_0 = gguf.GGMLQuantizationType.Q8_0
    for name, values in tensors.items():
        if values.ndim == 2 and values.shape[1] % 32 == 0:
            writer.add_tensor(name, gguf.quantize(values, q8_0), raw_dtype=q8_0)
        else:
            writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_tokenizer(writer: Any) -> int:
    """SmolLM2's. It returns the number of tokens."""
    folder = _download("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    numbers, special = tokenizer["model"]["vocab"], {t["id"] for t in tokenizer["added_tokens"]}
    kinds = [gguf.TokenType.NORMAL, gguf.TokenType.CONTROL]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    tokens = sorted(numbers, key=numbers.get)
    # Two control tokens that chat never uses become those that an image tower needs.
    tokens[3:5] = ["<fake_token_around_image>", "<global-img>"]
    writer.add_token_list(tokens)
    writer.add_token_types([kinds[number in special] for number in range(len(numbers))])
    writer.add_add_bos_token(False)
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)
    return len(numbers)


@made_once("smollm2.gguf")
def smollm2(path: Path) -> None:
    writer = _start(path, "llama", 30, (576, 1536, 9, 3))
    writer.add_rope_freq_base(1e5)
    _add_tokenizer(writer)
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 30), {}
    for name, values in _weights(_download("HuggingFaceTB/SmolLM2-135M-Instruct")):
        if "q_proj" in name or "k_proj" in name:
            # ggml rotates neighbours, where transformers rotates a head's two halves.
            values = values.reshape(-1, 2, 32, 576).swapaxes(1, 2).reshape(values.shape)
        tensors[names.get_name(name, try_suffixes=[".weight"])] = values
    _finish(writer, tensors)


def _random(shapes: dict[str, tuple[int, ...]]) -> dict[str, Floats]:
    random = np.random.default_rng(0)
    return {
        f"{name}.weight": random.standard_normal(shape, np.float32) / np.float32(shape[1] ** 0.5)
        if len(shape) == 2
        else np.ones(shape, np.float32)
        for name, shape in shapes.items()
    }


def _block(
    layer: int, width: int, inner: int, **own: tuple[int, ...]
) -> dict[str, tuple[int, ...]]:
    shapes = own | {"attn_norm": (width,), "ffn_down": (width, inner)}
    shapes |= {"ffn_gate": (inner, width), "ffn_up": (inner, width)}
    return {f"blk.{layer}.{name}": shape for name, shape in shapes.items()}


@made_once("llama-3-8b-layer.gguf")
def llama_layer(path: Path) -> None:
    """A 32nd of Llama 3 8B, with random weights: one layer, and as much of the vocabulary."""
    writer, tokens = _start(path, "llama", 1, (4096, 14336, 32, 8)), 128256 // 32
    writer.add_vocab_size(tokens)
    writer.add_tokenizer_model("none")
    wide, narrow = (4096, 4096), (1024, 4096)
    attention = {"attn_q": wide, "attn_k": narrow, "attn_v": narrow, "attn_output": wide}
    shapes = _block(0, 4096, 14336, ffn_norm=(4096,), **attention)
    shapes |= {"token_embd": (tokens, 4096), "output": (tokens, 4096), "output_norm": (4096,)}
    _finish(writer, _random(shapes))


@made_once("hybrid.gguf")
def hybrid(path: Path) -> None:
    """Four layers of Qwen3.5-0.8B, with random weights. Three have the delta rule."""
    writer = _start(path, "qwen35", 4, (1024, 3584, 8, 2))
    writer.add_key_length(256)
    writer.add_value_length(256)
    writer.add_rope_dimension_count(64)
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    writer.add_ssm_conv_kernel(4)
    writer.add_ssm_inner_size(2048)
    writer.add_ssm_state_size(128)
    writer.add_ssm_time_step_rank(16)
    writer.add_ssm_group_count(16)
    linear: dict[str, tuple[int, ...]] = {"attn_qkv": (6144, 1024), "attn_gate": (2048, 1024)}
    linear |= {"ssm_conv1d": (6144, 4), "ssm_alpha": (16, 1024), "ssm_beta": (16, 1024)}
    linear |= {"ssm_norm": (128,), "ssm_out": (1024, 2048)}
    softmax: dict[str, tuple[int, ...]] = {"attn_q": (4096, 1024), "attn_output": (1024, 2048)}
    softmax |= {"attn_k": (512, 1024), "attn_v": (512, 1024)}
    softmax |= {"attn_q_norm": (256,), "attn_k_norm": (256,)}
    shapes = {"token_embd": (_add_tokenizer(writer), 1024), "output_norm": (1024,)}
    for layer, own in enumerate([linear, linear, linear, softmax]):
        shapes |= _block(layer, 1024, 3584, post_attention_norm=(1024,), **own)
    tensors = _random(shapes)
    for layer in range(3):
        tensors[f"blk.{layer}.ssm_dt.bias"] = np.zeros(16, np.float32)
        tensors[f"blk.{layer}.ssm_a"] = -np.geomspace(0.01, 4, 16, dtype=np.float32)
    _finish(writer, tensors)


@made_once("tower.gguf")
def tower(path: Path) -> None:
    """SmolVLM-256M's image tower, with random weights. It goes with SmolLM2."""
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type("idefics3")
    writer.add_vision_use_gelu(True)
    writer.add_vision_attention_layernorm_eps(1e-6)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    sizes = {"image_size": 512, "preproc_image_size": 512, "patch_size": 16, "block_count": 12}
    sizes |= {"embedding_length": 768, "feed_forward_length": 3072, "projection_dim": 576}
    for name, size in (sizes | {"attention.head_count": 12, "projector.scale_factor": 4}).items():
        writer.add_uint32(f"clip.vision.{name}", size)
    block: dict[str, tuple[int, ...]] = {"ln1": (768,), "ln2": (768,)}
    block |= {"ffn_up": (3072, 768), "ffn_down": (768, 3072)}
    block |= {f"attn_{name}": (768, 768) for name in ("q", "k", "v", "out")}
    shapes = {f"v.blk.{n}.{name}": shape for n in range(12) for name, shape in block.items()}
    tensors = _random(shapes | {"v.patch_embd": (768, 768), "mm.model.fc": (576, 768 * 16)})
    tensors["v.patch_embd.weight"] = tensors["v.patch_embd.weight"].reshape(768, 3, 16, 16)
    writer.add_tensor("v.position_embd.weight", np.zeros((1024, 768), np.float32))
    _finish(writer, tensors)


# From transformers' names to OpenAI's, in this order.
_WHISPER_NAMES = {
    r"^model\.": "",
    r"\.layers\.": ".blocks.",
    r"self_attn": "attn",
    r"encoder_attn": "cross_attn",
    r"attn_layer_norm": "attn_ln",
    r"final_layer_norm": "mlp_ln",
    r"encoder\.layer_norm": "encoder.ln_post",
    r"layer_norm": "ln",
    r"out_proj": "out",
    r"q_proj": "query",
    r"k_proj": "key",
    r"v_proj": "value",
    r"fc1": "mlp.0",
    r"fc2": "mlp.2",
    r"embed_positions\.weight": "positional_embedding",
    r"embed_tokens": "token_embedding",
}


def _mel_filters(bands: int) -> NDArray[np.float64]:
    """Slaney's: triangles of equal area, on a scale that is linear below 1 kHz, which is 15 mel."""
    step = np.log(6.4) / 27
    mel = np.linspace(0, 15 + np.log(8) / step, bands + 2)
    edges = np.where(mel < 15, mel * 200 / 3, 1000 * np.exp(step * (mel - 15)))
    bins, corners = np.linspace(0, 8000, 201), np.lib.stride_tricks.sliding_window_view(edges, 3)
    return np.array([np.interp(bins, at, [0, 2 / (at[2] - at[0]), 0]) for at in corners])


def _write_whisper(size: str, path: Path) -> None:
    def numbers(*values: int) -> bytes:
        return struct.pack(f"<{len(values)}i", *values)

    folder = _download(f"openai/whisper-{size}")
    config = json.loads((folder / "config.json").read_text())
    parts = [b"lmgg", numbers(config["vocab_size"])]
    for side, length in [("encoder", "max_source_positions"), ("decoder", "max_target_positions")]:
        fields = [length, "d_model", f"{side}_attention_heads", f"{side}_layers"]
        parts.append(numbers(*(config[field] for field in fields)))
    bands = config["num_mel_bins"]
    parts += [numbers(bands, 1, bands, 201), _mel_filters(bands).astype("<f4").tobytes()]

    # GPT-2's tokens spell a byte that does not print as a letter from 256 on.
    unprintable = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
    spelling = dict(enumerate(unprintable, 256))
    tokens = json.loads((folder / "vocab.json").read_text())
    parts.append(numbers(len(tokens)))
    for token in sorted(tokens, key=tokens.get):
        parts += [numbers(len(token)), token.translate(spelling).encode("latin-1")]

    for name, values in _weights(folder):
        for pattern, replacement in _WHISPER_NAMES.items():
            name = re.sub(pattern, replacement, name)
        is_half = values.ndim > 1 and "positional" not in name
        shape = (*values.shape, 1) if re.search(r"conv.\.bias", name) else values.shape
        parts += [numbers(len(shape), len(name), is_half, *reversed(shape)), name.encode()]
        parts.append(values.astype("<f2" if is_half else "<f4").tobytes())
    path.write_bytes(b"".join(parts))
