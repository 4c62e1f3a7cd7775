"""ONNX Runtime's GroupQueryAttention for causal calls, and MultiHeadAttention for the rest.

All of a step's calls are one graph, with its inputs, outputs and caches bound in place.
"""

import os
from functools import partial

# ONNX Runtime reads this as it loads. A benchmark should send nothing anywhere.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime
import torch
from onnx import ValueInfoProto, helper

from ..calls import DenseCall, Form, Kernel, forms, step_calls
from ..problem import Problem
from ..workload import Workload

_DOMAIN = "com.microsoft"
_HIDDEN = -6e4
"""About the lowest finite f16."""
_FATAL_ERRORS_ONLY = 4


def version() -> str:
    return str(onnxruntime.__version__)


def offered(workload: Workload) -> list[Form]:
    return forms(workload, ["f32", "f16"], folds=[True, False])


def prepare(problem: Problem, form: Form, threads: int) -> Kernel:
    graph = _Graph()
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
