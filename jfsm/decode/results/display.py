"""Generated rows as a table, in plain text or HTML."""

import html
from typing import NamedTuple

_MAX_CHARACTERS = 400


class Row(NamedTuple):
    place: tuple[int, ...]  # its index in the batch
    ending: str
    notes: list[str]
    thinking: str
    text: str


class Summary(NamedTuple):
    heading: str
    rows: list[Row]
    hidden: int = 0  # rows that are left out


def as_text(summary: Summary) -> str:
    cells = [(_place(row), _ending(row)) for row in summary.rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = [f"Generation({summary.heading})"]
    for row, (place, ending) in zip(summary.rows, cells, strict=True):
        thinking = f"thinking {_quoted(row.thinking)}, then " if row.thinking else ""
        start = f"{place:<{widths[0]}}  {ending:<{widths[1]}}  ".lstrip()
        lines.append(f"  {start}{thinking}{_quoted(row.text)}")
    return "\n".join(lines + [f"  … {summary.hidden:,} more rows"] * bool(summary.hidden))


def as_html(summary: Summary) -> str | None:
    if not summary.rows:
        return None
    columns = {
        "Row": [_place(row) for row in summary.rows],
        "Thinking": [_quoted(row.thinking) if row.thinking else "" for row in summary.rows],
        "Text": [_quoted(row.text) for row in summary.rows],
        "Ended by": [_ending(row) for row in summary.rows],
    }
    columns = {name: cells for name, cells in columns.items() if any(cells)}
    head = "".join(f'<th style="text-align:left">{name}</th>' for name in columns)
    # Notebooks look for $maths$ in HTML, but not inside <code>.
    cell = '<td style="text-align:left"><code style="white-space:pre-wrap;background:none">{}</code></td>'
    body = "".join(
        f"<tr>{''.join(cell.format(html.escape(text)) for text in cells)}</tr>"
        for cells in zip(*columns.values(), strict=True)
    )
    more = f"<p>… {summary.hidden:,} more rows</p>" * bool(summary.hidden)
    return (
        f"<div><p>Generation({html.escape(summary.heading)})</p>"
        f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>{more}</div>"
    )


def _place(row: Row) -> str:
    return str(list(row.place)) if row.place else ""


def _ending(row: Row) -> str:
    return ", ".join([row.ending, *row.notes])


def _quoted(text: str) -> str:
    """With its spaces and control characters in sight. A long text keeps its two ends."""
    if len(text) <= _MAX_CHARACTERS:
        return repr(text)
    half = _MAX_CHARACTERS // 2
    return f"{text[:half]!r} … {len(text) - 2 * half:,} more … {text[-half:]!r}"
