"""PyTorch on the project's CUDA emulator, whose device memory is the host's.

PyTorch cannot open the emulator. So a CPU tensor stands in for a CUDA one: it says that it is one,
to Python and through DLPack. PyTorch's own kernels run at once, and are in no stream or graph.
"""

import contextlib
import ctypes
from ctypes import byref, c_void_p

import torch
from cuda_checks import Gpu

DL_CUDA = 2
# In a DLManagedTensorVersioned, the version, owner, deleter, flags and address come first.
DEVICE_TYPE_OFFSET = 40

capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Absent:
    """Hides an attribute of a base class."""

    def __get__(self, *_):
        raise AttributeError


def keeping_the_class(method):
    """Inside an operator, PyTorch's methods give plain tensors."""
    return lambda self, *given, **named: method(self, *given, **named).as_subclass(type(self))


class OnEmulator(torch.Tensor):
    is_cpu, is_cuda = False, True
    __dlpack_c_exchange_api__ = Absent()
    gpu = None

    detach = keeping_the_class(torch.Tensor.detach)
    new_empty = keeping_the_class(torch.Tensor.new_empty)
    new_full = keeping_the_class(torch.Tensor.new_full)

    def cpu(self):
        self.gpu.reads += 1
        return self.as_subclass(torch.Tensor).clone()

    def __dlpack_device__(self):
        return DL_CUDA, 0

    def __dlpack__(self, *, stream=None, **options):
        # Any other value asks PyTorch to order two streams.
        self.gpu.reads += stream != -1
        if self.gpu.pool is not None:
            self.gpu.pool.append(self)
        capsule = self.as_subclass(torch.Tensor).__dlpack__(**options)
        address = capsule_pointer(capsule, b"dltensor_versioned") + DEVICE_TYPE_OFFSET
        ctypes.c_int32.from_address(address).value = DL_CUDA
        return capsule


def open_emulator():
    """The emulator's libcuda, or None if the library path leads to no driver or to a real one."""
    with contextlib.suppress(OSError):
        driver = ctypes.CDLL("libcuda.so")
        return driver if hasattr(driver, "emulatorWaits") else None
    return None


class EmulatedGpu(Gpu):
    captures_pytorch = False

    def __init__(self, driver, monkeypatch):
        self.driver, self.stream, self.reads = driver, c_void_p(), 0
        # While capturing, the tensors that the graph uses, which PyTorch would keep in a pool.
        self.pool = None
        monkeypatch.setattr(OnEmulator, "gpu", self)
        current = torch._C, "_cuda_getCurrentRawStream", lambda index: self.stream.value or 0
        monkeypatch.setattr(*current, raising=False)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", self._is_capturing)

    def move(self, tensor):
        return tensor.clone().as_subclass(OnEmulator)

    @contextlib.contextmanager
    def late_side_stream(self):
        """The emulator has no queue, so this counts launches instead."""
        default = c_void_p()
        before = self.driver.emulatorLaunches(default)
        with self._new_stream():
            yield
            assert self.driver.emulatorLaunches(self.stream) > 0
        assert self.driver.emulatorLaunches(default) == before

    @contextlib.contextmanager
    def never_waiting(self):
        before = self.driver.emulatorWaits(), self.reads
        yield
        assert (self.driver.emulatorWaits(), self.reads) == before

    def capture(self, function):
        graph, executable, pool = c_void_p(), c_void_p(), []
        with self._new_stream(), self.never_waiting():
            self._call("cuStreamBeginCapture_v2", self.stream, 0)
            self.pool = pool
            try:
                result = function()
            finally:
                self.pool = None
                self._call("cuStreamEndCapture", self.stream, byref(graph))
        self._call("cuGraphInstantiateWithFlags", byref(executable), graph, ctypes.c_uint64(0))
        return result, lambda pool=pool: self._call("cuGraphLaunch", executable, self.stream)

    def _is_capturing(self):
        return self.pool is not None

    @contextlib.contextmanager
    def _new_stream(self):
        """It is destroyed afterwards, as an `ExternalStream` may be."""
        before, self.stream = self.stream, c_void_p()
        self._call("cuStreamCreate", byref(self.stream), 1)
        try:
            yield
        finally:
            self._call("cuStreamDestroy_v2", self.stream)
            self.stream = before

    def _call(self, name, *arguments):
        context = c_void_p()
        self.driver.cuDevicePrimaryCtxRetain(byref(context), 0)
        self.driver.cuCtxPushCurrent_v2(context)
        code = getattr(self.driver, name)(*arguments)
        self.driver.cuCtxPopCurrent_v2(byref(context))
        assert code == 0, f"{name} gave {code}"
