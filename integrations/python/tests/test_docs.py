"""The Python examples of the manual run, and so do those of the last release's."""

import re
import runpy
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
RELEASE = (ROOT / "scripts/released").read_text().strip()
PAGES = {page.stem: page.read_text() for page in sorted(ROOT.glob("docs/*.md"))}
released = ["git", "grep", "-h", "", RELEASE, "--", "docs/*.md"]
PAGES[RELEASE] = subprocess.run(
    released, cwd=ROOT, capture_output=True, text=True, check=False
).stdout
# An example that has not changed runs once.
EXAMPLES = {
    code: f"{name}-{index}"
    for name, text in PAGES.items()
    for index, code in enumerate(re.findall(r"(?ms)^```python\n(.*?)^```", text))
}


@pytest.mark.skipif(not PAGES[RELEASE], reason=f"this checkout lacks the commit {RELEASE}")
def test_the_releases_examples_are_among_them():
    assert f"{RELEASE}-0" in EXAMPLES.values()


@pytest.mark.parametrize(
    "code",
    [
        pytest.param(code, id=name, marks=[pytest.mark.models] * ("from_pretrained" in code))
        for code, name in EXAMPLES.items()
    ],
)
def test_example_runs(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("example.py").write_text(code)
    runpy.run_path("example.py")
