"""What the bundle times: batches of equal sequences, which PyTorch takes without padding."""

from __future__ import annotations

from typing import Any

Workload = dict[str, Any]

# With this many, no layer finds its keys in the GPU's cache, and a graph's launch counts for little.
LAYERS = 8


def workload(heads: tuple[int, int, int], seqs: int, new: int, keys: int) -> Workload:
    q_heads, kv_heads, dim = heads
    kind = "prefill" if new == keys else "decode" if new == 1 else f"{new}-drafts"
    return {
        "name": f"{kind}-{seqs}x{keys}-{q_heads}/{kv_heads}x{dim}",
        "q_heads": q_heads,
        "kv_heads": kv_heads,
        "head_dim": dim,
        "dtype": "f16",
        "causal": True,
        "layers": LAYERS,
        "seqs": [[new, keys]] * seqs,
        **({} if new == keys else {"page_size": 16}),
    }


def varied(plain: Workload, name: str, **options: object) -> Workload:
    return {**plain, "name": f"{plain['name']}-{name}", **options}


def dense(emulated: bool) -> list[Workload]:
    """These are timed in PyTorch too."""
    if emulated:
        return [workload((2, 2, 32), 1, 48, 48), workload((4, 1, 32), 2, 5, 300)]
    llama = (32, 8, 128)
    return [
        *(workload((16, 16, 128), 16384 // keys, keys, keys) for keys in (1024, 4096, 16384)),
        workload((32, 32, 64), 4, 4096, 4096),
        workload((8, 8, 256), 4, 4096, 4096),
        workload(llama, 64, 1, 2048),
        workload(llama, 1, 1, 131072),
        workload(llama, 1, 5, 8192),
        workload(llama, 16, 5, 8192),
    ]


def sparse_and_quantized(emulated: bool) -> list[Workload]:
    """Each varies a dense workload, but for the latent one."""
    shapes = dense(emulated)
    prefill, decode, drafts = (shapes[i] for i in ((0, 1, 1) if emulated else (1, 5, 8)))
    keys = decode["seqs"][0][1]
    latent = workload((16, 1, 576), 1, 1, 64) if emulated else workload((128, 1, 576), 16, 1, 16384)
    lists = {"count": 16 if emulated else 2048}
    return [
        *(varied(decode, stored, kv_dtype=stored) for stored in ("f8e4m3", "i8", "q8_0", "q4_0")),
        varied(decode, "shared", shared_prefix=keys * 7 // 8 // 16 * 16),
        varied(drafts, "tree", key_ranges={"parents": [-1, 0, 0, 1, 2]}),
        varied(prefill, "q8_0", kv_dtype="q8_0"),
        varied(prefill, "ranges", key_ranges={"first": 4, "window": keys // 4}),
        varied(prefill, "mask", mask={"block": keys // 8}),
        varied(prefill, "invariant", invariant=True),
        varied(latent, "listed", v_head_dim=512, latent=True, key_lists=lists),
    ]


def linear(emulated: bool) -> list[Workload]:
    """Qwen3.5's delta rule and its convolution, on a prompt and on decodes."""
    heads, dim, prompt, decodes = (1, 16, 20, 2) if emulated else (16, 128, 2048, 64)
    rule = {"k_heads": heads, "v_heads": 2 * heads, "k_dim": dim, "v_dim": dim}
    specs = {
        "delta_rule": {**rule, "normalize_qk": True},
        "causal_conv": {"channels": 4 * heads * dim, "width": 4},
    }
    steps = {f"1x{prompt}": [[prompt, prompt]], f"{decodes}x1": [[1, prompt]] * decodes}
    shared = {"dtype": "bf16", "layers": LAYERS}
    return [
        {"name": f"{operation}-{step}", "operation": operation, **spec, **shared, "seqs": seqs}
        for operation, spec in specs.items()
        for step, seqs in steps.items()
    ]


def prefills_for_wgpu(emulated: bool) -> list[Workload]:
    """Those that its matrices serve, small enough for the plain kernel to be timed on them too."""
    heads, tokens = ((2, 1, 32), 48) if emulated else ((32, 8, 128), 2048)
    plain = {**workload(heads, 1, tokens, tokens), "layers": 2}
    return [plain, varied(plain, "bf16", dtype="bf16"), varied(plain, "q8_0", kv_dtype="q8_0")]
