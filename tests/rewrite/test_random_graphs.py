"""Random graphs with subgraphs, functions and shared values compute the same after a rewrite."""

import itertools
import random

import numpy as np
import onnx
import pytest

import ort_ops
from tests.support import models

TYPES = {"float": 1, "int32": 6, "int64": 7, "double": 11}


class Writer:
    """Writes ONNX text. Every value is a small whole-numbered [N, 4] tensor, so any can feed any node, exactly."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.opset = self.random.choice([13, 17, 18, 21])
        self.numbers = itertools.count()
        self.functions = []

    def fresh(self):
        return f"v{next(self.numbers)}"

    def block(self, scope, depth, result_type):
        """The text of some nodes that read `scope`, a list of (name, type), and the name of their result."""
        scope, lines = list(scope), []
        simple = [self.cast, self.tile, self.split, self.one_hot, self.non_zero, self.add]
        nested = [self.branch, self.loop, self.scan, self.call] if depth else []
        for _ in range(self.random.randint(1, 2 + 2 * depth)):
            x, kind = self.random.choice(scope[-3:])
            y = self.fresh()
            text, kind = self.random.choice(simple + nested)(x, kind, y, scope, depth)
            lines.append(text)
            scope.append((y, kind))
        # Reads one of them besides the last, so that values are shared and little is dead.
        other, result = self.random.choice(scope)[0], self.fresh()
        lines.append(f"{result}a = Cast<to = {TYPES[result_type]}>({scope[-1][0]})")
        lines.append(f"{result}b = Cast<to = {TYPES[result_type]}>({other}) {result} = Sub({result}a, {result}b)")
        return "\n".join(lines), result

    def cast(self, x, kind, y, scope, depth):
        to = self.random.choice(list(TYPES))
        return f"{y}b = Cast<to = {self.random.choice([3, 6, 9])}>({x}) {y} = Cast<to = {TYPES[to]}>({y}b)", to

    def add(self, x, kind, y, scope, depth):
        other = self.random.choice([name for name, its_kind in scope if its_kind == kind])
        return f"{y} = {self.random.choice(['Add', 'Sub', 'Max'])}({x}, {other})", kind

    def tile(self, x, kind, y, scope, depth):
        return (
            f"""{y}r = Constant<value = int64[2] {{1, 2}}>() {y}t = Tile({x}, {y}r)
            {y}s = Constant<value = int64[3] {{1, 4, 3}}>() {y}a, {y}, {y}b = Split<axis = -1>({y}t, {y}s)""",
            kind,
        )

    def split(self, x, kind, y, scope, depth):
        count = ", num_outputs = 2" if self.opset >= 18 else ""
        return f"{y}a, {y}b = Split<axis = 1{count}>({x}) {y} = Concat<axis = 1>({y}b, {y}a)", kind

    def one_hot(self, x, kind, y, scope, depth):
        return (
            f"""{y}i = Cast<to = 7>({x}) {y}d = Constant<value = int64 {{4}}>()
            {y}v = Constant<value = float[2] {{-1, 2}}>() {y}a = Constant<value = int64[1] {{1}}>()
            {y}h = OneHot<axis = {self.random.choice([1, -1])}>({y}i, {y}d, {y}v)
            {y} = ReduceSum<keepdims = 0>({y}h, {y}a)""",
            "float",
        )

    def non_zero(self, x, kind, y, scope, depth):
        turn = self.random.choice(["Transpose", "Identity"])
        return (
            f"""{y}f = Cast<to = 1>({x}) {y}n = NonZero({y}f) {y}t = {turn}({y}n) {y}s = ReduceSum({y}t)
            {y}i = Cast<to = 7>({x}) {y} = Sub({y}i, {y}s)""",
            "int64",
        )

    def branch(self, x, kind, y, scope, depth):
        arms = []
        for name in ("then_branch", "else_branch"):
            text, result = self.block(scope, depth - 1, kind)
            arms.append(f"{name} = {self.fresh()} () => ({kind}[N,4] {result}) {{ {text} }}")
        test = f"{y}f = Cast<to = 1>({x}) {y}m = ReduceMin<keepdims = 0>({y}f) {y}c = Cast<to = 9>({y}m)"
        return f"{test} {y} = If({y}c) <{', '.join(arms)}>", kind

    def loop(self, x, kind, y, scope, depth):
        text, result = self.block([*scope, (f"{y}x", kind)], depth - 1, kind)
        return (
            f"""{y}n = Constant<value = int64 {{2}}>() {y}y = Constant<value = bool {{1}}>()
            {y} = Loop({y}n, {y}y, {x}) <body = {y}g (int64 {y}i, bool {y}c, {kind}[N,4] {y}x)
                => (bool {y}d, {kind}[N,4] {result}) {{ {y}d = Identity({y}c) {text} }}>""",
            kind,
        )

    def scan(self, x, kind, y, scope, depth):
        text, result = self.block([*scope, (f"{y}x", kind)], depth - 1, kind)
        return (
            f"""{y}s = Constant<value = float[2] {{0, 1}}>()
            {y} = Scan({x}, {y}s) <num_scan_inputs = 1, body = {y}g ({kind}[N,4] {y}x, float {y}e)
                => ({kind}[N,4] {result}) {{ {text} }}>""",
            kind,
        )

    def call(self, x, kind, y, scope, depth):
        if not self.functions or self.random.random() < 0.6:
            if self.random.random() < 0.3:
                self.functions.append("(p) => (q) { q = Neg(p) }")
            else:
                text, result = self.block([("f", "float")], depth - 1, "float")
                self.functions.append(
                    f"<kind> (p) => (q) {{ f = Cast<to = 1>(p) {text} q = Cast<to: int = @kind>({result}) }}"
                )
        number = self.random.randrange(len(self.functions))
        if not self.functions[number].startswith("<kind>"):
            return f"{y} = local.f{number}({x})", kind
        to = self.random.choice(list(TYPES))
        return f"{y} = local.f{number}<kind = {TYPES[to]}>({x})", to

    def model(self):
        first, a = self.block([("x", "float"), ("k", "int32")], 2, "float")
        second, b = self.block([("k", "int32"), (a, "float")], 1, "int64")
        head = f'<domain: "local", opset_import: ["" : {self.opset}, "local" : 1]>'
        functions = "".join(f"\n{head} f{number} {text}" for number, text in enumerate(self.functions))
        graph = f"g (float[N,4] x, int32[N,4] k) => (float[N,4] {a}, int64[N,4] {b}) {{ {first} {second} }}"
        return models.parse(graph + functions, self.opset, imports=', "local" : 1')


def case(seed):
    model, generator = Writer(seed).model(), np.random.default_rng(seed)
    x, k = generator.integers(-2 * (seed % 2), 5, (2, 1 + seed % 3, 4))
    feeds = {"x": x.astype(np.float32), "k": k.astype(np.int32)}
    # Unoptimised, because ONNX Runtime's optimiser drops the middle Cast of some chains.
    return model, feeds, models.plain_session(model, optimise=False).run(None, feeds)


@pytest.mark.parametrize(("target", "select"), [("native", "all"), ("extensions", "all"), ("native", "profitable")])
@pytest.mark.parametrize("seed", range(8))
def test_a_rewrite_changes_no_result(seed, target, select, device):
    model, feeds, expected = case(seed)
    result = ort_ops.rewrite(model, target=target, select=select)
    assert select != "all" or not result.report.declined
    models.assert_same(models.Library(device).session(result.model).run(None, feeds), expected)

    again = ort_ops.rewrite(result.model, target=target, select=select)
    assert again.model == result.model
    for version in (result.model, ort_ops.restore(result.model)):
        onnx.checker.check_model(version, full_check=True)
        models.assert_same(models.plain_session(version, optimise=False).run(None, feeds), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(4))
def test_our_cuda_session_changes_no_result(seed):
    model, feeds, _ = case(seed)
    session = ort_ops.InferenceSession(model.SerializeToString(), models.quiet_options(), ["CUDAExecutionProvider"])
    assert not session.report.notes
    models.assert_same(session.run(None, feeds), models.plain_session(model).run(None, feeds))
