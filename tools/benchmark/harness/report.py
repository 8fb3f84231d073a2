"""A run's results: progress, JSON that is saved as it grows, Markdown tables and the verdict on each target."""

import importlib.metadata
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

Row = dict[str, Any]

_PACKAGES = ("onnxruntime-gpu", "torch", "cupy-cuda13x")
_LINES_SHOWN = 10


class Report:
    """Writes NAME.json, and tables.md for all the benchmarks that share the folder."""

    def __init__(self, name: str, folder: Path) -> None:
        self.folder = folder
        self.facts = _machine() | {"command": " ".join(["python -m tools.benchmark", *sys.argv[1:]])}
        self.failures: list[str] = []
        self._name = name
        self._started = time.perf_counter()
        self._rows: list[Row] = []
        self._notes: list[str] = []
        self._tables: list[str] = []
        self._verdicts: list[str] = []
        folder.mkdir(parents=True, exist_ok=True)

    def progress(self, text: str) -> None:
        print(f"{time.perf_counter() - self._started:5.1f}s {text}", file=sys.stderr, flush=True)

    def add(self, row: Row) -> None:
        self._rows.append(row)
        self.save()

    def note(self, text: str) -> None:
        if text not in self._notes:
            self._notes.append(text)

    def fail(self, label: str, cause: str) -> None:
        self.failures.append(f"{label}: {cause}")
        self.progress(f"FAILED {self.failures[-1][:200]}")

    def table(self, title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        lines = [f"| {' | '.join(cells)} |" for cells in rows]
        if lines:
            self._tables.append("\n".join([title, "", f"| {' | '.join(header)} |", "|" + "---|" * len(header), *lines]))

    def at_least(self, target: str, values: Mapping[str, float | None], limit: float, spec: str) -> None:
        self._judge(target, values, limit, spec, sign=1)

    def at_most(self, target: str, values: Mapping[str, float | None], limit: float, spec: str) -> None:
        self._judge(target, values, limit, spec, sign=-1)

    def save(self) -> None:
        contents = {"facts": self.facts, "rows": self._rows, "failures": self.failures, "notes": self._notes}
        partial = self.folder / f"{self._name}.partial"
        partial.write_text(json.dumps(contents | {"markdown": self._markdown()}))
        partial.replace(partial.with_suffix(".json"))

    def finish(self) -> None:
        self.facts["took"] = f"{time.perf_counter() - self._started:.0f} s"
        self.save()
        saved = [json.loads(path.read_text()) for path in sorted(self.folder.glob("*.json"))]
        pages = [contents["markdown"] for contents in saved if "markdown" in contents]
        (self.folder / "tables.md").write_text("\n\n".join(pages) + "\n")
        print(f"\n{self._markdown()}", flush=True)

    def _judge(self, target: str, values: Mapping[str, float | None], limit: float, spec: str, sign: int) -> None:
        """A case with no value misses the target, unless none has one."""
        if not values:
            return
        known = sorted(((name, v) for name, v in values.items() if v is not None), key=lambda item: sign * item[1])
        if not known:
            self._verdicts.append(f"not measured: {target}")
            return
        missed = [(name, value) for name, value in known if not sign * value >= sign * limit]
        details = [f"{name} {value:{spec}}".strip() for name, value in missed[:6] or known[:1]]
        details += [f"{len(missed) - 6} more"] * (len(missed) > 6)
        details += [f"{len(values) - len(known)} without a result"] * (len(known) < len(values))
        verdict = "MISSED" if missed or len(known) < len(values) else "met"
        self._verdicts.append(
            f"{verdict}: {target}, {'>=' if sign > 0 else '<='} {limit:{spec}} ({', '.join(details)})"
        )

    def _markdown(self) -> str:
        facts = "; ".join(f"{key}: {value}" for key, value in self.facts.items())
        remarks = _first([f"FAILED {text[:450]}" for text in self.failures]) + _first(self._notes) + self._verdicts
        return "\n\n".join([f"## {self._name}", facts, *self._tables, "\n".join(f"- {line}" for line in remarks)])


def entry(row: Row, *keys: str) -> Any:
    """A nested entry, or None if the step that gives it failed."""
    value: Any = row
    for key in keys:
        value = (value or {}).get(key)
    return value


def each_row(rows: Sequence[Row], figure: Callable[[Row], float | None]) -> dict[str, float | None]:
    return {row["name"]: figure(row) for row in rows}


def cell(value: float | None, spec: str) -> str:
    return "-" if value is None else format(value, spec)


def ratio(top: float | None, bottom: float | None) -> float | None:
    return top / bottom if top is not None and bottom else None


def geometric_mean(values: Iterable[float | None]) -> float | None:
    """Of the values that were measured."""
    known = [value for value in values if value]
    return statistics.geometric_mean(known) if known else None


def _first(lines: list[str]) -> list[str]:
    hidden = len(lines) - _LINES_SHOWN
    return lines[:_LINES_SHOWN] + [f"and {hidden} more in the JSON file"] * (hidden > 0)


def _machine() -> dict[str, str]:
    query = ["nvidia-smi", "--id=0", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    facts = {"card and driver": subprocess.check_output(query, text=True).strip()}
    for package in _PACKAGES:
        for installed in importlib.metadata.distributions(name=package):
            facts.setdefault(package, installed.version)
    return facts
