"""The subcommands and their options."""

import dataclasses
import enum
import logging
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import onnx
import typer

from ort_ops.cli import bench, check, comparison, doctor, feeds, reports, running, seeding, terminal, user_code
from ort_ops.cli.bench import charts, timing
from ort_ops.compiled import api as compiled
from ort_ops.cuda import driver
from ort_ops.errors import InvalidInput, InvalidModel, OrtOpsError
from ort_ops.passes import engines, state
from ort_ops.passes.report import Report
from ort_ops.passes.wishes import Wishes
from ort_ops.rewrite import api
from ort_ops.rewrite.engines import for_engine
from ort_ops.schedule.card import H100
from ort_ops.storage import files

EXIT_NEGATIVE = 1  # The command worked, and its answer is no.
EXIT_ERROR = 2

app = typer.Typer(
    help="Rewrite ONNX models to use the ort_ops operators, and check the result.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Target = enum.StrEnum("Target", ["native", "extensions"])
Select = enum.StrEnum("Select", ["profitable", "all"])
Device = enum.StrEnum("Device", ["auto", "cpu", "cuda"])

Model = Annotated[Path, typer.Argument(metavar="IN", help="An ONNX model.")]
Output = Annotated[Path, typer.Option("--output", "-o", help="Where to write the new model.")]
TargetOption = Annotated[Target, typer.Option(help="The route whose nodes to write.")]
SelectOption = Annotated[Select, typer.Option(help="Take the nodes that gain, or all that the domain can express.")]
Repair = Annotated[bool, typer.Option("--repair", help="Give paddle2onnx's invalid nodes their meaning in Paddle.")]
Keep = Annotated[list[str] | None, typer.Option(metavar="NODE_OR_TYPE", help="Leave these nodes as they are.")]
Fix = Annotated[
    list[str] | None, typer.Option(metavar="NAME=SIZE", help="Fix a dynamic axis. No other size then runs.")
]
Inputs = Annotated[Path | None, typer.Option(metavar="X.npz", help="Arrays named after the model's inputs.")]
Dims = Annotated[list[str] | None, typer.Option("--dim", metavar="NAME=SIZE", help="The size of a dynamic axis.")]
Shapes = Annotated[list[str] | None, typer.Option("--shape", metavar="INPUT=2,3", help="The shape of an input.")]
Ranges = Annotated[list[str] | None, typer.Option("--range", metavar="INPUT=LOW:HIGH", help="The values of an input.")]
Seed = Annotated[int, typer.Option(min=0, help="The seed of generated inputs.")]
DeviceOption = Annotated[Device, typer.Option(help="Where to run. auto is CUDA if it is usable.")]
Imports = Annotated[
    list[str] | None, typer.Option("--import", metavar="FILE_OR_MODULE", help="Python code that defines operators.")
]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Name every node.")]
Json = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]


@app.command()
def rewrite(
    model: Model,
    output: Output,
    target: TargetOption = Target.native,
    select: SelectOption = Select.profitable,
    repair: Repair = False,
    keep: Keep = None,
    fix: Fix = None,
    inputs: Inputs = None,
    dims: Dims = None,
    shapes: Shapes = None,
    ranges: Ranges = None,
    verify: Annotated[bool, typer.Option(help="Run the result beside the original before writing it.")] = True,
    verbose: Verbose = False,
    imports: Imports = None,
    as_json: Json = False,
) -> None:
    """Write a copy of a model that uses our operators. If it gives another answer, write nothing and exit 1."""
    user_code.load(imports)
    examples = _examples(model, inputs, feeds.Recipe.parse(dims or (), shapes or (), ranges or ()), fix)
    result = _rewritten(model, target, select, repair, examples, keep, fix)
    with terminal.progress("Checking"):
        verdict = (
            check.check(model, result, examples, imports or ()) if verify else check.Verdict("skipped", "--no-verify")
        )
    written = [] if verdict.status == "differs" else _save(result.model, output, model)
    if as_json:
        checked = {"status": verdict.status, "detail": verdict.detail}
        terminal.print_json({**result.report.to_dict(), "check": checked, "written": written})
    else:
        reports.show_rewrite(result.report, verbose)
        reports.show_check(verdict)
        terminal.say(f"Wrote {terminal.listed(written)}." if written else "Wrote nothing. --no-verify skips the check.")
    raise typer.Exit(0 if written else EXIT_NEGATIVE)


