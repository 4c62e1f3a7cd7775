"""A 32nd of Llama 3 8B, with random Q8_0 weights: one of its layers, and as much of its vocabulary.

Attention has the share of the time that it has in the whole model, and a context fills in a minute.
"""

from pathlib import Path

import engine
import gguf
import numpy as np

_WIDTH, _FEED_FORWARD, _HEADS, _KV_HEADS, _VOCABULARY = 4096, 14336, 32, 8, 128256 // 32


def options() -> list[str]:
    """llama-bench's arguments for the model, which is written on first use."""
    path = engine.FOLDER / "llama-3-8b-one-layer.gguf"
    if not path.exists():
        _write(path.with_suffix(".part"))
        path.with_suffix(".part").rename(path)
    # Otherwise a model's last layer skips most of its work for all but a prompt's last token.
    return ["-m", str(path), "--embeddings", "1"]


def _write(path: Path) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(1)
    writer.add_context_length(131072)
    writer.add_embedding_length(_WIDTH)
    writer.add_feed_forward_length(_FEED_FORWARD)
    writer.add_head_count(_HEADS)
    writer.add_head_count_kv(_KV_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(_VOCABULARY)
    writer.add_tokenizer_model("none")

    kv_width = _WIDTH // _HEADS * _KV_HEADS
    shapes = {
        "token_embd": (_VOCABULARY, _WIDTH),
        "output": (_VOCABULARY, _WIDTH),
        "blk.0.attn_q": (_WIDTH, _WIDTH),
        "blk.0.attn_k": (kv_width, _WIDTH),
        "blk.0.attn_v": (kv_width, _WIDTH),
        "blk.0.attn_output": (_WIDTH, _WIDTH),
        "blk.0.ffn_gate": (_FEED_FORWARD, _WIDTH),
        "blk.0.ffn_up": (_FEED_FORWARD, _WIDTH),
        "blk.0.ffn_down": (_WIDTH, _FEED_FORWARD),
    }
    random, q8_0 = np.random.default_rng(0), gguf.GGMLQuantizationType.Q8_0
    for name, shape in shapes.items():
        weights = random.standard_normal(shape, np.float32) / np.float32(shape[1] ** 0.5)
        writer.add_tensor(f"{name}.weight", gguf.quantize(weights, q8_0), raw_dtype=q8_0)
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(_WIDTH, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
