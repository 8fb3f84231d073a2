"""Loads and saves models, leaving external weights on disk."""

import contextlib
import copy
import os
from collections.abc import Callable
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError, EncodeError

from ort_ops import atomic, ops
from ort_ops.errors import FileError, InvalidModel, NewerFormat
from ort_ops.graph import editing
from ort_ops.graph.bodies import DOMAINS
from ort_ops.graph.editing import MAX_NESTING
from ort_ops.storage import aliases, external_data, protos, raw_proto
from ort_ops.storage.data_files import LFS_POINTER

PathLike = str | os.PathLike[str]
ModelLike = PathLike | bytes | onnx.ModelProto

_SET_ASIDE = "ort_ops.set_aside"


def read(model: ModelLike, *, with_data: bool = True, with_weights: bool = True) -> onnx.ModelProto:
    """The checked proto of a path, of bytes or of a proto, which is returned as it is. Large weights stay on disk.

    Without `with_weights`, so do those inside the file or the bytes. Their location is then `raw_proto.INLINE`.
    """
    if isinstance(model, onnx.ModelProto):
        proto, what = model, "The model"
    elif isinstance(model, bytes):
        proto, what = _parse(model if with_weights else _graph_alone(model), "The model"), "The model"
    elif isinstance(model, str | os.PathLike):
        what = repr(os.fspath(model))
        try:
            content = Path(model).read_bytes() if with_weights else _graph_alone(Path(model))
        except OSError as error:
            raise FileError(f"Cannot read {what}: {error.strerror}. Check the path.") from None
        proto = _parse(content, what)
    else:
        raise TypeError(f"A model is a path, bytes or an onnx.ModelProto, not {type(model).__name__}.")
    if not proto.HasField("graph") or not proto.opset_import:
        raise InvalidModel(
            f"{what} has no graph or no opsets: it is cut off, or not ONNX. Export or download it again."
        )
    check_version(proto)
    for _ in protos.graphs(proto):  # The walk checks their depth.
        pass
    if with_data and isinstance(model, str | os.PathLike):
        external_data.check_and_load_small(proto, Path(model))
    return proto


def _graph_alone(model: Path | bytes) -> bytes:
    with contextlib.suppress(InvalidModel, OSError, ValueError):  # Parsing the whole names what is wrong with it.
        return raw_proto.without_weights(model if isinstance(model, bytes) else raw_proto.mapped(model))
    return model if isinstance(model, bytes) else model.read_bytes()


def _parse(content: bytes, what: str) -> onnx.ModelProto:
    if not content:
        raise InvalidModel(f"{what} is empty. Export or download it again.")
    if content.startswith(LFS_POINTER):
        raise InvalidModel(f"{what} is a Git LFS pointer, not a model. Run `git lfs pull`.")
    try:
        return onnx.ModelProto.FromString(content)
    except DecodeError:
        raise InvalidModel(
            f"{what} cannot be parsed: it is cut off, not ONNX, or nests subgraphs more than {MAX_NESTING} deep. "
            "Export or download it again."
        ) from None


def our_domains(proto: onnx.ModelProto) -> set[str]:
    """Those that a node uses. The imports do not tell: ORT adds all that it knows, at version 1000, when it saves."""
    if not any(opset.domain in DOMAINS for opset in proto.opset_import):
        return set()
    return {node.domain for node in protos.nodes(proto)} & set(DOMAINS)


def check_version(proto: onnx.ModelProto) -> None:
    for opset in proto.opset_import:
        # ONNX Runtime writes an import of version 1000 for every domain that it knows, used or not.
        if (
            opset.domain in DOMAINS
            and opset.version > ops.DOMAIN_VERSION
            and (opset.version != 1000 or opset.domain in our_domains(proto))
        ):
            raise NewerFormat(
                f"The model uses version {opset.version} of domain {opset.domain!r}, and this release reads up to "
                f"{ops.DOMAIN_VERSION}. Upgrade with `pip install --upgrade ort-ops`."
            )


def source_path(model: ModelLike) -> Path | None:
    return Path(model).absolute() if isinstance(model, str | os.PathLike) else None


def to_ir(proto: onnx.ModelProto, source: Path | None = None) -> ir.Model:
    """The model in onnx-ir, with what that cannot hold set aside for `to_proto`."""
    sparse = list(proto.graph.sparse_initializer)
    inputs = {value.name for value in proto.graph.input}
    stand_ins = {tensor.values.name for tensor in sparse} - inputs
    described = {value.name for value in proto.graph.value_info}
    training = list(proto.training_info)
    for graph in protos.graphs(proto):
        if graph is not proto.graph and graph.sparse_initializer:
            raise InvalidModel(f"Subgraph {graph.name!r} has sparse initializers. Make them dense to rewrite it.")
    if stand_ins:
        proto = copy.deepcopy(proto)
        proto.graph.input.extend(
            onnx.helper.make_tensor_value_info(tensor.values.name, tensor.values.data_type, tensor.dims)
            for tensor in sparse
            if tensor.values.name in stand_ins
        )
    model = ir.serde.deserialize_model(proto)
    if "ai.onnx" in model.opset_imports:
        model.opset_imports.setdefault("", model.opset_imports.pop("ai.onnx"))
    for domain in set(DOMAINS) - our_domains(proto):
        model.opset_imports.pop(domain, None)
    if source is not None:
        ir.external_data.set_base_dir(model.graph, source.parent)
    _detach_inner_initializers(model)
    aliases.read(model)
    _sort(model.graph)
    model.meta[_SET_ASIDE] = sparse, stand_ins, described, training
    return model


