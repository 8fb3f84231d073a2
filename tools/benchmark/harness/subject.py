"""A model under measurement: its file, its worker and its row of the report."""

from pathlib import Path
from typing import Any

from tools.benchmark.harness.report import Report, Row
from tools.benchmark.harness.workers import Worker, WorkerFailed


class Subject:
    def __init__(self, row: Row, folder: Path, worker: Worker, report: Report) -> None:
        self.row, self.worker, self._report = row, worker, report
        self.name, self.path = row["name"], folder / f"{row['name']}.onnx"

    def record(self, target: str, *arguments: Any, worker: Worker | None = None) -> bool:
        """Adds the worker's answer to the row. If there is none, reports the failure and returns False."""
        try:
            self.row.update((worker or self.worker).call(target, *arguments))
        except WorkerFailed as failure:
            self._report.fail(f"{self.name}, {target}", str(failure))
            return False
        return True
