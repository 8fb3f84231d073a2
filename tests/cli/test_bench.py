"""What `bench` reports."""

from xml.etree import ElementTree

import onnx
import pytest

import ort_ops
from ort_ops.cli import apart, bench, running
from ort_ops.cli.bench import charts, profiles
from ort_ops.passes.report import Engine, Report
from tests.support import emulated, models
from tests.support.command import ort_ops_command as run

CHAIN = "g (float[n, 512] x) => (float[n, 512] y) { a = Abs(x) b = Sqrt(a) c = Neg(b) y = Exp(c) }"


@pytest.fixture
def model(tmp_path):
    onnx.save(models.parse(CHAIN), tmp_path / "in.onnx")
    return tmp_path / "in.onnx"


def test_three_sessions_are_timed_and_two_on_other_sizes(model, device):
    result = run("bench", model, "--vary", "n=1:6", "--rounds", 2, "--device", device, "--no-profile", "--json").json()

    times = result["median_ms"]
    assert (result["device"], result["rounds"], result["inputs"]) == (device, 2, {"x": "float32[6, 512]"})
    assert result["speedup"] == times["stock"] / times["rewritten"]
    for side in ("stock", "rewritten", "control"):
        assert result["p99_ms"][side] >= times[side] > 0 and result["first_ms"][side] > 0
    assert (result["varied"]["sizes"], list(result["varied"]["p99_ms"])) == (5, ["stock", "rewritten"])


def test_the_time_is_shown_by_operator_before_and_after(model, device, tmp_path):
    ort_ops.rewrite(model).save(tmp_path / "out.onnx")

    done = run("bench", model, tmp_path / "out.onnx", "--rounds", 1, "--device", device, "--chart", tmp_path / "c.svg")

    rows = {line[:28].strip(): line[28:].replace("#", "").split() for line in done.out.splitlines()}
    assert "Speed-up" in done.out and "#" * 16 in done.out
    assert (rows["Sqrt"][1::2], rows["ort_ops Fused"][1::2]) == (["1", "0"], ["0", "1"])
    assert {"Sqrt", "ort_ops Fused"} <= set(ElementTree.parse(tmp_path / "c.svg").getroot().itertext())


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--vary", "n=5"], "NAME=LOW:HIGH"),
        (["--vary", "m=1:5"], "no dynamic axis 'm'"),
        (["--vary", "n=1:5", "--inputs", "x.npz"], "not both"),
        (["--chart", "in.onnx"], ".svg file"),
    ],
)
def test_a_bad_option_is_named(model, options, words):
    done = run("bench", model, *options)

    assert done.status == 2 and words in done.err


def profile_of(*nodes):
    """Four runs of (operator, microseconds, provider, output type) nodes, of which the first is slow."""
    events = []
    for number in range(4):
        events.append({"name": "model_run", "ts": 100 * number})
        for name, us, provider, dtype in nodes:
            details = {"op_name": name, "provider": f"{provider}ExecutionProvider", "output_type_shape": [{dtype: [4]}]}
            events.append(
                {"name": "n_kernel_time", "ts": 100 * number, "dur": us * (1 if number else 9), "args": details}
            )
    return profiles.groups(events, "cuda")


def test_each_kind_of_stock_work_gets_its_remedy():
    groups = profile_of(
        ("MatMul", 400, "CUDA", "float"),
        ("Fused_3", 200, "CUDA", "float"),
        ("Det", 150, "CUDA", "float"),
        ("Unique", 100, "CPU", "int64"),
        ("Split", 90, "CUDA", "float"),
        ("Split_0", 60, "CUDA", "float"),
        ("If", 1000, "CUDA", "float"),
    )

    advice = dict(line.split(": ", 1) for line in profiles.advise(groups, run_ms=1))

    assert list(advice) == ["MatMul (40%)", "Det (15%)", "Unique (CPU) (10%)", "Split (9%)"]
    assert groups[0].ms == pytest.approx(0.4)
    for remedy, words in zip(advice.values(), ("InferenceSession", "custom_op", "on the CPU", "can fuse"), strict=True):
        assert words in remedy


def test_a_run_of_tiny_nodes_is_pointed_to_a_cuda_graph():
    groups = profile_of(*[("MatMul", 10, "CUDA", "float16")] * 100)

    products, launches = profiles.advise(groups, run_ms=1)

    assert "float16" not in products and "100 nodes" in launches and "enable_cuda_graph" in launches


def test_an_engines_launches_do_not_count_as_nodes():
    groups = profile_of(*[("Fused", 10, "CUDA", "float")] * 100, ("Conv", 500, "CUDA", "float"))
    report = Report("native", "profitable", notes=["Why."], engines=[Engine("e", (("a", "Fused"),) * 100)])

    convolutions, note = profiles.advise(groups, run_ms=1, report=report)

    assert "float16" in convolutions and note == "Why."


LAYER = """g (float[n, 8] x, float[8, 8] w) => (float[n, 8] y) {
    p = MatMul(x, w) s = Softmax<axis = 0>(p) q = MatMul(s, w) [odd] h = Hardmax(q) y = Add(h, q)
}"""


@pytest.fixture(params=["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def with_engines(request, tmp_path, monkeypatch):
    """A model, and the device on which the command's session of it has engines."""
    onnx.save(models.parse(LAYER), tmp_path / "layer.onnx")
    with emulated.providers_of(request.param):
        if request.param == "emulator":
            monkeypatch.setattr(apart, "run", lambda work, job, *rest: (list(work(job)), 0))
            monkeypatch.setattr(bench, "_settle", lambda call: call())
            monkeypatch.setattr(running, "providers", lambda device, use_tf32: [(models.CPU[0], {"use_tf32": 0})])
        yield tmp_path / "layer.onnx", "--device", "cuda" if request.param == "cuda" else "cpu"


def test_an_engines_time_is_shown_by_kind_of_stage(with_engines):
    result = run("bench", *with_engines, "--rounds", 1, "--json").json()

    after = {row["operator"]: row["rewritten_nodes"] for row in result["profile"] if row["rewritten_ms"]}
    assert (after["ort_ops Product"], "MatMul" in after, any("Engine" in name for name in after)) == (2, False, False)
    assert (result["engines"], ["odd", "Hardmax"] in result["stock_nodes"]) == (1, True)


def test_verify_and_inspect_show_a_sessions_engines(with_engines, monkeypatch):
    checked, inspected = run("verify", *with_engines), run("inspect", with_engines[0], "--session", "--verbose")

    assert checked.status == 0 and "Hardmax 'odd'" in inspected.out
    for done in (checked, inspected):
        assert "2 Product" in done.out and "1 Hardmax" in done.out
    ours = ort_ops.InferenceSession
    monkeypatch.setattr(ours, "run", lambda *given: [each + 1 for each in super(ours, given[0]).run(*given[1:])])
    assert run("verify", *with_engines).status == 1


def test_a_chart_sums_the_small_rows_and_holds_no_markup(tmp_path):
    rows = [{"operator": f"<b>\x1b{number}", "stock_ms": 2, "rewritten_ms": 1} for number in range(15)]

    charts.draw(rows, tmp_path / "c.svg")

    texts = set(ElementTree.parse(tmp_path / "c.svg").getroot().itertext())
    assert {"<b>\\x1b0", "4 others", "8.000", "stock: 30.000 in all"} <= texts
