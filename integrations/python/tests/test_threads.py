"""Threads and processes."""

import contextlib
import multiprocessing
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import heedful
from heedful import scaled_dot_product_attention as sdpa


@pytest.fixture
def qkv():
    yield torch.randn(3, 1, 4, 600, 64)
    heedful.set_num_threads(None)


def test_results_are_the_same_bits_on_any_threads(qkv):
    expected = sdpa(*qkv)
    for threads in (1, 3):
        heedful.set_num_threads(threads)
        assert torch.equal(sdpa(*qkv), expected)
    with pytest.raises(ValueError, match="threads is 0"):
        heedful.set_num_threads(0)


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_a_pool_ends_when_another_is_chosen(qkv):
    def helpers():
        names = []
        for path in Path("/proc/self/task").glob("*/comm"):
            with contextlib.suppress(OSError):
                names.append(path.read_text())
        return sum(name.startswith("heedful-") for name in names)

    arrays, plans = qkv[:, 0, :, :5].numpy(), []
    for threads in (4, 5, 6, 7, 1):
        heedful.set_num_threads(threads)
        plans.append(heedful.Plan([0, 4], [4]))
        plans[-1].run(*arrays)
        sdpa(*arrays)
    deadline = time.monotonic() + 60
    while helpers() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert helpers() == 0


@pytest.mark.parametrize("array", [torch.clone, torch.Tensor.numpy])
def test_decodes_finish_while_another_thread_prefills(array):
    prompt, cache = array(torch.randn(1, 4, 4096, 64)), array(torch.randn(1, 8, 1024, 64))
    sdpa(cache[:, :, :1], cache, cache)
    decodes = 0
    with ThreadPoolExecutor(1) as pool:
        prefill = pool.submit(sdpa, prompt, prompt, prompt)
        while not prefill.done():
            sdpa(cache[:, :, :1], cache, cache)
            decodes += prefill.running()
    # A decode that queued behind the prefill would end with it. It has 10,000 times their work.
    assert decodes >= 10


def test_python_threads_may_share_a_plan():
    plan, layers = heedful.Plan([0, 1], [3000]), torch.randn(8, 3, 3000, 2, 32)
    with ThreadPoolExecutor(4) as pool:
        outs = list(pool.map(lambda x: plan.run(x[0, :1], x[1], x[2]), layers))
    assert all(
        torch.equal(out, plan.run(q[:1], k, v)) for out, (q, k, v) in zip(outs, layers, strict=True)
    )


def test_other_threads_run_during_a_call(qkv):
    # NumPy keeps the GIL here, and no switch is forced, so only the call can let the thread run.
    arrays, woken, ran = list(qkv.numpy()), threading.Event(), []
    sdpa(*arrays)
    thread = threading.Thread(target=lambda: ran.append(woken.wait()))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        thread.start()
        woken.set()
        assert any(sdpa(*arrays) is not None and ran for _ in range(1000))
    finally:
        sys.setswitchinterval(interval)
        thread.join()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_wait_for_its_parents_threads(qkv):
    expected = sdpa(*qkv).numpy()
    sdpa(*qkv.numpy())

    def attend():
        assert all(np.array_equal(out, expected) for out in (sdpa(*qkv), sdpa(*qkv.numpy())))

    child = multiprocessing.get_context("fork").Process(target=attend)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def test_importing_the_package_imports_no_array_library():
    code = "import sys, heedful; assert not {'torch', 'numpy', 'transformers'} & set(sys.modules)"
    subprocess.run([sys.executable, "-I", "-c", code], check=True)


def test_numpy_needs_no_pytorch():
    code = """if True:
        import pickle, sys
        sys.modules["torch"] = None
        import heedful, numpy
        q = numpy.ones((2, 1, 8), numpy.float32)
        plan = pickle.loads(pickle.dumps(heedful.Plan([0, 2], [2], causal=True)))
        assert (plan.run(q, q, q) == heedful.scaled_dot_product_attention(q, q, q)).all()
    """
    subprocess.run([sys.executable, "-I", "-c", code], check=True)


@pytest.mark.parametrize("level, shown", [("portable", "portable"), ("fast", "HEEDFUL_SIMD")])
def test_the_environment_chooses_the_simd_level(level, shown):
    command = [sys.executable, "-I", "-c", "import heedful; print(heedful.cpu_info()['simd'])"]
    environment = os.environ | {"HEEDFUL_SIMD": level}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert shown in (result.stderr if result.returncode else result.stdout)
    assert bool(result.returncode) == (level == "fast")


@pytest.mark.skipif(sys.platform != "linux", reason="reads its size from /proc")
def test_running_out_of_memory_is_an_error_and_new_shapes_keep_none():
    code = """if True:
        import resource, heedful, numpy, pytest
        def size(field):
            return int(open("/proc/self/statm").read().split()[field]) * resource.getpagesize()

        heedful.set_num_threads(1)
        x = numpy.ones((1, 1, 8), numpy.float32)
        def attend(widths):
            for width in widths:
                lists = numpy.zeros((1, 1, width), numpy.int32)
                heedful.Plan([0, 1], [1]).run(x, x, x, key_indices=lists)
            return size(1)
        assert -attend(range(1, 3000)) + attend(range(3000, 9000)) < 3 << 20

        step, many = ([0, 2**22], [2**22]), numpy.broadcast_to([0, 1], (2**22, 1, 2))
        q = numpy.broadcast_to(x, (2**22, 1, 8))
        resource.setrlimit(resource.RLIMIT_AS, (size(0) + (30 << 20),) * 2)
        pytest.raises(MemoryError, heedful.key_ranges.first_keys_and_window, *step, 4, 100)
        pytest.raises(MemoryError, heedful.Plan, *step, key_ranges=many)
        pytest.raises(MemoryError, heedful.Plan(*step).run, q, q, q)
    """
    subprocess.run([sys.executable, "-I", "-c", code], check=True)
