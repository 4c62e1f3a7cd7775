"""Tests of single nodes, beside ggml's results. test_programs.py runs them under `heedful exec`."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import hosts
import numpy as np
import pytest
from graphs import Ggml, Graph, causal, delta_net_inputs, mask_of, normal, top_k


@cache
def native():
    return Ggml(hosts.native("ggml") / "libggml-cpu.so")


@cache
def whispers():
    """Another version, whose operators have other numbers. A wheel gives it a name of its own."""
    return Ggml(next(hosts.pywhispercpp().glob("*.libs/libggml-cpu*")))


def check(graph, threads=2, is_served=True):
    """Kernels that differ never agree in every bit, which shows who computed the node."""
    ours, theirs = graph.result(True, threads), graph.result(False, threads)
    np.testing.assert_allclose(ours, theirs, atol=1e-2)
    assert np.array_equal(ours, theirs) != is_served
    return ours


def attention(mask, streams=1, max_bias=0.0):
    graph, (tokens, keys) = Graph(native()), mask.shape[-2:]
    k = normal(streams, 2, keys, 64)
    graph.attend(normal(streams, 6, tokens, 64), k, k[..., ::-1], mask, max_bias)
    return graph


def distances(tokens, keys):
    return -np.abs(np.arange(keys - tokens, keys)[:, None] - np.arange(keys))


MASKS = {
    "causal": mask_of(causal(200, 1024, 900)),
    "window": mask_of(causal(70, 1024) & ~causal(70, 1024, 900)),
    "rows that see nothing": mask_of(causal(70, 512, 60)),
    "interleaved sequences": mask_of(np.arange(2000) % 4 == np.arange(4)[:, None]),
    "sequences side by side": mask_of(np.arange(1200) // 100 == np.arange(30)[:, None] ** 2 // 80),
    "top-k": mask_of(top_k(40, 4099, 300)),
    "fine and dense": mask_of(top_k(80, 1024, 700) & causal(80, 1024, 800)),
    "numbers": mask_of(causal(70, 1024)) + normal(70, 1024),
    "scattered numbers": mask_of(top_k(3, 4096, 500)) + normal(3, 4096),
    "one for each stream": mask_of(np.stack([causal(3, 512, n)[None] for n in (9, 512, 300)])),
    "one for each head": mask_of(np.stack([causal(9, 512, n) for n in (400, 512, 300)])),
}


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("name", MASKS)
def test_every_kind_of_mask_means_what_it_does_to_ggml(name, threads):
    check(attention(MASKS[name], streams=3), threads)


def test_alibi_has_ggmls_slopes():
    check(attention(mask_of(causal(40, 512)) + distances(40, 512), max_bias=8.0))


def test_a_mask_that_changes_in_place_is_read_anew():
    graph = attention(mask_of(causal(4, 2048)))
    for shown in [causal(4, 2048, 700), causal(4, 2048, 701), top_k(4, 2048, 700), causal(4, 2048)]:
        graph.view(graph.mask, np.float16)[:] = mask_of(shown).ravel()
        check(graph)


@pytest.mark.parametrize("tokens", [2, 80])
@pytest.mark.parametrize("owners", [np.arange(1024) // 500 % 2, np.arange(1024) % 2])
@pytest.mark.parametrize("numbers", [0, 1])
def test_one_slots_overflow_never_touches_anothers(tokens, owners, numbers):
    mask = mask_of(owners == np.arange(tokens)[:, None] % 2) + numbers * normal(tokens, 1024)
    results = []
    for poison in [1, np.inf, np.nan]:
        graph, kv = Graph(native()), normal(1, 2, 1024, 64)
        kv[:, :, owners == 1] *= poison
        graph.attend(normal(1, 6, tokens, 64), kv, kv, mask)
        results.append(graph.result(True, 2).reshape(tokens, -1)[::2])
    np.testing.assert_allclose(results[1:], [results[0]] * 2, atol=1e-5, equal_nan=False)


def test_contexts_run_side_by_side():
    graphs = [attention(mask) for mask in list(MASKS.values())[:6]]
    expected = [check(graph) for graph in graphs]
    with ThreadPoolExecutor(3) as pool:
        for _ in range(5):
            results = pool.map(lambda graph: graph.result(True, 2), graphs)
            assert all(map(np.array_equal, results, expected))


def test_two_ggmls_share_a_process():
    graph, k = Graph(whispers()), normal(1, 2, 512, 64)
    graph.attend(normal(1, 6, 64, 64), k, k, mask_of(causal(64, 512)))
    for each in [graph, attention(MASKS["causal"])] * 2:
        check(each)


def test_the_smallest_nodes_go_to_ggml_but_for_the_first():
    check(attention(MASKS["causal"]))
    check(attention(mask_of(causal(1, 256, 5))), is_served=False)


def test_an_unknown_cache_is_named_and_left_to_ggml(capfd):
    graph = Graph(native())
    q, k = graph.tensor(normal(4, 8, 256)), graph.tensor(normal(2, 256, 256), "q4_K")
    graph.add("flash_attn_ext", q, k, graph.tensor(normal(2, 256, 256)), None, 0.1, 0.0, 0.0)
    check(graph, is_served=False)
    assert "the cache type q4_K is unknown" in capfd.readouterr().err


@pytest.mark.parametrize(("field", "offset"), [("op_params[7]", 84 + 28), ("src[7]", 152 + 56)])
def test_what_a_later_ggml_adds_is_named_and_left_to_it(field, offset, capfd):
    graph = attention(MASKS["causal"])
    ctypes.memmove(graph.node.value + offset, ctypes.byref(graph.mask), 4 if "op" in field else 8)
    check(graph, is_served=False)
    assert f"{field} is set" in capfd.readouterr().err


@pytest.mark.parametrize("threads", [2, 5])
def test_the_delta_rule_leaves_all_its_states(threads):
    graph = Graph(native())
    graph.add(
        "gated_delta_net", *map(graph.tensor, delta_net_inputs(3, 40, 4, 64)), ctypes.c_int64(3)
    )
    check(graph, threads)


@pytest.mark.parametrize("threads", [2, 5])
def test_the_convolution_continues_each_sequence(threads):
    graph = Graph(native())
    graph.add("ssm_conv", graph.tensor(normal(3, 1000, 3 + 45)), graph.tensor(normal(1000, 4)))
    np.testing.assert_allclose(graph.result(True, threads), graph.result(False, threads), atol=1e-5)
