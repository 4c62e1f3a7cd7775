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


def attention(
    sizes: tuple[int, int, int], mask: Array, max_bias: float, graph: Graph
) -> tuple[object, ...]:
    (heads, kv_heads, dim), (tokens, keys) = sizes, mask.shape
    q = graph.tensor(normal(heads, tokens, dim))
    k, v = (graph.tensor(normal(kv_heads, keys, dim).astype(np.float16)) for _ in "kv")
    return "flash_attn_ext", q, k, v, graph.tensor(mask), *map(c_float, [dim**-0.5, max_bias, 0])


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
        masks = {f"1 token, {used} keys": causal(1, 256, used) for used in (1, 8, 16, 32, 64, 256)}
        masks |= {f"a prompt of {tokens}": causal(tokens, 256, tokens) for tokens in (2, 8, 64)}
        masks["4 interleaved decodes"] = np.arange(2048) % 4 == np.arange(4)[:, None]
        masks |= {f"64 tokens, top {k} of 1,024": top_k(64, 1024, k) for k in (16, 250, 300)}
        masks["8 tokens, top 300 of 1,024"] = top_k(8, 1024, 300)
        for name, shown in masks.items():
            yield f"heads {sizes}, {name}", partial(attention, sizes, mask_of(shown), 0)
        for tokens, keys in [(1, 256), (256, 256)]:
            alibi = mask_of(causal(tokens, keys)) - np.float16(1)
            yield f"heads {sizes}, {tokens} tokens with ALiBi", partial(attention, sizes, alibi, 8)
    for tokens, (heads, dim) in product([1, 2, 4, 16, 512], [(4, 32), (16, 128)]):
        yield f"delta rule, {tokens} x {heads} x {dim}", partial(delta_net, tokens, heads, dim)
    for tokens, channels in product([1, 4, 8, 16, 512], [256, 6144]):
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
        rounds = [[graph.timed(is_on, 2, repeats=3) for is_on in (False, True)] for _ in range(5)]
        theirs, ours = np.median(rounds, axis=0) * 1e6 / copies
        print(f"| {name} | {theirs:.1f} | {ours:.1f} | {theirs / ours:.2f} |")


if __name__ == "__main__":
    main()
