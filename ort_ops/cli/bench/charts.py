"""Where the time goes before and after a rewrite, as an SVG picture."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from ort_ops.cli.terminal import printable
from ort_ops.errors import FileError

SIDES = {"stock": "#999999", "rewritten": "#0072b2"}

_ROWS = 12
_LABEL_PX, _BAR_PX, _ROW_PX = 220, 440, 34


def leading(rows: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """The first rows of a profile, and one for the sum of the others."""
    if len(rows) <= _ROWS:
        return list(rows)
    rest = rows[_ROWS - 1 :]
    sums = {key: sum(row[key] for row in rest) for key in rest[0] if key != "operator"}
    return [*rows[: _ROWS - 1], {"operator": f"{len(rest)} others", **sums}]


def draw(profile: Sequence[Mapping[str, Any]], path: Path) -> None:
    rows = leading(profile)
    longest = max((row[f"{side}_ms"] for row in rows for side in SIDES), default=0) or 1
    size = {"width": str(_LABEL_PX + _BAR_PX + 80), "height": str(_ROW_PX * (len(rows) + 1) + 10)}
    picture = ElementTree.Element("svg", size, xmlns="http://www.w3.org/2000/svg", style="font: 12px sans-serif")

    def add(tag: str, text: str = "", **attributes: object) -> None:
        element = ElementTree.SubElement(picture, tag, {key: str(value) for key, value in attributes.items()})
        element.text = printable(text)

    add("rect", width="100%", height="100%", fill="white")
    add("text", "Milliseconds a run, by operator", x=10, y=20)
    for number, (side, colour) in enumerate(SIDES.items()):
        total_ms = sum(row[f"{side}_ms"] for row in rows)
        add("text", f"{side}: {total_ms:.3f} in all", x=_LABEL_PX + 200 * number, y=20, fill=colour)
        for line, row in enumerate(rows, 1):
            width, top = round(_BAR_PX * row[f"{side}_ms"] / longest, 1), _ROW_PX * line + 14 * number
            add("rect", x=_LABEL_PX, y=top, width=width, height=13, fill=colour)
            add("text", f"{row[f'{side}_ms']:.3f}", x=_LABEL_PX + width + 5, y=top + 11)
    for line, row in enumerate(rows, 1):
        add("text", row["operator"][:32], x=10, y=_ROW_PX * line + 18)
    try:
        path.write_bytes(ElementTree.tostring(picture))
    except OSError as error:
        raise FileError(f"Cannot write {str(path)!r}: {error.strerror}. Choose another --chart.") from None
