"""Gets the graph that ONNX Runtime's optimiser makes of a model, so that we rewrite after its fusions."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import onnxruntime

from ort_ops.graph import editing, external_data

FILE_NAME = "optimised.onnx"

Providers = Sequence[tuple[str, dict[str, str]]]


def optimise(
    model: str | bytes, options: onnxruntime.SessionOptions, providers: Providers, folder: Path, **kwargs: Any
) -> tuple[onnx.ModelProto, list[str]]:
    """The optimised model, with its weights in `folder`, and the providers that it is tied to. Uses up `options`."""
    options.optimized_model_filepath = str(folder / FILE_NAME)
    options.enable_profiling = False
    options.log_severity_level = 4  # The final session says all that is worth saying.
    for key, value in {
        "session.optimized_model_external_initializers_file_name": "weights",
        "session.optimized_model_external_initializers_min_size_in_bytes": str(external_data.SMALL_INTEGER_BYTES + 1),
        "session.save_model_format": "ONNX",
        "session.disable_prepacking": "1",
        # This, like enable_cuda_graph, refuses a node on the CPU, which the rewrite may yet bring to the GPU.
        "session.disable_cpu_ep_fallback": "0",
    }.items():
        options.add_session_config_entry(key, value)
    providers = [(name, {k: v for k, v in given.items() if k != "enable_cuda_graph"}) for name, given in providers]
    used = onnxruntime.InferenceSession(model, options, providers, **{**kwargs, "enable_fallback": 0}).get_providers()
    return onnx.ModelProto.FromString((folder / FILE_NAME).read_bytes()), used


def strip_copies(model: ir.Model) -> None:
    """Removes the Memcpy nodes. The next session puts in those that the rewritten graph still needs."""
    for node in list(model.graph.all_nodes()):
        if node.domain != "" or node.op_type not in ("MemcpyFromHost", "MemcpyToHost"):
            continue
        graph, (source,), (copy,) = node.graph, node.inputs, node.outputs
        assert graph is not None and source is not None
        if copy.is_graph_output():
            if source.producer() is None or source.graph is not graph or source.is_graph_output():
                node.op_type = "Identity"
                continue
            source.name, source.type, source.shape = copy.name, copy.type, copy.shape
            source.doc_string = copy.doc_string
        editing.replace_uses(copy, source)
        editing.remove(node)