@app.command()
def inspect(
    model: Model,
    target: TargetOption = Target.native,
    select: SelectOption = Select.profitable,
    repair: Repair = False,
    keep: Keep = None,
    fix: Fix = None,
    inputs: Inputs = None,
    dims: Dims = None,
    shapes: Shapes = None,
    session: Annotated[
        bool, typer.Option("--session", help="Say what a CUDA session would do. It needs no GPU.")
    ] = False,
    verbose: Verbose = False,
    imports: Imports = None,
    as_json: Json = False,
) -> None:
    """Say what rewrite would take and decline, and write nothing."""
    user_code.load(imports)
    examples = _examples(model, inputs, feeds.Recipe.parse(dims or (), shapes or ()), fix)
    if not session:
        report = _rewritten(model, target, select, repair, examples, keep, fix).report
    elif (target, select) == (Target.native, Select.profitable):
        report = _session_report(model, repair, examples, keep, fix)
    else:
        raise InvalidInput("--session describes engines, which --target and --select would turn off. Leave those out.")
    if as_json:
        terminal.print_json(report.to_dict())
    else:
        reports.show_rewrite(report, verbose)


@app.command("compile")
def compile_folder(
    model: Model,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The folder to write.")],
    arch: Annotated[
        str | None, typer.Option(metavar="sm_80,sm_90", help="By default this machine's GPU, or else common ones.")
    ] = None,
    repair: Repair = False,
    keep: Keep = None,
    fix: Fix = None,
    inputs: Inputs = None,
    dims: Dims = None,
    shapes: Shapes = None,
    specialise: Annotated[bool, typer.Option(help="Add kernels for the given sizes, and for likely ones.")] = True,
    tune: Annotated[bool, typer.Option("--tune", help="Time the kernels for the given sizes on this GPU.")] = False,
    tf32: Annotated[bool, typer.Option(help="Let float32 products use TensorFloat-32, as CUDA sessions do.")] = True,
    verbose: Verbose = False,
    imports: Imports = None,
    as_json: Json = False,
) -> None:
    """Write a folder whose library runs our kernels in any ONNX Runtime, with no Python."""
    user_code.load(imports)
    examples = _examples(model, inputs, feeds.Recipe.parse(dims or (), shapes or ()), fix)
    with terminal.steps() as progress:
        report = compiled.compile(
            model,
            output,
            None if arch is None else [name.strip() for name in arch.split(",")],
            example_inputs=examples,
            repair=repair,
            keep=keep or (),
            sizes=feeds.fixed_sizes(fix),
            specialise=specialise,
            tune=tune,
            tf32=tf32,
            progress=progress,
        )
    written = sorted(map(str, output.iterdir()))
    if as_json:
        terminal.print_json({**report.to_dict(), "written": written})
    else:
        reports.show_rewrite(report, verbose)
        terminal.say(f"Wrote {terminal.listed(written)}.")


@app.command()
def restore(model: Model, output: Output, imports: Imports = None, as_json: Json = False) -> None:
    """Write a rewritten model back as standard ONNX."""
    user_code.load(imports)
    with terminal.progress("Restoring"):
        restored = api.restore(model)
    written = _save(restored, output, model)
    if as_json:
        terminal.print_json({"written": written})
    else:
        terminal.say(f"Wrote {terminal.listed(written)}.")


