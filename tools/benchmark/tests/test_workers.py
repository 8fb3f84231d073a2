"""Worker processes outlive their failures."""

import re
from pathlib import Path

import pytest

from tools.benchmark.harness import workers
from tools.benchmark.nodes import workloads


@pytest.mark.parametrize(
    ("call", "cause"),
    [(["nodes.workloads:sweep"], "TypeError: sweep"), (["harness.workers:os._exit", 3], "died with status 3")],
)
def test_a_failure_is_described_and_the_next_call_works(call, cause):
    with workers.started([{"BENCHMARK_MARK": "kept"}]) as (worker,):
        with pytest.raises(workers.WorkerFailed, match=cause):
            worker.call(*call)

        assert worker.call("nodes.workloads:ladder") == workloads.ladder()
        assert worker.call("harness.workers:os.getenv", "BENCHMARK_MARK") == "kept"


def test_every_target_that_a_benchmark_names_is_defined():
    """Most workers cannot be imported without a GPU, so this reads their source."""
    root = Path(workers.__file__).parents[1]
    sources = [path.read_text() for path in root.rglob("*.py") if path.parent.name != "tests"]
    targets = {target for source in sources for target in re.findall(r'"([a-z_.]+):(?:\w+\.)?(\w+)"', source)}
    asked = re.findall(r'(?:first|second|report\))\("(\w+)"', (root / "overheads/built_in.py").read_text())
    targets = targets - {("module", "function")} | {("overheads.built_in_worker", name) for name in asked}

    assert len(targets) > 15
    for module, function in targets:
        assert f"def {function}(" in (root / f"{module.replace('.', '/')}.py").read_text()
