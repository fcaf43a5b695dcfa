"""The manual is true: its code runs and prints what is shown, and its links lead somewhere."""

import doctest
import re
import textwrap
from pathlib import Path

import pytest

import fuser
from fuser.benchmark import by_hand
from fuser.ir import primitives

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)


def code_of(page):
    """Each Python block, with its language and the number of lines above it."""
    text = page.read_text()
    return [
        (block[1], textwrap.dedent(block[2]), text.count("\n", 0, block.start(2)))
        for block in BLOCK.finditer(text)
        if block[1] in ("python", "pycon")
    ]


@pytest.mark.parametrize("page", [*filter(code_of, PAGES)], ids=lambda page: page.name)
def test_the_code_runs_as_shown(page, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for language, code, line in code_of(page):
        if language == "python":
            exec(compile("\n" * line + code, page, "exec"), names)
            continue
        session = doctest.DocTestParser().get_doctest(code, names, page.name, str(page), line)
        outcome = doctest.DocTestRunner(verbose=False).run(session, clear_globs=False)
        assert outcome.attempted and not outcome.failed
        names = session.globs
    if page.name == "hopper.md":  # whose last step is what the benchmark times
        timed = by_hand.STEPS["6-cluster"]()
        assert names["check"](names["finished"]).cuda == names["check"](timed).cuda


def prose_of(page):
    return BLOCK.sub("", page.read_text())


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_relative_links_lead_somewhere():
    broken = []
    for page in PAGES:
        prose = re.sub(r"`[^`]*`", "", prose_of(page))
        for link in re.findall(r'(?:\]\(|src=")(?!\w+:)([^)"\s]+)', prose):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {link}")
    assert broken == []


def undocumented(names, *pages):
    text = "".join((ROOT / "docs" / page).read_text() for page in pages)
    return [name for name in names if not re.search(rf"`([\w()]+\.)?{name}[`(]", text)]


def test_every_operation_is_described():
    assert undocumented(fuser.ops.__all__, "operations.md") == []


def test_every_primitive_and_helper_is_described():
    assert "compute_at" in primitives.__all__
    names = [*primitives.__all__, *fuser.scheduler.__all__]
    assert undocumented(names, "scheduling.md", "tensor-cores.md") == []