def _detach_inner_initializers(model: ir.Model) -> None:
    """Passes rename those of subgraphs, and onnx-ir would write the new name into the caller's proto."""
    for outer in (model.graph, *(function.graph for function in model.functions.values())):
        for value in (value for graph in editing.all_graphs(outer)[1:] for value in graph.initializers.values()):
            if isinstance(value.const_value, ir.serde.TensorProtoTensor):
                value.const_value = ir.serde.TensorProtoTensor(copy.deepcopy(value.const_value.raw))


def _sort(graph: ir.Graph) -> None:
    """ORT accepts nodes in any order, and the passes do not. A sorted graph keeps its order."""
    seen: set[ir.Node | None] = {None}
    for node in editing.all_nodes(graph):
        if any(value is not None and value.producer() not in seen for value in node.inputs):
            try:
                return graph.sort()
            except ValueError:
                raise InvalidModel("The graph has a cycle. Check it with onnx.checker.") from None
        seen.add(node)


@editing.collector_paused()
def to_proto(model: ir.Model, *, portable: bool = True) -> onnx.ModelProto:
    """Leaves `model` in its stored form. One that only our own session will run need not be `portable`."""
    aliases.write(model, portable=portable)
    proto = ir.serde.serialize_model(model)
    if _SET_ASIDE in model.meta:
        sparse, stand_ins, described, training = model.meta[_SET_ASIDE]
        graph = proto.graph
        graph.sparse_initializer.extend(sparse)
        proto.training_info.extend(training)
        # onnx-ir describes every initializer, which says nothing that the tensor does not.
        surplus = model.graph.initializers.keys() - described
        for field, unwanted in ((graph.input, stand_ins), (graph.value_info, surplus)):
            kept = [value for value in field if value.name not in unwanted]
            del field[:]
            field.extend(kept)
    return proto


def save(
    model: onnx.ModelProto,
    path: PathLike,
    source: PathLike | None = None,
    progress: Callable[[int, int], None] | None = None,
    *,
    data_name: str | None = None,
) -> list[Path]:
    """Writes `model` whole or not at all, and returns the files written. Neither it nor its source is changed.

    `source` is the file that the model came from, against which its external data is found. An output beside it
    shares that data. One elsewhere gets a copy in `NAME.data`, while `progress` hears (bytes done, bytes in all).
    With `data_name` there is always a copy, in that file.
    """
    path = Path(path)
    origin = None if source is None else Path(source)
    if os.path.isdir(path):
        raise FileError(f"The output {str(path)!r} is a folder. Name a file.")
    if os.path.exists(path) and not os.path.isfile(path):  # The rename would put a file in the place of /dev/null.
        raise FileError(f"The output {str(path)!r} is a device or a pipe. Name a file.")
    data_files = external_data.files_of(model, origin)
    protected = [*data_files.values(), *([origin] if origin else [])]
    _refuse_overwrite(path, protected)
    is_beside = origin is not None and path.parent.resolve() == origin.parent.resolve()
    may_share = is_beside and not data_name and raw_proto.INLINE not in data_files
    shares_data = may_share and all(file.is_relative_to(path.parent.resolve()) for file in data_files.values())
    written, data_name = [path], data_name or f"{path.name}.data"
    if data_files and not shares_data:
        written.append(path.parent / data_name)
        _refuse_overwrite(written[1], protected)
    try:
        with contextlib.ExitStack() as stack:
            model_file = stack.enter_context(atomic.replacing(path))
            if len(written) > 1:
                data_file = stack.enter_context(atomic.replacing(written[1]))
                model = external_data.copy_data(model, data_files, data_file, data_name, progress)
            model_file.write(serialize(model))
            model_file.flush()
    except OSError as error:
        raise FileError(f"Cannot write {str(path)!r}: {error.strerror}. Choose another output.") from None
    return written


def serialize(model: onnx.ModelProto) -> bytes:
    try:
        return model.SerializeToString(deterministic=True)
    except (EncodeError, ValueError):
        raise InvalidModel(
            "The model is over protobuf's 2 GB. Save it with external data, and pass its path."
        ) from None


def _refuse_overwrite(path: Path, protected: list[Path]) -> None:
    if os.path.exists(path) and any(file.exists() and path.samefile(file) for file in protected):
        raise FileError(f"The output {str(path)!r} is the input or its data. Choose another name.")
