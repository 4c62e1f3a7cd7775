"""Times single nodes in a native ggml, with and without Heedful, which must be preloaded.

The small ones show where to hand nodes back. With HEEDFUL_GGML_TEST=1, none is.
"""

from collections.abc import Callable, Iterator
from ctypes import c_float, c_int64, c_size_t
from functools import partial
from itertools import product

import hosts
import numpy as np
from graphs import Array, Ggml, Graph, causal, delta_net_inputs, mask_of, normal, top_k

# It makes a graph's tensors, and gives the operator and its arguments.
Case = Callable[[Graph], tuple[object, ...]]
# Query heads, KV heads, and the size of each.
Sizes = tuple[int, int, int]


def cache(graph: Graph, shape: tuple[int, int, int], blocks: str | None) -> object:
    """As llama.cpp lays it out, with a cell's heads together."""
    cells = graph.tensor(normal(*shape).astype(np.float16), blocks)
    return graph.call("permute", graph.context, cells, 0, 2, 1, 3)


def attention(
    sizes: Sizes, mask: Array, graph: Graph, max_bias: float = 0, blocks: str | None = None
) -> tuple[object, ...]:
    (heads, kv_heads, dim), (tokens, keys) = sizes, mask.shape
    q = graph.tensor(normal(heads, tokens, dim))
    k, v = (cache(graph, (keys, kv_heads, dim), blocks) for _ in "kv")
    return "flash_attn_ext", q, k, v, graph.tensor(mask), *map(c_float, [dim**-0.5, max_bias, 0])


def listed_cells(sizes: Sizes, graph: Graph) -> tuple[object, ...]:
    """Four decodes, whose cells lie in turns."""
    heads, kv_heads, dim = sizes
    q, mask = graph.tensor(normal(4, heads, 1, dim)), mask_of(np.ones((4, 1, 1, 512)))
    k, v = (cache(graph, (2048, kv_heads, dim), None) for _ in "kv")
    lists = graph.tensor(mask), graph.tensor(np.arange(2048, dtype=np.int32).reshape(512, 4).T)
    return "flash_attn_ext_rows", q, k, v, *lists, *map(c_float, [dim**-0.5, 0, 0])


def latent_top_k(graph: Graph) -> tuple[object, ...]:
    """V is the first 512 elements of K, as in DeepSeek's models."""
    k = graph.tensor(np.resize(normal(1021, 576).astype(np.float16), (65536, 576)))
    v = graph.call(
        "view_2d", graph.context, k, c_int64(512), c_int64(65536), *map(c_size_t, [1152, 0])
    )
    q, mask = graph.tensor(normal(64, 1, 576)), graph.tensor(mask_of(top_k(1, 65536, 2048)))
    return "flash_attn_ext", q, k, v, mask, *map(c_float, [0.04, 0, 0])


def delta_net(tokens: int, heads: int, dim: int, graph: Graph) -> tuple[object, ...]:
    return (
        "gated_delta_net",
        *map(graph.tensor, delta_net_inputs(1, tokens, heads, dim)),
        c_int64(1),
    )


def convolution(tokens: int, channels: int, graph: Graph) -> tuple[object, ...]:
    return "ssm_conv", graph.tensor(normal(channels, 3 + tokens)), graph.tensor(normal(channels, 4))


def cases() -> Iterator[tuple[str, Case]]:
    yield "64 heads on a latent head, 2,048 of 65,536 cells", latent_top_k
    for sizes in [(9, 3, 64), (8, 8, 64), (32, 8, 128)]:
        masks = {f"1 token, {used} keys": causal(1, 256, used) for used in (8, 32, 64, 160, 256)}
        masks["1 token, 700 keys"] = causal(1, 768, 700)
        masks |= {f"a prompt of {tokens}": causal(tokens, 256, tokens) for tokens in (2, 8, 64)}
        masks["4 interleaved decodes"] = np.arange(2048) % 4 == np.arange(4)[:, None]
        masks["32 decodes side by side"] = np.arange(4096) // 128 == np.arange(32)[:, None]
        masks |= {f"64 tokens, top {k} of 1,024": top_k(64, 1024, k) for k in (15, 250, 300)}
        masks["8 tokens, top 300 of 1,024"] = top_k(8, 1024, 300)
        for name, shown in masks.items():
            yield f"heads {sizes}, {name}", partial(attention, sizes, mask_of(shown))
        yield f"heads {sizes}, 4 lists of cells", partial(listed_cells, sizes)
        for blocks in ["q8_0", "q4_0", "q5_1", "iq4_nl"]:
            case = partial(attention, sizes, mask_of(causal(1, 256, 160)), blocks=blocks)
            yield f"heads {sizes}, 1 token, 160 keys in {blocks}", case
        for tokens, keys in [(1, 256), (256, 256)]:
            alibi = mask_of(causal(tokens, keys)) - np.float16(1)
            yield (
                f"heads {sizes}, {tokens} tokens with ALiBi",
                partial(attention, sizes, alibi, max_bias=8),
            )
    for tokens, (heads, dim) in product([1, 2, 16, 512], [(4, 32), (16, 128)]):
        yield f"delta rule, {tokens} x {heads} x {dim}", partial(delta_net, tokens, heads, dim)
    for tokens, channels in product([1, 4, 64, 512], [256, 6144]):
        yield f"convolution, {tokens} x {channels}", partial(convolution, tokens, channels)


def main() -> None:
    ggml = Ggml(hosts.native("ggml") / "libggml-cpu.so")
    print("| Node | ggml, µs | Heedful, µs | Gain |\n|---|---:|---:|---:|")
    for name, case in cases():
        graph = Graph(ggml, megabytes=256)
        operator, *arguments = case(graph)
        graph.add(str(operator), *arguments)
        # A quick node is repeated, so that starting the graph counts for little.
        copies = min(64, 1 + int(1e-3 / graph.timed(False, 2, repeats=3)))
        for _ in range(copies - 1):
            graph.add(str(operator), *arguments)
        rounds = [[graph.timed(is_on, 2, repeats=2) for is_on in (False, True)] for _ in range(9)]
        theirs, ours = np.min(rounds, axis=0) * 1e6 / copies
        print(f"| {name} | {theirs:.1f} | {ours:.1f} | {theirs / ours:.2f} |")


if __name__ == "__main__":
    main()