@app.command()
def verify(
    first: Annotated[Path, typer.Argument(metavar="A", help="The model that gives the reference.")],
    second: Annotated[
        Path | None,
        typer.Argument(metavar="B", help="The model to check against it, or else ort_ops.InferenceSession(A)."),
    ] = None,
    inputs: Inputs = None,
    dims: Dims = None,
    shapes: Shapes = None,
    ranges: Ranges = None,
    seed: Seed = 0,
    rtol: Annotated[float | None, typer.Option(help="Relative tolerance. By default it follows the dtype.")] = None,
    atol: Annotated[float | None, typer.Option(help="Absolute tolerance. By default it follows the output.")] = None,
    device: DeviceOption = Device.auto,
    imports: Imports = None,
    as_json: Json = False,
) -> None:
    """Run two models on the same inputs. Exit 0 only if all their outputs agree."""
    user_code.load(imports)
    if not all(bound is None or 0 <= bound < math.inf for bound in (rtol, atol)):
        raise InvalidInput("--rtol and --atol must be finite, and 0 or more.")
    models = [files.read(first), files.read(second or first)]
    _check_comparable(*models)
    same_draws = seeding.give_seeds(models[0]) == seeding.give_seeds(models[1])
    arrays = feeds.obtain(models[0], inputs, feeds.Recipe.parse(dims or (), shapes or (), ranges or (), seed))
    where = running.choose_device(device.value)
    results = []
    for path, model in zip((first, second), models, strict=True):
        with terminal.progress(f"Running {path or 'our session'}"):
            session = running.open_session(model, path or first, where, with_ops=True, rewrites=path is None)
            with running.explained(f"{str(path or first)!r} failed to run", _input_remedy(inputs is None)):
                results.append(running.run(session, arrays))
    outcomes = comparison.compare(results[0], results[1], comparison.Tolerance(rtol, atol))

    agree = not any(outcome.difference for outcome in outcomes)
    if not agree and not same_draws:
        terminal.note("The models' random operators have different names, so they could not be given the same draws.")
    if vacuous := [outcome.name for outcome in outcomes if outcome.vacuous]:
        terminal.note(f"These inputs leave no finite value to compare in {terminal.listed(vacuous)}. Try others.")
    if as_json:
        outputs = [dataclasses.asdict(outcome) for outcome in outcomes]
        terminal.print_json({"agree": agree, "device": where, "inputs": feeds.describe(arrays), "outputs": outputs})
    else:
        reports.show_inputs(feeds.describe(arrays), "given" if inputs else "generated")
        if second is None:
            reports.show_engines(session.report)
        reports.show_comparison(outcomes, where)
    raise typer.Exit(0 if agree else EXIT_NEGATIVE)


@app.command("bench")
def time_sessions(
    model: Model,
    rewritten: Annotated[
        Path | None, typer.Argument(metavar="REWRITTEN", help="Time this file, and not ort_ops.InferenceSession(IN).")
    ] = None,
    keep: Keep = None,
    fix: Fix = None,
    inputs: Inputs = None,
    dims: Dims = None,
    shapes: Shapes = None,
    ranges: Ranges = None,
    seed: Seed = 0,
    rounds: Annotated[int, typer.Option(min=1, help="Turns of ten runs that each session takes.")] = 20,
    seconds: Annotated[float, typer.Option(min=0, help="After three rounds, start none later than this.")] = 60,
    vary: Annotated[
        list[str] | None, typer.Option(metavar="NAME=LOW:HIGH", help="Also time new sizes of this dynamic axis.")
    ] = None,
    sizes: Annotated[int, typer.Option(min=1, help="How many sizes --vary draws.")] = 50,
    profile: Annotated[bool, typer.Option(help="Show where the time goes, before and after.")] = True,
    chart: Annotated[Path | None, typer.Option(metavar="X.svg", help="Draw where the time goes.")] = None,
    device: DeviceOption = Device.auto,
    imports: Imports = None,
    as_json: Json = False,
) -> None:
    """Time stock ONNX Runtime against the rewritten model, with a second stock session as a control."""
    user_code.load(imports)
    if chart and not (profile and chart.suffix == ".svg"):
        raise InvalidInput("--chart draws the profile as SVG. Name an .svg file, and leave out --no-profile.")
    original, recipe = files.read(model), feeds.Recipe.parse(dims or (), shapes or (), ranges or (), seed)
    if vary and inputs:
        raise InvalidInput("--vary generates inputs. Use it or --inputs, not both.")
    if rewritten and (keep or fix):
        raise InvalidInput("--keep and --fix steer a rewrite. Give them to the command that wrote REWRITTEN.")
    wishes = Wishes.of(keep or (), feeds.fixed_sizes(fix))
    recipe = recipe if inputs else recipe.within(dict(wishes.sizes))
    recipe, others = timing.varied(original, recipe, vary or (), sizes)
    arrays = feeds.obtain(original, inputs, recipe)
    contest = bench.Contest(model, rewritten, running.choose_device(device.value), arrays, imports or (), wishes)
    with running.explained("A run failed", _input_remedy(inputs is None)):
        result, report = bench.measure(contest, (feeds.generate(original, each) for each in others), rounds, seconds)
    if contest.device == "cpu" and not rewritten:
        terminal.note("On the CPU, only what stock ONNX Runtime cannot run is rewritten, so expect no gain.")
    if profile:
        result |= bench.break_down(contest, result["median_ms"]["rewritten"], report)
    if chart and "profile" in result:
        charts.draw(result["profile"], chart)
    if as_json:
        terminal.print_json(result)
    else:
        reports.show_inputs(feeds.describe(arrays), "given" if inputs else "generated")
        if report:
            reports.show_engines(report)
        reports.show_bench(result)


