"""A user's operator: its cost a call on a tiny tensor, and what it adds to its own kernel on 64 MB."""

from tools.benchmark.harness import workers
from tools.benchmark.harness.report import Report, cell


def run(report: Report) -> None:
    with workers.started([{}]) as (worker,):
        tiny, large = (
            worker.call("overheads.custom_worker:tiny_calls"),
            worker.call("overheads.custom_worker:large_call"),
        )
    report.add({"name": "tiny", "result": tiny})
    report.add({"name": "large", "result": large})
    report.table(
        "Microseconds a call on a tiny tensor, from the difference between a long chain of nodes and a short one.",
        ["Body", "µs"],
        ([name, cell(us, ".1f")] for name, us in tiny.items()),
    )
    report.table(
        "Microseconds on 64 MB of float32, until the device has finished.",
        ["The same RawKernel", "µs"],
        ([name, cell(us, ".1f")] for name, us in large.items()),
    )
    judged = {name: us for name, us in tiny.items() if name != "stock Neg"}
    report.at_most("µs a call on a tiny tensor", judged, 40, ".1f")
    added = {name: us - large["bare"] for name, us in large.items() if name.startswith("ort_ops")}
    report.at_most("µs over its own kernel on 64 MB", added, 20, ".1f")
