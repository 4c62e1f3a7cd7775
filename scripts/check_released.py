#!/usr/bin/env python3
"""Checks that programs which follow the last release's docs still work.

It runs that release's whole Rust examples, and builds its sample port and that port's command,
against the libraries that `cargo test --workspace` has built. `integrations/c/check` does the same
for C. After a release, put its commit in `scripts/released`.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
RELEASE = (ROOT / "scripts/released").read_text(encoding="utf-8").strip()
PORT = "integrations/static-shape"
CRATES = ("heedful", "heedful_cli", "bytemuck")


def run(*command: str | Path, given: bytes | None = None) -> bytes:
    return subprocess.run(command, cwd=ROOT, input=given, stdout=subprocess.PIPE, check=True).stdout


def libraries() -> dict[str, Path]:
    """The workspace's libraries as its tests use them, so that nothing is built twice."""
    build = run("cargo", "test", "--locked", "--workspace", "--no-run", "--message-format=json")
    artifacts = [json.loads(line) for line in build.splitlines()]
    return {
        artifact["target"]["name"]: Path(file)
        for artifact in artifacts
        for file in artifact.get("filenames", [])
        if file.endswith(".rlib") and artifact["target"]["name"] in CRATES
    }


def whole_examples(release: Path) -> list[str]:
    """Those that need only `heedful`. The candle crate's own tests run the one that needs it."""
    pages = [release / "README.md", *sorted(release.glob("docs/*.md"))]
    text = "".join(page.read_text(encoding="utf-8") for page in pages)
    blocks = re.findall(r"^```rust\n(.*?)^```", text, flags=re.DOTALL | re.MULTILINE)
    return [block for block in blocks if "fn main() -> heedful::Result" in block]


def one_program(examples: list[str]) -> str:
    """Linking takes longer than all else, so the examples become modules of one program."""
    public = [example.replace("fn main", "pub fn main") for example in examples]
    modules = "".join(f"mod example{i} {{\n{example}}}\n" for i, example in enumerate(public))
    calls = "".join(f"example{i}::main()?;\n" for i in range(len(examples)))
    return f"{modules}fn main() -> heedful::Result<()> {{\n{calls}Ok(())\n}}\n"


def main() -> int:
    try:
        archive = run("git", "archive", RELEASE, "README.md", "docs", PORT)
    except subprocess.CalledProcessError:
        print(f"SKIPPED, since this checkout lacks the commit {RELEASE}")
        return 0
    built = libraries()
    with tempfile.TemporaryDirectory() as scratch:
        release = Path(scratch)
        run("tar", "-x", "-C", release, given=archive)
        rustc = ["rustc", "--edition=2024", "--cap-lints=allow", f"--out-dir={release}"]
        rustc += [f"-Ldependency={library.parent}" for library in built.values()]
        rustc += [f"--extern={name}={library}" for name, library in built.items()]

        examples = whole_examples(release)
        (release / "examples.rs").write_text(one_program(examples), encoding="utf-8")
        run(*rustc, release / "examples.rs")
        run(release / "examples")

        # The port reads its own version, which cargo would have given it.
        os.environ["CARGO_PKG_VERSION"] = RELEASE
        name = "heedful_static_shape"
        run(*rustc, "--crate-type=rlib", f"--crate-name={name}", release / PORT / "src/lib.rs")
        port = f"--extern={name}={release}/lib{name}.rlib"
        run(*rustc, "--emit=metadata", port, release / PORT / "examples/static-shape.rs")
    print(f"{len(examples)} examples of {RELEASE} ran, and its port builds")
    return 0 if examples else 1


if __name__ == "__main__":
    sys.exit(main())
