"""ONNX Runtime's GroupQueryAttention for causal calls, and MultiHeadAttention for the rest. The
delta rule is its LinearAttention, and the convolution its CausalConvWithState.

All of a step's calls are one graph, with its inputs, outputs and caches bound in place.
"""

import itertools
import os
from collections.abc import Iterator
from functools import partial

# ONNX Runtime reads this as it loads. A benchmark should send nothing anywhere.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime
import torch
from onnx import ValueInfoProto, helper

from ..calls import DenseCall, Form, Kernel, forms, step_calls
from ..problem import Problem
from ..workload import Kind, Workload

_DOMAIN = "com.microsoft"
_HIDDEN = -6e4
"""About the lowest finite f16."""
_FATAL_ERRORS_ONLY = 4


def version() -> str:
    return str(onnxruntime.__version__)


def offered(workload: Workload) -> list[Form]:
    if workload.kind is not Kind.LINEAR:
        return forms(workload, ["f32", "f16"], folds=[True, False])
    orders = [False, True] if workload.operation == "causal_conv" else [False]
    choices = itertools.product([True, False], orders)
    return [Form("f32", in_place=one, channel_major=other) for one, other in choices]


def prepare(problem: Problem, form: Form, threads: int) -> Kernel:
    graph, workload = _Graph(), problem.workload
    if workload.kind is Kind.LINEAR:
        add = graph.add_rule if workload.operation == "delta_rule" else graph.add_convolution
        results = [add(workload, it, form) for it in list(_rectangles(problem)) * workload.layers]
    else:
        results = [graph.add(call, form) for call in step_calls(problem, form)]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = _FATAL_ERRORS_ONLY
    session = onnxruntime.InferenceSession(graph.serialise(), options, ["CPUExecutionProvider"])
    binding = session.io_binding()
    for name, value in graph.inputs.items():
        binding.bind_ortvalue_input(name, value)
    for name, value in graph.outputs.items():
        binding.bind_ortvalue_output(name, value)

    # A binding does not keep its memory alive, so the kernel holds on to the graph.
    def run(_graph: _Graph) -> None:
        session.run_with_iobinding(binding)

    return Kernel(partial(run, graph), len(results), results.__getitem__)


def _rectangles(problem: Problem) -> Iterator[dict[str, torch.Tensor]]:
    """A linear layer's tensors in f32, for each run of sequences that can be one batch."""
    tensors, first_seq, first_token = {k: x.float() for k, x in problem.tensors.items()}, 0, 0
    for (length, is_fresh), run in itertools.groupby((m, m == n) for m, n in problem.workload.seqs):
        seqs = len(list(run))
        tokens = slice(first_token, first_token + seqs * length)
        call = {name: tensors[name] for name in tensors.keys() & {"weight", "bias"}}
        for name in tensors.keys() & {"q", "k", "v", "g", "beta", "x"}:
            call[name] = tensors[name][tokens].unflatten(0, (seqs, length))
        call["past" if not is_fresh else "fresh"] = tensors["state"][first_seq : first_seq + seqs]
        yield call
        first_seq, first_token = first_seq + seqs, tokens.stop


