"""`torch.ops.heedful` under PyTorch's compilers, tracers, autograd and profiler."""

import io
import subprocess
import sys

import pytest
import torch
from batches import SEQ_LENS, SLOTS, STARTS, TABLE, caches, packed
from compilers import compile_whole
from torch._dynamo.testing import CompileCounter
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.bias import causal_lower_right
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import heedful
from heedful import flash_attn
from heedful import scaled_dot_product_attention as sdpa


class Everything(torch.nn.Module):
    """Calls each of the four functions, with a plan that is made from its inputs."""

    def forward(self, q, k, v, k_cache, v_cache, starts, seq_lens, table, slots):
        heedful.append(k, v, k_cache, v_cache, slots)
        plan = heedful.Plan(starts, seq_lens, table, causal=True)
        states = [plan.run_with_lse(q, k_cache, v_cache, softcap=cap) for cap in (None, 2.0)]
        merged, _ = heedful.merge_states([out for out, _ in states], [lse for _, lse in states])
        q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
        return merged + 1, sdpa(q, k, v, is_causal=True, enable_gqa=True) + 1


def inputs(seq_lens=SEQ_LENS):
    return *packed(), *caches(), *map(torch.tensor, (STARTS, seq_lens, TABLE, SLOTS))


def exported(module, arguments, **options):
    file = io.BytesIO()
    torch.export.save(torch.export.export(module, arguments, **options), file)
    return torch.export.load(io.BytesIO(file.getvalue())).module()


TRACERS = {
    "inductor": lambda module, x: compile_whole(module, "inductor"),
    "dynamic": lambda module, x: compile_whole(module, dynamic=True),
    "export": exported,
    "strict export": lambda module, x: exported(module, x, strict=True),
    "make_fx": lambda module, x: make_fx(module)(*x),
    "symbolic make_fx": lambda module, x: make_fx(module, tracing_mode="symbolic")(*x),
}


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_traced_program_is_right_on_other_values_and_lengths(tracer):
    program = TRACERS[tracer](Everything(), inputs())
    for seq_lens in (SEQ_LENS, [6, 11, 2, 9]):
        ours = inputs(seq_lens)
        theirs = [x.clone() for x in ours]
        torch.testing.assert_close(program(*ours), Everything()(*theirs), rtol=0, atol=0)
        torch.testing.assert_close(ours, tuple(theirs), rtol=0, atol=0, equal_nan=True)


class Recorded(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "heedful":
            self.calls[func.__name__.partition(".")[0]] = func, args
        return func(*args, **kwargs or {})


OPERATORS = ["append", "attend", "attend_rows_with_lse", "merge_states"]


@pytest.mark.parametrize("name", [*OPERATORS, "plan"])
def test_operators_pass_opcheck(name):
    arguments = [x.nan_to_num() for x in inputs()]
    with Recorded() as recorded:
        Everything()(*arguments)
    torch.library.opcheck(*recorded.calls[name])


def test_each_steps_plan_reuses_one_compiled_layer():
    counter, (q, k, v), out = CompileCounter(), packed(), torch.empty(12, 4, 8)
    layer = compile_whole(lambda plan: plan.run(q, k, v, out=out), counter)
    for starts, seq_lens in [(STARTS, SEQ_LENS), ([0, 12], [40]), ([0, 1, 9], [30, 8])]:
        plan = heedful.Plan(starts, seq_lens, causal=True)
        assert layer(plan) is out and torch.equal(out, plan.run(q, k, v))
    assert counter.frame_count == 1


def test_lists_and_causal_biases_compile_whole():
    def attend(q, k, v, bias):
        plan = heedful.Plan([0, 2, 3], [4, 6], key_ranges=[[[0, 2], [3, 4]], [[1, 3]], [[0, 9]]])
        return plan.run(q[:3], k, v), sdpa(q[:, 0], k[:, 0], v[:, 0], bias)

    arguments = *packed(), causal_lower_right(12, 42)
    compiled = compile_whole(attend, "eager")
    torch.testing.assert_close(compiled(*arguments), attend(*arguments))
    with pytest.raises(TypeError, match="seq_lens is float32"):
        compile_whole(lambda *qkv: heedful.Plan([0, 12], [41.5]).run(*qkv))(*packed())


@pytest.mark.parametrize("compiled", [False, True])
def test_only_a_plans_backward_pass_raises(compiled):
    module, (q, *others) = Everything(), inputs()
    expected = module(q, *others)
    module = compile_whole(module) if compiled else module
    with torch.enable_grad():
        results = module(q.requires_grad_(), *others)
        torch.testing.assert_close(results, expected)
        with pytest.raises(RuntimeError, match="no backward pass"):
            results[0].sum().backward()


def test_tangents_are_not_dropped():
    q = torch.randn(1, 2, 3, 8)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda x: sdpa(x, q, q), (q,), (q,))


