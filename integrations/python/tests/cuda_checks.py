"""Heedful on CUDA tensors, against the same calls on the CPU.

    python cuda_checks.py

It needs only PyTorch and a GPU, and exits with 77 if there is none. `test_cuda.py` runs the same
checks on the CUDA emulator.
"""

import contextlib
import functools
import math
import sys
import traceback

import torch

import heedful
from heedful import fla, flash_attn, linear

CHECKS = []
HEADS, KV_HEADS, DIM, PAGES, PAGE_SIZE = 4, 2, 64, 12, 8
close = functools.partial(torch.testing.assert_close, rtol=4e-3, atol=4e-3)


class Gpu:
    """What the checks ask of a GPU."""

    # Whether a graph holds PyTorch's kernels beside Heedful's.
    captures_pytorch = True

    def put(self, *tensors):
        """Copies that have the same strides, and the same offsets in their storage."""
        return [self._put(x) for x in tensors]

    def _put(self, x):
        whole = self.move(x.new_empty(0).set_(x.untyped_storage()))
        return whole.as_strided(x.shape, x.stride(), x.storage_offset())

    def move(self, tensor):
        return tensor.cuda()

    @contextlib.contextmanager
    def late_side_stream(self):
        """A stream that is far behind, so that work on any other would come too soon."""
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            torch.cuda._sleep(100_000_000)
            yield
        torch.cuda.current_stream().wait_stream(stream)

    @contextlib.contextmanager
    def never_waiting(self):
        torch.cuda._sleep(2_000_000_000)
        done = torch.cuda.Event()
        done.record()
        yield
        assert not done.query(), "the host waited for the GPU"

    def capture(self, function):
        """Gives what `function` returns, and a function that replays it."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = function()
        return result, graph.replay


def check(function):
    CHECKS.append(function)
    return function


def random(*shape):
    return torch.randn(*shape).half()


def host(results):
    return [x.cpu() for x in results] if isinstance(results, tuple | list) else results.cpu()


def caches():
    """K and V interleave in one array, as in vLLM."""
    return random(PAGES, PAGE_SIZE, KV_HEADS, 2 * DIM).split(DIM, 3)


@contextlib.contextmanager
def raises(kind, message):
    try:
        yield
    except kind as error:
        assert message in str(error), error
    else:
        raise AssertionError(f"no {kind.__name__} said {message!r}")


@check
def the_drop_in_follows_offsets_and_strides(gpu):
    sdpa = functools.partial(heedful.scaled_dot_product_attention, enable_gqa=True)
    q, k, v = random(2, 41, 9, DIM)[:, 1:, 1:].transpose(1, 2).split([HEADS, KV_HEADS, KV_HEADS], 1)
    close(host(sdpa(*gpu.put(q, k, v), is_causal=True)), sdpa(q, k, v, is_causal=True))
    # Neither K's last axis nor the bias's is contiguous.
    k, bias = k.mT.contiguous().mT, torch.randn(40, 40, HEADS).permute(2, 0, 1)
    close(host(sdpa(*gpu.put(q, k, v, bias))), sdpa(q, k, v, bias))


@check
def a_layer_appends_and_attends_in_place_and_never_waits(gpu):
    q, (k, v), cache = random(7, HEADS, DIM), random(2, 7, KV_HEADS, DIM), caches()
    slots = torch.tensor([56, 57, 58, 59, 60, 73, -1])
    plan = heedful.Plan([0, 5, 6], [5, 10], [[7], [4, 9]], causal=True)

    def layer(q, k, v, k_cache, v_cache, slots, out):
        heedful.append(k, v, k_cache, v_cache, slots)
        return plan.run_with_lse(q, k_cache, v_cache, out=out)[1]

    ours = q, k, v, *cache, slots, random(7, 2, HEADS, DIM)[:, 1]
    layer(*gpu.put(*ours))
    theirs = gpu.put(*ours)
    with gpu.never_waiting():
        lse = layer(*theirs)
    close(host(lse), layer(*ours))
    close(host(theirs), list(ours))


@check
def slots_on_the_gpu_skip_padding(gpu):
    (k, v), ours, last = random(2, 5, KV_HEADS, DIM), caches(), PAGES * PAGE_SIZE - 1
    theirs, slots = gpu.put(*ours), torch.tensor([3, 0, 17, 0, last, 0, 3, 0, -5]).int()[::2]
    heedful.append(*gpu.put(k, v), *theirs, *gpu.put(slots), padding_page=0)
    heedful.append(k, v, *ours, [-1, 17, last, -1, -1])
    close(host(theirs), list(ours), rtol=0, atol=0)
    with raises(ValueError, "slot_mapping[0] and slot_mapping[1] are both 3"):
        heedful.append(*gpu.put(k, v), *theirs, [3, 3, 4, 5, 6])


@check
def bad_slots_and_lengths_on_the_gpu_make_a_later_call_an_error(gpu):
    q, k, v, *cache = gpu.put(random(2, HEADS, DIM), *random(2, 2, KV_HEADS, DIM), *caches())
    before, beyond = host(cache), PAGES * PAGE_SIZE

    def on_gpu(*numbers):
        return gpu.put(torch.tensor(numbers))[0]

    def append(*slots):
        heedful.append(k, v, *cache, on_gpu(*slots))

    def with_cache(length, page):
        options = {"cache_seqlens": on_gpu(length), "block_table": on_gpu([page])}
        flash_attn.flash_attn_with_kvcache(q[None], *cache, k[None], v[None], **options)

    def varlen(most_keys):
        flash_attn.flash_attn_varlen_func(q, k, v, on_gpu(0, 2), on_gpu(0, 2), 2, most_keys)

    def check_fails(call, message):
        with raises(ValueError, message):
            call()
            host(q)
            append(-1, -1)

    check_fails(lambda: append(-1, beyond), f"has {beyond}, but the cache has {beyond} slots")
    check_fails(lambda: append(2**40, -1), "or beyond")
    check_fails(lambda: with_cache(PAGE_SIZE - 1, 0), f"has room for 0 to {PAGE_SIZE} keys")
    check_fails(lambda: with_cache(0, PAGES), "but the cache")
    check_fails(lambda: varlen(1), "has 2 keys, but max_seqlen_k is 1")
    close(host(cache), before, rtol=0, atol=0)
    check_fails(lambda: append(7, 7), "slot_mapping has 7 twice")
    varlen(2)


@check
def quantized_caches_and_key_lists_are_read_in_place(gpu):
    def layer(q, k, v, k_cache, v_cache, v_scales, slots, blocks):
        formats = {"k_format": "q8_0", "v_scales": v_scales}
        heedful.append(k, v, k_cache, v_cache, slots, **formats)
        plan = heedful.Plan([0, 2], [24], [[0, 1, 2]])
        return plan.run(q, k_cache, v_cache, key_indices=blocks, index_block=4, **formats)

    shape = (3, PAGE_SIZE, KV_HEADS)
    stored = torch.zeros(*shape, 68, dtype=torch.uint8), torch.zeros(*shape, DIM, dtype=torch.int8)
    ours = random(2, HEADS, DIM), *random(2, 24, KV_HEADS, DIM), *stored, torch.zeros(*shape, 1)
    ours += torch.arange(24), torch.rand(2, KV_HEADS, 6).topk(3).indices
    close(host(layer(*gpu.put(*ours))), layer(*ours), rtol=1e-2, atol=1e-2)


@check
def states_merge(gpu):
    outs, lses = random(5, 3, HEADS, DIM).transpose(0, 1), torch.randn(3, 5, HEADS)
    lses[1, 2] = math.inf
    close(host(heedful.merge_states(*gpu.put(outs, lses))), list(heedful.merge_states(outs, lses)))


@check
def work_goes_to_the_current_stream(gpu):
    q, k, v = random(3, 1, KV_HEADS, 9, DIM)
    theirs = gpu.put(torch.zeros_like(q), k, v, q)
    heedful.scaled_dot_product_attention(*theirs[:3])
    with gpu.late_side_stream():
        theirs[0].copy_(theirs[3])
        out = heedful.scaled_dot_product_attention(*theirs[:3]).clone()
    close(host(out), heedful.scaled_dot_product_attention(q, k, v))


@check
def a_graph_follows_its_plan_and_its_slots(gpu):
    ours = random(2, HEADS, DIM), *random(2, 2, KV_HEADS, DIM), *caches(), torch.tensor([-1, -1])
    theirs = gpu.put(*ours)
    plan = heedful.Plan([0, 1, 2], [32, 32], [[0] * 4] * 2, causal=True)

    def layer(q, k, v, k_cache, v_cache, slots):
        heedful.append(k, v, k_cache, v_cache, slots)
        # A tensor that needs a gradient goes through the operator, as compiled code does.
        with torch.enable_grad():
            watched = plan.run(q.detach().requires_grad_(), k_cache, v_cache).detach()
        return plan.run(q, k_cache, v_cache), watched

    layer(*theirs)
    outs, replay = gpu.capture(lambda: layer(*theirs))
    for seq_lens, table, slots in (
        ([3, 12], [[7], [4, 9]], [58, 75]),
        ([9, 1], [[1, 2], [3]], [16, 24]),
    ):
        plan.refill([0, 1, 2], seq_lens, table)
        for inputs in (ours, theirs):
            inputs[5].copy_(torch.tensor(slots))
        with raises(ValueError, f"needs {PAGES + 1} pages of the cache"):
            plan.refill([0, 1, 2], [1, 1], [[0], [PAGES]])
        with raises(ValueError, "but the bucket is"):
            plan.refill([0, 1, 2], [64, 64], [[0] * 8] * 2)
        replay()
        close(host(outs), list(layer(*ours)))


@check
def a_graph_outlives_the_shapes_that_came_after_it(gpu):
    sdpa, (q, k, v) = heedful.scaled_dot_product_attention, random(3, 1, KV_HEADS, 30, DIM)
    theirs = gpu.put(q, k, v)
    with raises(RuntimeError, "make it once before"):
        gpu.capture(lambda: sdpa(*(x[:, :, :29] + 0 for x in theirs)))
    sdpa(*theirs)
    out, replay = gpu.capture(lambda: sdpa(*theirs))
    for tokens in range(1, 20):
        sdpa(*(x[:, :, :tokens] for x in theirs))
    theirs[0].neg_()
    replay()
    close(host(out), sdpa(-q, k, v))


@check
def linear_attention_updates_its_pools_and_is_captured(gpu):
    def layer(x, weight, g, beta, conv_pool, pool):
        batch = linear.StateBatch([0, 1, 4], [2, 0], [2, -1])
        q, k, v = linear.causal_conv(x, weight, None, conv_pool, batch).view(4, 3, 2, 16).unbind(1)
        out = linear.delta_rule(q, k, v, g, beta, pool, batch, normalize_qk=True)
        rows = (y[None] for y in (q, k, v, g, beta))
        return out, *fla.chunk_gated_delta_rule(*rows, None, pool[:1], True, True), conv_pool, pool

    gates, pools = (
        (-torch.rand(4, 2), torch.rand(4, 2)),
        (random(3, 3, 96), torch.ones(3, 2, 16, 16)),
    )
    ours = random(4, 96), random(96, 4), *gates, *pools
    theirs = gpu.put(*ours)
    close(host(layer(*theirs)), list(layer(*ours)))
    results, replay = gpu.capture(lambda: layer(*theirs))
    # These push every other plan out of the cache.
    for rows in range(1, 18):
        linear.causal_conv(theirs[0], theirs[1], None, None, linear.StateBatch([0] * rows + [4]))
    replay()
    close(host(results), list(layer(*ours)))


@check
def flash_attn_func_is_captured(gpu):
    attend = functools.partial(flash_attn.flash_attn_func, causal=True, window_size=(9, 0))
    ours = random(2, 20, HEADS, DIM), *random(2, 2, 33, KV_HEADS, DIM)
    theirs = gpu.put(*ours)
    attend(*theirs)
    out, replay = gpu.capture(lambda: attend(*theirs))
    replay()
    close(host(out), attend(*ours))


@check
def flash_attn_varlen_func_leaves_its_lengths_on_the_gpu(gpu):
    def attend(*tensors):
        return flash_attn.flash_attn_varlen_func(*tensors, 20, 33, causal=True)

    bounds = torch.tensor([[0, 20, 23, 24], [0, 33, 36, 50]], dtype=torch.int32)
    ours = random(24, HEADS, DIM), *random(2, 50, KV_HEADS, DIM), *bounds
    theirs = gpu.put(*ours)
    close(host(attend(*theirs[:3], *bounds)), attend(*ours))
    attend(*theirs)
    with gpu.never_waiting():
        out = attend(*theirs)
    close(host(out), attend(*ours))
    out, replay = gpu.capture(lambda: attend(*theirs))
    if gpu.captures_pytorch:
        for inputs in (ours, theirs):
            inputs[3][1] = 5
        replay()
        close(host(out), attend(*ours))


@check
def flash_attn_with_kvcache_is_captured(gpu):
    def attend(q, k, v, k_cache, v_cache, lengths, table):
        return flash_attn.flash_attn_with_kvcache(
            q, k_cache, v_cache, k, v, cache_seqlens=lengths, block_table=table, causal=True
        )

    cache, table = caches(), torch.tensor([[4, 9, 0], [7, 0, 0]], dtype=torch.int32)
    # What no sequence holds may be anything.
    cache[1][0] = cache[1][7, 5:] = math.nan
    ours = random(2, 1, HEADS, DIM), *random(2, 2, 1, KV_HEADS, DIM), *cache
    ours += torch.tensor([11, 3], dtype=torch.int32), table
    theirs = gpu.put(*ours)
    attend(*theirs)
    with gpu.never_waiting():
        out = attend(*theirs)
    close(host(out), attend(*ours))
    out, replay = gpu.capture(lambda: attend(*theirs))
    for inputs in (ours, theirs):
        inputs[0].neg_()
        inputs[5].add_(int(gpu.captures_pytorch))
    replay()
    close(host(out), attend(*ours))


@check
def a_tensor_on_the_wrong_device_is_named(gpu):
    q, k, v = random(3, 4, KV_HEADS, DIM)
    plan = heedful.Plan([0, 4], [4])
    with raises(ValueError, "sinks is on the CPU, but must be on cuda:0"):
        plan.run(*gpu.put(q, k, v), sinks=torch.zeros(KV_HEADS))
    with raises(ValueError, "v is on cuda:0, but must be on the CPU"):
        plan.run(q, k, *gpu.put(v))


def main():
    if not torch.cuda.is_available():
        print("PyTorch sees no GPU")
        return 77
    failures = 0
    for function in CHECKS:
        torch.manual_seed(0)
        try:
            function(Gpu())
            print(f"{function.__name__}: passed", flush=True)
        except Exception:  # noqa: BLE001 - the other checks must still run
            print(f"{function.__name__}: FAILED\n{traceback.format_exc()}", flush=True)
            failures += 1
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
