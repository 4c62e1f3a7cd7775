"""`torch.ops.heedful` under PyTorch's compilers, tracers, autograd and profiler."""

import io
import subprocess
import sys

import pytest
import torch
from batches import SEQ_LENS, SLOTS, STARTS, TABLE, caches, packed
from torch._dynamo.testing import CompileCounter
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.bias import causal_lower_right
from torch.utils._python_dispatch import TorchDispatchMode

import heedful
from heedful import scaled_dot_product_attention as sdpa


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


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
    "inductor": lambda module, x: torch.compile(module, fullgraph=True),
    "dynamic": lambda module, x: torch.compile(
        module, fullgraph=True, dynamic=True, backend="aot_eager"
    ),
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


@pytest.mark.parametrize("name", ["append", "attend", "attend_rows", "merge_states", "plan"])
def test_operators_pass_opcheck(name):
    arguments = [x.nan_to_num() for x in inputs()]
    with Recorded() as recorded:
        Everything()(*arguments)
    checks = ["test_schema", "test_autograd_registration", "test_faketensor"]
    # The unused end of an encoded plan is left as it was allocated, so two cannot be compared.
    checks += ["test_aot_dispatch_dynamic"] * (name != "plan")
    torch.library.opcheck(*recorded.calls[name], test_utils=checks)


def test_each_steps_plan_reuses_one_compiled_layer():
    counter, (q, k, v), out = CompileCounter(), packed(), torch.empty(12, 4, 8)
    layer = torch.compile(lambda plan: plan.run(q, k, v, out=out), fullgraph=True, backend=counter)
    for starts, seq_lens in [(STARTS, SEQ_LENS), ([0, 12], [40]), ([0, 1, 9], [30, 8])]:
        plan = heedful.Plan(starts, seq_lens, causal=True)
        assert layer(plan) is out and torch.equal(out, plan.run(q, k, v))
    assert counter.frame_count == 1


def test_lists_and_causal_biases_compile_whole():
    def attend(q, k, v, bias):
        plan = heedful.Plan([0, 2, 3], [4, 6], key_ranges=[[[0, 2], [3, 4]], [[1, 3]], [[0, 9]]])
        return plan.run(q[:3], k, v), sdpa(q[:, 0], k[:, 0], v[:, 0], bias)

    arguments = *packed(), causal_lower_right(12, 42)
    compiled = torch.compile(attend, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(*arguments), attend(*arguments))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("output", [0, 1])
def test_only_backward_raises(compiled, output):
    module, (q, *others) = Everything(), inputs()
    expected = module(q, *others)
    module = torch.compile(module, fullgraph=True, backend="aot_eager") if compiled else module
    with torch.enable_grad():
        results = module(q.requires_grad_(), *others)
        torch.testing.assert_close(results, expected)
        with pytest.raises(RuntimeError, match="no backward pass"):
            results[output].sum().backward()


def test_tangents_are_not_dropped():
    q = torch.randn(1, 2, 3, 8)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda x: sdpa(x, q, q), (q,), (q,))


def test_calls_show_in_the_profiler():
    with torch.profiler.profile() as profile:
        Everything()(*inputs())
    names = {f"heedful::{name}" for name in ("append", "attend", "attend_rows", "merge_states")}
    assert names <= {event.name for event in profile.events()}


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