def test_calls_show_in_the_profiler():
    with torch.profiler.profile() as profile:
        Everything()(*inputs())
    assert {f"heedful::{name}" for name in OPERATORS} <= {event.name for event in profile.events()}


def test_damaged_plans_are_refused():
    with Recorded() as recorded:
        Everything()(*inputs())
    attend, (plan, *arguments) = recorded.calls["attend"]
    for damaged in (plan[:20], plan[:0], torch.full_like(plan, 255)):
        with pytest.raises(ValueError, match="encoded heedful.Plan"):
            attend(damaged, *arguments)


def test_the_order_of_imports_does_not_matter():
    code = """if True:
        import heedful, torch
        q, sdpa = torch.randn(1, 2, 3, 8), heedful.scaled_dot_product_attention
        out = torch.compile(sdpa, fullgraph=True, backend="eager")(q, q, q)
        assert torch.equal(out, sdpa(q, q, q))
    """
    subprocess.run([sys.executable, "-I", "-c", code], check=True)


def test_meta_tensors_give_shapes():
    arguments = inputs()
    results = Everything()(*(x.to("meta") for x in arguments))
    assert [(x.shape, x.is_meta) for x in results] == [
        (x.shape, True) for x in Everything()(*arguments)
    ]
    with pytest.raises(ValueError, match="on meta"):
        heedful.Plan(*(x.to("meta") for x in arguments[5:7])).run(*arguments[:3])


def test_flops_are_counted_as_pytorch_counts_them():
    def flops(function, *arguments, **options):
        with FlopCounterMode(display=False) as counter:
            function(*arguments, **options)
        return counter.get_total_flops()

    q, (k, v) = torch.randn(2, 4, 5, 16), torch.randn(2, 2, 4, 9, 16)
    expected = flops(torch.nn.functional.scaled_dot_product_attention, q, k, v)
    assert flops(sdpa, q, k, v) == expected > 0
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    assert flops(flash_attn.flash_attn_with_kvcache, q, k, v) == expected
    plan = heedful.Plan([0, 5, 10], [9, 9])
    assert flops(plan.run, *(x.flatten(0, 1) for x in (q, k, v))) == expected


def test_a_scale_may_be_a_tensor_under_a_compiler():
    def layer(q, k, v, k_cache, v_cache, slots, scale):
        heedful.append(k, v, k_cache, v_cache, slots, k_scale=scale)
        return plan.run(q, k_cache, v_cache, scale=scale, k_scale=scale), sdpa(q, q, q, scale=scale)

    plan, counter = heedful.Plan(STARTS, SEQ_LENS, TABLE), CompileCounter()
    compiled = compile_whole(layer, counter)
    arguments = *packed(), *caches(), torch.tensor(SLOTS)
    for scale in (0.5, 0.125):
        torch.testing.assert_close(
            compiled(*arguments, torch.tensor(scale)), layer(*arguments, scale)
        )
    assert counter.frame_count == 1


def test_the_operator_that_0_2_0_exported_is_still_there():
    q, k, v = torch.randn(3, 1, 2, 5, 8)
    out = torch.ops.heedful.attend_rows(q, k, v, False, 0, None, *[None] * 6, 1)
    assert torch.equal(out, sdpa(q, k, v, is_causal=True))