class _Graph:
    def __init__(self) -> None:
        self.inputs: dict[str, onnxruntime.OrtValue] = {}
        self.outputs: dict[str, onnxruntime.OrtValue] = {}
        self._nodes: list[object] = []

    def add(self, call: DenseCall, form: Form) -> torch.Tensor:
        """Adds a node, and gives a view of where its result will be."""
        _, heads, rows, dim = call.q.shape
        _, kv_heads, keys, _ = call.k.shape
        out = torch.empty(1, rows, heads * dim, dtype=call.q.dtype)
        inputs, outputs = [self._input(_by_token(call.q))], [self._output(_value(out))]
        make_node = partial(helper.make_node, domain=_DOMAIN, num_heads=heads)
        if call.is_causal:
            new = [self._input(_by_token(x[:, :, keys - rows :])) for x in (call.k, call.v)]
            caches = [self._input(call.k), self._input(call.v)]
            lengths = [self._input(torch.tensor([n], dtype=torch.int32)) for n in (keys - 1, keys)]
            inputs += new + caches + lengths
            outputs += [self._output(self.inputs[cache]) for cache in caches]
            node = make_node("GroupQueryAttention", inputs, outputs, kv_num_heads=kv_heads)
        else:
            # K and V by token are the faster form, unless there are too few rows to repay their
            # being transposed on each call.
            inputs += [self._input(x if form.folded else _by_token(x)) for x in call.repeated_kv()]
            if not call.is_full:
                inputs += ["", "", self._input(call.bias(call.q.dtype, _HIDDEN)[None, None])]
            node = make_node("MultiHeadAttention", inputs, outputs)
        self._nodes.append(node)
        return out.view(rows, heads, dim).transpose(0, 1)

    def add_rule(
        self, workload: Workload, call: dict[str, torch.Tensor], form: Form
    ) -> torch.Tensor:
        """It cannot normalize, so it is given Q and K that are normalized already."""
        q, k, v = (call[name] for name in "qkv")
        if workload.normalize_qk:
            q, k = (x * (x.square().sum(3, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
        past, present = self._states(call, form)
        inputs = [self._copy(x.flatten(2)) for x in (q, k, v)] + [past]
        inputs += [self._copy(call[it].flatten(2)) if it in call else "" for it in ("g", "beta")]
        words = ["gated"] * ("g" in call) + ["delta"] * ("beta" in call)
        out = torch.empty(v.shape)
        node = helper.make_node(
            "LinearAttention",
            inputs,
            [self._output(_value(out.flatten(2))), present],
            domain=_DOMAIN,
            q_num_heads=workload.k_heads,
            kv_num_heads=workload.v_heads,
            update_rule="_".join(words) or "linear",
        )
        self._nodes.append(node)
        return out.flatten(0, 1).transpose(0, 1)

    def add_convolution(
        self, workload: Workload, call: dict[str, torch.Tensor], form: Form
    ) -> torch.Tensor:
        if form.channel_major:
            call = {name: x.mT if x.dim() == 3 else x for name, x in call.items()}
        past, present = self._states(call, form)
        bias = self._copy(call["bias"]) if "bias" in call else ""
        out = torch.empty(call["x"].shape)
        node = helper.make_node(
            "CausalConvWithState",
            [self._copy(call["x"]), self._copy(call["weight"][:, None]), bias, past],
            [self._output(_value(out)), present],
            domain=_DOMAIN,
            activation="silu" if workload.silu else "none",
            channels_last=int(not form.channel_major),
        )
        self._nodes.append(node)
        return out.transpose(0, 1) if form.channel_major else out.permute(2, 0, 1)

    def _states(self, call: dict[str, torch.Tensor], form: Form) -> tuple[str, str]:
        """The names of the state that a call starts from, if any, and of the one that it leaves."""
        if "fresh" in call:
            return "", self._output(_value(torch.empty(call["fresh"].shape)))
        past = self._copy(call["past"])
        present = self.inputs[past] if form.in_place else _value(torch.empty(call["past"].shape))
        return past, self._output(present)

    def _copy(self, tensor: torch.Tensor) -> str:
        return self._input(tensor.clone(memory_format=torch.contiguous_format))

    def serialise(self) -> bytes:
        def describe(values: dict[str, onnxruntime.OrtValue]) -> list[ValueInfoProto]:
            info = helper.make_tensor_value_info
            return [info(name, x.element_type(), x.shape()) for name, x in values.items()]

        graph = helper.make_graph(
            self._nodes, "step", describe(self.inputs), describe(self.outputs)
        )
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid(_DOMAIN, 1)]
        return bytes(
            helper.make_model(graph, ir_version=10, opset_imports=opsets).SerializeToString()
        )

    def _input(self, tensor: torch.Tensor) -> str:
        name = f"input{len(self.inputs)}"
        self.inputs[name] = _value(tensor)
        return name

    def _output(self, value: onnxruntime.OrtValue) -> str:
        name = f"output{len(self.outputs)}"
        self.outputs[name] = value
        return name


def _by_token(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.transpose(1, 2).flatten(2)


def _value(tensor: torch.Tensor) -> onnxruntime.OrtValue:
    return onnxruntime.OrtValue.ortvalue_from_numpy(tensor.contiguous().numpy())
