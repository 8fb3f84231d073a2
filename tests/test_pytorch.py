"""Exports from PyTorch hold our nodes and a user's, and match PyTorch."""

import numpy as np
import onnx
import pytest

import ort_ops
from ort_ops.errors import InvalidInput
from tests.support import models

torch = pytest.importorskip("torch")
pytorch = pytest.importorskip("ort_ops.pytorch")


@torch.library.custom_op("ort_ops_tests::mix", mutates_args=())
def torch_mix(
    x: torch.Tensor, weights: list[float], bias: torch.Tensor | None = None, gain: float = 2.0
) -> tuple[torch.Tensor, torch.Tensor]:
    return (x * weights[0] + weights[1]) * gain, x > 0


@torch_mix.register_fake
def _(x, weights, bias=None, gain=2.0):
    return torch.empty_like(x), torch.empty_like(x, dtype=torch.bool)


@ort_ops.custom_op("test::Mix", outputs=lambda x, bias=None: [(x.shape, x.dtype), (x.shape, bool)])
def mix(x, bias, out, positive, *, weights, gain=1.0):
    out[...], positive[...] = (x * weights[0] + weights[1]) * gain, x > 0


class Five(torch.nn.Module):
    def forward(self, x, ids):
        hot = torch.nn.functional.one_hot(ids, 6).to(torch.float16).type_as(x)
        left, right = (hot + x).split([2, 4], dim=-1)
        parts = *x.chunk(4, 1), *x.split([1, x.shape[0] - 1]), *x.split(6, 1)
        return left.repeat(2, x.shape[0], 1), torch.tile(right, (2,)), torch.nonzero(x > 1), *parts


class WithUsers(Five):
    def forward(self, x, ids):
        mixed, positive = torch_mix(x, [0.5, 1.0])
        return *super().forward(mixed, ids), ~positive


def inputs(rows):
    rng = np.random.default_rng(rows)
    return {"x": rng.integers(-4, 4, (rows, 6)).astype(np.float32), "ids": rng.integers(0, 6, rows)}


def tensors(feeds):
    return tuple(map(torch.from_numpy, feeds.values()))


def check(session, module):
    for feeds in (inputs(3), inputs(7)):
        models.assert_same(session.run(None, feeds), [each.numpy() for each in module(*tensors(feeds))])


ROWS = ({0: torch.export.Dim.DYNAMIC},) * 2


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "model.onnx"
    pytorch.export(WithUsers().eval(), tensors(inputs(4)), path, operators={torch_mix: mix}, dynamic_shapes=ROWS)
    return path


def test_all_five_operators_and_a_users_match_pytorch(exported, device):
    model = onnx.load(exported)
    onnx.checker.check_model(model, full_check=True)
    assert set(models.ours(model)) == {"Cast", "OneHot", "Split", "Tile", "WhereIndex"}
    library = models.Library(device)
    check(library.session(exported), WithUsers())
    check(library.session(ort_ops.rewrite(exported, target="extensions").model), WithUsers())
    check(library.session(ort_ops.restore(exported)), WithUsers())
    check(ort_ops.InferenceSession(exported, providers=library.providers), WithUsers())


def test_the_table_serves_torch_onnx_export_itself():
    class Others(torch.nn.Module):
        def forward(self, x, ids):
            return *x.split(100), torch.nn.functional.one_hot(ids, 7), x.repeat(0, 1)

    table = pytorch.translation_table()
    program = torch.onnx.export(
        Others().eval(), tensors(inputs(5)), custom_translation_table=table, dynamic_shapes=ROWS
    )
    assert models.ours(program.model_proto) == ["OneHot", "Tile"]
    check(models.Library("cpu").session(program.model_proto), Others())


def test_an_export_runs_without_the_library(stock):
    model = pytorch.export(Five().eval(), tensors(inputs(4)), dynamic_shapes=ROWS).model_proto
    for feeds in (inputs(3), inputs(7)):
        models.assert_same(stock(model, feeds), [each.numpy() for each in Five()(*tensors(feeds))])


@torch.library.custom_op("ort_ops_tests::cycle", mutates_args=())
def torch_cycle(shape: list[int], x: torch.Tensor, gain: float, start: int | None = None) -> torch.Tensor:
    return torch.from_numpy(np.resize(x.numpy().ravel()[start:], shape)) * gain


torch_cycle.register_fake(lambda shape, x, gain, start=None: x.new_empty(shape))


def cycled(x, gain, shape, bias=None, start=None):
    return [(tuple(shape), x.dtype)]


@ort_ops.custom_op("test::Cycled", outputs=cycled, host_inputs=["shape", "start"])
def cycle(x, gain, shape, bias, start, out):
    assert bias is None and gain.shape == () and (start is None or (start.shape, start.dtype) == ((), np.int64))
    out[...] = np.resize(x.ravel()[None if start is None else int(start) :], out.shape) * gain


class Cycles(torch.nn.Module):
    def forward(self, x, ids):
        rows = x.shape[0]
        computed = torch_cycle([rows * 2, 5], x, 1.5, rows - 1)
        return computed + 1, torch_cycle([2, 3], x, 2, 1), torch_cycle([rows], x, 0.5), ids + 1


def test_numbers_become_the_inputs_of_their_names_and_may_be_computed(providers):
    program = pytorch.export(Cycles().eval(), tensors(inputs(4)), operators={torch_cycle: cycle}, dynamic_shapes=ROWS)
    onnx.checker.check_model(program.model_proto, full_check=True)
    check(ort_ops.InferenceSession(program.model_proto.SerializeToString(), providers=providers), Cycles())


def test_a_computed_attribute_is_refused_with_the_remedy():
    fixed = ort_ops.custom_op("test::Fixed", outputs=lambda x, *, shape, gain, start=0: [(shape, x.dtype)])
    operators = {torch_cycle: fixed(lambda x, out: None)}
    with pytest.raises(torch.onnx.OnnxExporterError, match=r"'(shape|start)' varies.* Make it one of host_inputs"):
        pytorch.export(Cycles().eval(), tensors(inputs(4)), operators=operators, dynamic_shapes=ROWS)


def test_operators_that_do_not_fit_are_refused():
    other = ort_ops.custom_op("test::Other", outputs=lambda x: [(x.shape, x.dtype)])(lambda x, out: None)
    with pytest.raises(InvalidInput, match="mix does not fit test::Other: it has no attribute 'weights'"):
        pytorch.translation_table({torch.ops.ort_ops_tests.mix: other})
    with pytest.raises(InvalidInput, match=r"Map torch\.library operators"):
        pytorch.translation_table({torch.relu: other})
