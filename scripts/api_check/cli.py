"""The command's flags, from its help, and its JSON fields, from a short run of each subcommand."""

import json
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

_WORKLOAD = {"name": "w", "q_heads": 2, "kv_heads": 1, "head_dim": 16, "dtype": "f16"}
_MODEL = {
    "model_type": "llama",
    "hidden_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_hidden_layers": 2,
    "max_position_embeddings": 256,
    "torch_dtype": "float16",
}
_INPUTS = {
    "workloads.json": json.dumps([_WORKLOAD | {"causal": True, "seqs": [[32, 64], [1, 64]]}]),
    "config.json": json.dumps(_MODEL),
    "trace.csv": "ContextTokens,GeneratedTokens\n40,3\n100,2\n7,5\n",
}
_CASE = Path(__file__).parents[2] / "conformance" / "tests" / "kit" / "case-0.1.safetensors"
_BENCH = "bench workloads.json --seconds 0 --ceilings 100,10"
_RUNS = (
    "devices",
    "run case.safetensors",
    "verify --cases 2",
    _BENCH,
    f"{_BENCH} --baseline bench.json",
    "inspect config.json",
    "buckets --ladder linear:32,32,128 --trace trace.csv",
    "buckets --fit trace.csv --count 2 --step 8",
    "replay trace.csv --model config.json --save-buckets set.json",
    "replay trace.csv --model config.json --dry-run",
    "buckets --file set.json",
    "tune --workloads workloads.json",
)
"""In order, since some read what an earlier one wrote."""


def facts(binary: Path) -> set[str]:
    found: set[str] = set()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for name, text in _INPUTS.items():
            (folder / name).write_text(text)
        (folder / "case.safetensors").write_bytes(_CASE.read_bytes())

        def heedful(arguments: str) -> str:
            command = [str(binary), *arguments.split()]
            return subprocess.check_output(command, cwd=folder, text=True)

        for run in _RUNS:
            subcommand, output = run.split()[0], heedful(f"{run} --json")
            (folder / f"{subcommand}.json").write_text(output)
            # Which devices follow the CPU depends on the machine.
            lines = output.splitlines()[: 1 if subcommand == "devices" else None]
            fields = {field for line in lines for field in _fields(json.loads(line))}
            found |= {f"`{run}` prints {field}" for field in fields}
            flags = re.findall(
                r"^ +(?:-\w, )?(--[\w-]+)", heedful(f"{subcommand} -h"), re.MULTILINE
            )
            found |= {f"`{subcommand}` takes {flag}" for flag in flags}
    return found


def _fields(value: object, path: str = "") -> Iterator[str]:
    if isinstance(value, list):
        for item in value:
            yield from _fields(item, f"{path}[]")
    if isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}"
            yield from _fields(item, f"{path}.{key}")
