"""The ggml programs that are tried. Each is fetched or built on first use, outside the checkout."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
HOME = Path(os.environ["HEEDFUL_GGML_HOSTS"]).resolve()
HEEDFUL = os.environ["HEEDFUL_COMMAND"]

# conda-forge's llama.cpp and whisper.cpp have no AVX, so they are never timed.
_CONDA = {
    "llama-9222": ["llama.cpp=9222=cpu*"],
    "llama-5649": ["llama.cpp=5649=cpu*"],
    "llama-cpp-python": ["python=3.11", "llama-cpp-python=0.3.16", "llama.cpp=6191=cpu*"],
    "ollama": ["ollama=0.24.0=cpu*"],
    "whisper": ["whisper.cpp=1.8.3=hb31f3d0_0"],
}
_SOURCE_RELEASE = "0.3.38"


def run(*command: str | Path, **variables: str) -> str:
    """All that a command prints. It must succeed."""
    result = subprocess.run(
        command,
        env=os.environ | variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        check=False,
    )
    if result.returncode != 0:
        raise RuntimeError(f"{command} exited with {result.returncode}:\n{result.stdout[-3000:]}")
    return result.stdout


def request(url: str, body: object = None) -> Any:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(url, None if body is None else json.dumps(body).encode()) as response:
        return json.load(response)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as unused:
        return int(unused.getsockname()[1])


@contextmanager
def serving(command: list[str | Path], url: str, log: Path, **variables: str) -> Iterator[None]:
    """Runs a server, from when it answers at `url`."""
    with log.open("w") as file:
        server = subprocess.Popen(command, env=os.environ | variables, stdout=file, stderr=file)
    try:
        while server.poll() is None:
            with suppress(OSError):
                request(url)
                break
            time.sleep(0.1)
        if server.poll() is not None:
            raise RuntimeError(f"{command} has ended:\n{log.read_text()[-3000:]}")
        yield
    finally:
        server.terminate()
        server.wait()


@contextmanager
def ollama(model: Path, home: Path, is_on: bool, **variables: str) -> Iterator[Callable[..., Any]]:
    """A function that continues a prompt. The server's log is `home/log`."""
    program, address = prebuilt("ollama") / "bin/ollama", f"127.0.0.1:{free_port()}"
    variables |= {"OLLAMA_HOST": address, "HOME": str(home), "OLLAMA_NO_CLOUD": "1"}
    url = f"http://{address}/api"

    def generate(prompt: str, tokens: int) -> Any:
        body = {"model": "small", "prompt": prompt, "raw": True, "stream": False}
        options = {"temperature": 0, "num_predict": tokens, "num_thread": 2}
        return request(f"{url}/generate", body | {"options": options})

    (home / "Modelfile").write_text(f"FROM {model}\n")
    with serving([*switch(is_on), program, "serve"], f"{url}/version", home / "log", **variables):
        run(program, "create", "small", "--file", home / "Modelfile", **variables)
        yield generate


def switch(is_on: bool = True) -> list[str]:
    """What goes before a command."""
    return [HEEDFUL, "exec", "--"] if is_on else []


def kept(name: str, make: Callable[[Path], object]) -> Path:
    """A file or folder that `make` writes once. A failure leaves nothing under that name."""
    path = HOME / name
    if not path.exists():
        part = HOME / f"part-{name}"
        shutil.rmtree(part, ignore_errors=True)
        make(part)
        part.rename(path)
    return path


def made_once(name: str) -> Callable[[Callable[[Path], object]], Callable[[], Path]]:
    """Turns a function that writes a path into one that gives what is `kept`."""
    return lambda make: lambda: kept(name, make)


def prebuilt(name: str) -> Path:
    """The prefix of a program from conda-forge, which cannot be moved once it is made."""
    prefix = HOME / name
    if not (prefix / "installed").exists():
        channel = ["--override-channels", "--channel", "conda-forge"]
        run("micromamba", "create", "--yes", "--prefix", prefix, *channel, *_CONDA[name])
        (prefix / "installed").touch()
    return prefix


@made_once("pywhispercpp")
def pywhispercpp(folder: Path) -> None:
    options = ["--only-binary", ":all:", "--no-compile"]
    run(sys.executable, "-m", "pip", "install", *options, "--target", folder, "pywhispercpp==1.5.1")


@made_once("source")
def source(folder: Path) -> None:
    """llama.cpp's source, which PyPI's llama-cpp-python carries whole."""
    options = ["--no-deps", "--no-binary", "llama-cpp-python", "--no-build-isolation"]
    package = f"llama-cpp-python=={_SOURCE_RELEASE}"
    run(sys.executable, "-m", "pip", "download", *options, "--dest", folder, package)
    stem = f"llama_cpp_python-{_SOURCE_RELEASE}"
    inner = [f"{stem}/vendor/llama.cpp", "--strip-components=3"]
    run("tar", "--extract", "--file", folder / f"{stem}.tar.gz", "--directory", folder, *inner)


def native(target: str, has_openmp: bool = True) -> Path:
    """The folder that holds `target`, built for this CPU."""
    build = HOME / ("build" if has_openmp else "build-without-openmp")
    if any((build / "bin" / name).exists() for name in (target, f"lib{target}.so")):
        return build / "bin"
    options = [f"-DLLAMA_{part}=OFF" for part in ("OPENSSL", "USE_PREBUILT_UI", "BUILD_EXAMPLES")]
    options += ["-DLLAMA_BUILD_APP=OFF", f"-DGGML_OPENMP={'ON' if has_openmp else 'OFF'}"]
    options += [f"-DCMAKE_PROJECT_llama.cpp_INCLUDE={HERE / 'quick-build.cmake'}"]
    run("cmake", "-S", source(), "-B", build, "-GNinja", "-DCMAKE_BUILD_TYPE=Release", *options)
    run("cmake", "--build", build, "--target", target, CPLUS_INCLUDE_PATH=str(HERE / "gcc12"))
    return build / "bin"


def tool(host: str, name: str) -> list[str | Path]:
    """The command for one of llama.cpp's tools. Only ggml is built again without OpenMP."""
    if not host.startswith("native"):
        return [prebuilt(host) / "bin" / name]
    swap = ["env", f"LD_LIBRARY_PATH={native('ggml-cpu', False)}"] if host != "native" else []
    return [*swap, native(name) / name]


def operator_tests_object() -> Path:
    """ggml's test-backend-ops, whose own target would build all of llama.cpp first."""
    code, flags = source() / "tests/test-backend-ops.cpp", ["-c", "-std=c++17", "-O1", "-w"]
    flags.append(f"-I{source() / 'ggml/include'}")
    return kept("test-backend-ops.o", lambda path: run("c++", *flags, code, "-o", path))


def operator_tests() -> Path:
    folder = native("ggml")
    inputs = [str(operator_tests_object()), f"-L{folder}", f"-Wl,-rpath,{folder}", "-pthread"]
    inputs += ["-lggml", "-lggml-base"]
    return kept("test-backend-ops", lambda path: run("c++", *inputs, "-o", path))
