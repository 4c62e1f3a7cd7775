"""What the wheel installs beside the package."""

import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

COMMAND = Path(sysconfig.get_path("scripts")) / "heedful"

CHILD = """if True:
    import os, sys, torch
    q = torch.randn(1, 2, 3, 8)
    torch.nn.functional.scaled_dot_product_attention(q, q, q)
    print(sys.modules["heedful"].stats()["served"], os.environ["LD_PRELOAD"])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="ggml's library is for Linux")
def test_exec_finds_ggmls_library_and_switches_a_child_process_on_in_silence():
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-I', '-c', {CHILD!r}])"
    command = [COMMAND, "exec", "--", sys.executable, "-I", "-c", parent]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    served, preloaded = result.stdout.split(maxsplit=1)
    assert (served, result.stderr) == ("1", "")
    assert str(Path(sysconfig.get_path("data")).resolve() / "lib/libggml-heedful.so") in preloaded
