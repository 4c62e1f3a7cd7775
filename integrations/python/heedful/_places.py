"""Where a call runs: on the CPU's threads, or on PyTorch's current stream of a GPU."""

import sys
from pathlib import Path
from types import ModuleType
from typing import TypeAlias

from . import _native
from ._arrays import AnyArray, is_on_gpu
from ._threads import runtime_for

Place: TypeAlias = _native.Runtime | tuple[_native.Gpu, int]

# They are never closed, since a captured graph may use their programs at any time.
_gpus: dict[int, _native.Gpu] = {}


def place_of(library: ModuleType, array: AnyArray) -> Place:
    return _current_stream(array.get_device()) if is_on_gpu(array) else runtime_for(library)


def open_gpus() -> list[Place]:
    return [_current_stream(index) for index in list(_gpus)]


def _current_stream(index: int) -> Place:
    torch = sys.modules["torch"]
    if index not in _gpus:
        _gpus.setdefault(index, _native.Gpu(index, _nvrtc_dirs(torch)))
    # The public spelling makes a Stream object, which takes as long as a launch.
    return _gpus[index], torch._C._cuda_getCurrentRawStream(index)


def _nvrtc_dirs(torch: ModuleType) -> list[Path]:
    """Where PyTorch's wheels have NVIDIA's compiler, which builds the kernels."""
    package = Path(torch.__path__[0])
    return [*sorted(package.parent.glob("nvidia/cu*/lib")), package / "lib"]
