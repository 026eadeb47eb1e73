"""Draws docs/speed.svg from the rows of docs/speed.md that have a ratio and a target. Run it after changing those."""

import math
import re
from html import escape
from pathlib import Path

DOCS = Path(__file__).resolve().parents[2] / "docs"
WIDTH, LEFT, DECADE, LINE = 860, 440, 185, 22
INK, FAINT, MET, MISSED = "#1f2430", "#d9dde5", "#2f6fde", "#d9822b"


def sections(page):
    """Each heading, with the label, ratio and target of its rows."""
    for section in page.split("\n## ")[1:]:
        rows = re.findall(r"^\| ([^|]+) \|.*\| ([\d.]+)×( \w+)? \| ([\d.]+)× \|$", section, re.MULTILINE)
        if rows:
            yield section.partition("\n")[0], rows


def place(ratio):
    return round(LEFT + DECADE * math.log10(float(ratio)), 1)


def text(x, y, words, attributes=""):
    return f'<text x="{x}" y="{y}"{attributes}>{escape(words.replace("`", ""))}</text>'


def draw(page):
    shapes, y = [], 56
    for heading, rows in sections(page):
        shapes.append(text(16, y := y + LINE + 6, heading, ' font-weight="bold"'))
        for label, ratio, peer, target in rows:
            y += LINE
            colour, length = MET if float(ratio) >= float(target) else MISSED, round(place(ratio) - LEFT, 1)
            shapes += [
                text(LEFT - 10, y, label, ' text-anchor="end"'),
                f'<rect x="{LEFT}" y="{y - 12}" width="{length}" height="15" fill="{colour}"/>',
                f'<path d="M{place(target)} {y - 14}v19" stroke="{INK}" stroke-width="2"/>',
                text(max(place(ratio), place(target)) + 6, y, f"{ratio}×{peer}"),
            ]
    height, axis = y + 20, []
    for ratio in (1, 3, 10, 30, 100):
        axis.append(f'<path d="M{place(ratio)} 62V{height - 10}" stroke="{FAINT}"/>')
        axis.append(text(place(ratio), 56, f"{ratio}×", ' text-anchor="middle"'))
    title = "Times better than the peer, on a logarithmic scale. A black mark is the target; orange falls short of it."
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" '
            f'font-size="13" fill="{INK}">',
            f'<rect width="{WIDTH}" height="{height}" fill="white"/>',
            text(16, 26, title),
            *axis,
            *shapes,
            "</svg>\n",
        ]
    )


if __name__ == "__main__":
    (DOCS / "speed.svg").write_text(draw((DOCS / "speed.md").read_text()))
