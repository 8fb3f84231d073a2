"""Hides from the passes the weights whose values come from the session's options, and not from the model."""

from collections.abc import Set

import onnx
import onnx_ir as ir
import onnxruntime

from ort_ops import ops
from ort_ops.errors import InvalidModel
from ort_ops.session import ort_options
from ort_ops.shapes.inputs import UNKNOWN_WEIGHT
from ort_ops.storage import protos
from ort_ops.symbolic.site import operator

_FIRST_WITH_OVERRIDES = 4  # The IR version from which an input can replace an initializer.


class SuppliedWeights:
    """Turns them into inputs of `proto`, which no pass reads, renames or drops.

    ONNX Runtime puts `external` ones in place first. Those of `add_initializer` come last, so whatever it folds from
    them has the file's values.
    """

    def __init__(self, proto: onnx.ModelProto, options: onnxruntime.SessionOptions | None, external: Set[str]) -> None:
        self._shared = _shared_initializers(proto, options) if options else set()
        if self._shared and proto.ir_version < _FIRST_WITH_OVERRIDES:
            _allow_overrides(proto)
        graph, names = proto.graph, {*external, *self._shared}
        places = [place for place, tensor in enumerate(graph.initializer) if tensor.name in names]
        self._tensors = [graph.initializer.pop(place) for place in reversed(places)]
        inputs, first = {value.name for value in graph.input}, len(graph.input)
        for tensor in self._tensors:
            if tensor.name not in inputs:
                graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
        self._added = slice(first, len(graph.input))
        self._own_readers: set[ir.Node] = set()
        self._folded_by_stock: set[ir.Node] = set()

    def mark(self, model: ir.Model) -> None:
        """Takes the model before any pass has changed it."""
        weights = model.graph.inputs[self._added]
        for value in weights:
            value.meta[UNKNOWN_WEIGHT] = True
        readers = self._own_readers = {reader for value in weights for reader in value.consumers()}
        self._folded_by_stock = {reader for reader in readers if all(map(_is_stored, filter(None, reader.inputs)))}

    def newly_exposed(self, model: ir.Model, is_simplified: bool) -> set[str]:
        """The shared weights that ONNX Runtime might fold or fuse in the rewritten model, and not in the original.

        Simplifying can make the other operands of the model's own readers constant, or those of their neighbours.
        """
        harmless = self._folded_by_stock if is_simplified else self._own_readers
        return self._shared & {
            str(value.name)
            for value in model.graph.inputs
            if value.meta.get(UNKNOWN_WEIGHT)
            if any(reader.domain != ops.DOMAIN for reader in set(value.consumers()) - harmless)
        }

    def put_back(self, rewritten: onnx.ModelProto, unfoldable: Set[str]) -> onnx.ModelProto:
        """The `unfoldable` ones stay inputs too, so that ONNX Runtime folds nothing from them."""
        first = self._added.start
        staying = [value for value in rewritten.graph.input[first:] if value.name in unfoldable]
        del rewritten.graph.input[first:]
        rewritten.graph.input.extend(staying)
        rewritten.graph.initializer.extend(self._tensors)
        return rewritten


def _shared_initializers(proto: onnx.ModelProto, options: onnxruntime.SessionOptions) -> set[str]:
    names, others = {tensor.name for tensor in proto.graph.initializer}, set()
    for holder in protos.graphs_and_nodes(proto):
        if isinstance(holder, onnx.GraphProto):
            others |= {tensor.values.name for tensor in holder.sparse_initializer}
            others |= {tensor.name for tensor in holder.initializer if holder is not proto.graph}
        elif holder.op_type == "Constant":
            others.update(holder.output)
    shared = ort_options.shared_initializers(options, names | others)
    if stranded := sorted(shared & others):
        message = f"add_initializer gives {stranded[0]!r}, which is not a dense initializer of the main graph."
        raise InvalidModel(f"{message} Move it there.")
    return shared


def _allow_overrides(proto: onnx.ModelProto) -> None:
    """Raises the IR version. The old one listed initializers as inputs, which would now let a feed replace them."""
    proto.ir_version = _FIRST_WITH_OVERRIDES
    for graph in protos.graphs(proto):
        stored = {tensor.name for tensor in graph.initializer}
        fed = [value for value in graph.input if value.name not in stored]
        del graph.input[:]
        graph.input.extend(fed)


def _is_stored(value: ir.Value) -> bool:
    if (node := value.producer()) is not None:
        return operator(node) == "Constant"
    return UNKNOWN_WEIGHT in value.meta or (value.is_initializer() and not value.is_graph_input())
