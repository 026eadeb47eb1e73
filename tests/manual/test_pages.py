"""Runs the manual's code, as CONTRIBUTING.md describes."""

import doctest
import re
import shlex
import urllib.request

import pytest
from manual_support import PAGES, blocks

FILE_NAME = re.compile(r"# (\w+\.py)\n")
# What a page takes for granted, or what a test must do otherwise than a reader.
PRELUDES = {
    "docs/dashboard.md": "import actorflow as af",
    "docs/serve.md": "from actorflow import serve\nserve.start(http_options={'port': 0})",
}
# Warnings that something is slow depend on the machine's load.
QUIET = "import logging\nlogging.getLogger('actorflow').setLevel('ERROR')"
# The only lines that a page's script may write to stderr.
NOTICES = re.compile(r"The application '\w+' is ready.*")


def type_in(project, command):
    """Gives what the command prints."""
    match shlex.split(command, comments=True):
        case ["actorflow", "dashboard"]:
            with project.start("-m", "actorflow", "dashboard", "--port", "0") as server:
                try:
                    said = server.stdout.readline()
                    browser = urllib.request.build_opener(urllib.request.HTTPCookieProcessor)
                    with browser.open(said.split()[-1], timeout=30) as page:
                        assert b"order-1" in page.read()
                finally:
                    server.terminate()
            return said
        case ["actorflow", *arguments]:
            return project.cli(*arguments).stdout
        case ["python", *arguments]:
            return project.python(*arguments).stdout
        case ["cat", name]:
            return (project.path / name).read_text()
    pytest.fail(f"this test cannot type {command!r}")


def follow(project, page):
    for language, text in blocks(page, "python", "console"):
        if language == "python":
            project.write(FILE_NAME.match(text)[1], text)
            continue
        for entry in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]:
            command, _, shown = entry.partition("\n")
            printed, flags = type_in(project, command), doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
            assert doctest.OutputChecker().check_output(shown or "...", printed, flags), f"$ {command}\n{printed}"


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_the_code_on_a_page_runs(project, page):
    source = "\n".join([PRELUDES.get(page, ""), *(text for _, text in blocks(page, "python"))])
    if FILE_NAME.search(source):
        follow(project, page)
    elif tests := re.findall(r"^(?:async )?def test_", source, re.MULTILINE):
        assert f"{len(tests)} passed" in project.python("-m", "pytest", project.write("test_page.py", source)).stdout
    else:
        ended = project.run(f"{QUIET}\n{source}\nprint('finished')")
        assert ended.stdout.endswith("finished\n")
        assert [line for line in ended.stderr.splitlines() if not NOTICES.fullmatch(line)] == []


def test_the_fragments_are_python():
    fragments = [(page, text) for page in PAGES for _, text in blocks(page, "py")]
    assert [compile(text, page, "exec") for page, text in fragments]
