"""The Python examples of the manual run, and so do those of the manuals that were released."""

import re
import runpy
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
PAGES = [*sorted((TESTS.parents[2] / "docs").glob("*.md")), *(TESTS / "released").glob("*.txt")]
# An example that has not changed runs once.
EXAMPLES = {
    code: f"{page.stem}-{index}"
    for page in PAGES
    for index, code in enumerate(re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text()))
}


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