@app.command("doctor")
def check_machine(as_json: Json = False) -> None:
    """Check this installation, and say how to mend what is wrong. A machine with no GPU can pass."""
    with terminal.progress("Checking"):
        findings = doctor.examine()
    sound = all(finding.level != "problem" for finding in findings)
    if as_json:
        terminal.print_json({"sound": sound, "findings": [dataclasses.asdict(finding) for finding in findings]})
    else:
        reports.show_findings(findings)
    raise typer.Exit(0 if sound else EXIT_NEGATIVE)


def _examples(model: Path, inputs: Path | None, recipe: feeds.Recipe, fix: Fix) -> feeds.Feeds | None:
    recipe = recipe.within(feeds.fixed_sizes(fix)) if recipe else recipe
    return feeds.obtain(files.read(model), inputs, recipe) if inputs or recipe else None


def _rewritten(
    model: Path, target: Target, select: Select, repair: bool, examples: feeds.Feeds | None, keep: Keep, fix: Fix
) -> api.RewriteResult:
    with terminal.progress("Rewriting"):
        return api.rewrite(
            model, target.value, select.value, repair, examples, keep=keep or (), sizes=feeds.fixed_sizes(fix)
        )


def _session_report(model: Path, repair: bool, examples: feeds.Feeds | None, keep: Keep, fix: Fix) -> Report:
    card = H100 if driver.why_unusable() else driver.gpu(0).card
    target, sizes = state.Target(card.architecture), feeds.fixed_sizes(fix)
    with terminal.progress("Rewriting"):
        outcome, _ = for_engine(model, target, example_inputs=examples, repair=repair, keep=keep or (), sizes=sizes)
        engines.form(outcome)
    return outcome.report


def _save(model: onnx.ModelProto, output: Path, source: Path) -> list[str]:
    with terminal.progress("Writing") as advance:
        return [str(path) for path in files.save(model, output, source, advance)]


def _check_comparable(first: onnx.ModelProto, second: onnx.ModelProto) -> None:
    a, b = (sorted(value.name for value in feeds.required_inputs(model)) for model in (first, second))
    if a != b:
        raise InvalidModel(f"The models have different inputs: {terminal.listed(a)} against {terminal.listed(b)}.")
    if not first.graph.output:
        raise InvalidModel("The first model has no outputs, so there is nothing to compare.")


def _input_remedy(generated: bool) -> str:
    return "The generated inputs may not suit it: see --inputs, --dim, --shape and --range." if generated else ""


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs the command, by default on `sys.argv`, and exits."""
    handler = terminal.NoteHandler(logging.WARNING)
    logging.root.addHandler(handler)
    logging.captureWarnings(True)
    try:
        app(arguments, prog_name="ort-ops")
    except (OrtOpsError, OSError, MemoryError) as error:
        terminal.tell("error", str(error) or "Out of memory.", "bold red")
        sys.exit(EXIT_ERROR)
    finally:
        logging.captureWarnings(False)
        logging.root.removeHandler(handler)
