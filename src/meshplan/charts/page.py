"""A report: one HTML file that needs no network. All text is escaped."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from importlib.util import find_spec
from pathlib import Path

from meshplan.charts.theme import Figure

STYLE = Path(__file__).with_name("style.css")

_DRAW = """
for (const source of document.querySelectorAll("script.figure")) {
  const { data, layout } = JSON.parse(source.textContent);
  Plotly.newPlot(source.previousElementSibling, data, layout, { responsive: true, displayModeBar: false });
}"""


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Fact:
    label: str
    value: str
    detail: str = ""


@dataclass(frozen=True)
class Facts:
    """A row of headline numbers."""

    facts: Sequence[Fact]


@dataclass(frozen=True)
class Table:
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    left: int = 1  # the first columns hold words, and the rest numbers


@dataclass(frozen=True)
class Chart:
    title: str
    figure: Figure
    caption: str = ""


@dataclass(frozen=True)
class Link:
    text: str
    url: str

    @property
    def safe(self) -> bool:
        return self.url.startswith(("https://", "http://"))


@dataclass(frozen=True)
class Key:
    """The meaning of each term in a table."""

    meanings: Mapping[str, str]


Part = str | Heading | Facts | Table | Chart | Link | Key  # a string is a paragraph


def plotly_script() -> Path:
    """The chart code inside the installed Plotly package, found without importing it."""
    spec = find_spec("plotly")
    assert spec is not None
    return Path(str(spec.origin)).parent / "package_data" / "plotly.min.js"


def report(title: str, parts: Iterable[Part], *, subtitle: str = "") -> str:
    parts = list(parts)
    scripts = ""
    if any(isinstance(part, Chart) for part in parts):
        scripts = f"<script>{plotly_script().read_text(encoding='utf-8')}</script><script>{_DRAW}</script>"
    body = fragment(parts)
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>{escape(title)}</title>
<style>{STYLE.read_text(encoding="utf-8")}</style>
</head>
<body>
<main class="report">
<header>
<p class="eyebrow">meshplan</p><h1>{escape(title)}</h1><p class="muted">{escape(subtitle)}</p>
</header>
{body}
</main>
{scripts}
</body>
</html>
"""


def fragment(parts: Iterable[Part]) -> str:
    return "\n".join(map(_html, parts))


def _html(part: Part) -> str:
    match part:
        case str():
            return f"<p>{escape(part)}</p>"
        case Heading():
            return f"<h2>{escape(part.text)}</h2>"
        case Facts():
            return f'<dl class="facts card">{"".join(map(_fact, part.facts))}</dl>'
        case Table():
            rows = "".join(_row("td", row, part.left) for row in part.rows)
            head = _row("th", part.headers, part.left)
            return f'<div class="card scroll"><table><thead>{head}</thead><tbody>{rows}</tbody></table></div>'
        case Chart():
            data = json.dumps(part.figure, allow_nan=False).replace("<", "\\u003c")
            return (
                f'<figure class="card"><figcaption><h3>{escape(part.title)}</h3>'
                f'<p class="muted">{escape(part.caption)}</p></figcaption>'
                f'<div></div><script class="figure" type="application/json">{data}</script></figure>'
            )
        case Key():
            terms = (f"<b>{escape(term)}</b> {escape(meaning)}" for term, meaning in part.meanings.items())
            return f'<ul class="key">{"".join(f"<li>{term}</li>" for term in terms)}</ul>'
        case Link():
            if not part.safe:
                return _html(part.text)
            return f'<p><a href="{escape(part.url)}" rel="noreferrer">{escape(part.text)}</a></p>'


def _fact(fact: Fact) -> str:
    detail = f"<small>{escape(fact.detail)}</small>"
    return f"<div><dt>{escape(fact.label)}</dt><dd>{escape(fact.value)}{detail}</dd></div>"


def _row(tag: str, cells: Sequence[str], left: int) -> str:
    kinds = ("" if index < left else ' class="number"' for index in range(len(cells)))
    html = (f"<{tag}{kind}>{escape(cell)}</{tag}>" for kind, cell in zip(kinds, cells, strict=True))
    return f"<tr>{''.join(html)}</tr>"
