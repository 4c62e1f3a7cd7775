"""OpenVINO's ScaledDotProductAttention, compiled once for each shape, in f32 or bf16."""

import sys
from functools import cache, partial

# OpenVINO starts its telemetry on import if it finds this package, and does without otherwise.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import openvino
import torch
from openvino import opset13

from ..calls import Form, Kernel, forms, step_calls
from ..problem import DTYPES, Problem
from ..workload import Workload

_CORE = openvino.Core()
_HIDDEN = -3e38


def version() -> str:
    return str(openvino.__version__).split("-")[0]


def offered(workload: Workload) -> list[Form]:
    return forms(workload, ["f32", "bf16"], folds=[True])


def prepare(problem: Problem, form: Form, threads: int) -> Kernel:
    dtype = getattr(openvino.Type, form.dtype)

    @cache
    def compiled(causal: bool, *shapes: tuple[int, ...]) -> openvino.CompiledModel:
        inputs = [opset13.parameter(shape, dtype) for shape in shapes]
        model = openvino.Model(
            [opset13.scaled_dot_product_attention(*inputs, causal=causal)], inputs
        )
        options = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": form.dtype}
        return _CORE.compile_model(model, "CPU", options)

    # A request does not keep shared memory alive, so its inputs are kept beside it.
    requests = []
    for call in step_calls(problem, form):
        tensors = [call.q, *call.repeated_kv()]
        if not (call.is_full or call.is_square_causal):
            tensors.append(call.bias(call.q.dtype, _HIDDEN)[None, None])
        model = compiled(call.is_square_causal, *(tuple(x.shape) for x in tensors))
        request = model.create_infer_request()
        # NumPy has no bf16, so the bytes go as they are.
        inputs = [x.view(torch.uint8).numpy() for x in tensors]
        for index, (array, x) in enumerate(zip(inputs, tensors, strict=True)):
            request.set_input_tensor(index, openvino.Tensor(array, list(x.shape), dtype))
        requests.append((request, inputs))

    return Kernel.of_calls(
        [partial(request.infer, share_outputs=True) for request, _ in requests],
        lambda index: torch.from_numpy(requests[index][0].get_output_tensor().data).view(
            DTYPES[form.dtype]
        ),
    )
