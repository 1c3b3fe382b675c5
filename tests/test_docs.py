"""Every Python example in the README and the manual runs, and every link between pages leads somewhere."""

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def program_of(page):
    """A page's examples as one program, each on the lines that it has in the page."""
    text, program = page.read_text(), ""
    for example in EXAMPLE.finditer(text):
        program += "\n" * (text.count("\n", 0, example.start(1)) - program.count("\n")) + example[1]
    return program


@pytest.mark.parametrize("page", [p for p in PAGES if program_of(p)], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path):
    if "import torch" in program_of(page) and not (os.environ.get("CI") or find_spec("torch")):
        pytest.skip("needs PyTorch: pip install torch")
    script = tmp_path / f"{page.stem}_md.py"
    script.write_text(program_of(page))
    environment = {name: value for name, value in os.environ.items() if name != "TRACETUNE_DB"}
    done = subprocess.run(
        [sys.executable, script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def test_links_lead_somewhere():
    broken = [
        (page.name, link)
        for page in PAGES
        for link in re.findall(r"\]\(([\w./-]+\.\w+)(?:#[\w-]*)?\)", EXAMPLE.sub("", page.read_text()))
        if not (page.parent / link).exists()
    ]
    assert broken == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []
