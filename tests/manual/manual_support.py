"""Reading the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
PAGES = sorted(str(path.relative_to(ROOT)) for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def blocks(page, *languages):
    """The language and the text of a page's code blocks, in order."""
    return [block for block in FENCED.findall((ROOT / page).read_text()) if block[0] in languages]


def prose(page):
    return FENCED.sub("", (ROOT / page).read_text())


def first_cell_code(line):
    """What is between backticks in the first cell of a table's row."""
    cell = re.match(r"\| (.*?) \|", line)
    return re.findall(r"`(.+?)`", cell[1]) if cell else []
