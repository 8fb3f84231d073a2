"""Worker processes outlive their failures."""

import pytest

from tools.benchmark import workers, workloads


@pytest.mark.parametrize(
    ("call", "cause"), [(["workloads:sweep"], "TypeError: sweep"), (["workers:os._exit", 3], "died with status 3")]
)
def test_a_failure_is_described_and_the_next_call_works(call, cause):
    with workers.started([{"BENCHMARK_MARK": "kept"}]) as (worker,):
        with pytest.raises(workers.WorkerFailed, match=cause):
            worker.call(*call)

        assert worker.call("workloads:ladder") == workloads.ladder()
        assert worker.call("workers:os.getenv", "BENCHMARK_MARK") == "kept"
