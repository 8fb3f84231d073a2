"""Copies `SessionOptions`, which ONNX Runtime offers no way to do."""

import os

import onnx
import onnxruntime
from onnxruntime.capi import _pybind_state

_EMPTY_MODEL = onnx.helper.make_model(
    onnx.helper.make_graph([], "empty", [], []), ir_version=8, opset_imports=[onnx.helper.make_opsetid("", 13)]
).SerializeToString()


def copy(options: onnxruntime.SessionOptions | None) -> onnxruntime.SessionOptions:
    """New options with the same settings, config entries, dimension overrides and initializers.

    Custom-op libraries and providers that were added to `options` do not come along.
    """
    if options is None:
        return onnxruntime.SessionOptions()
    # A session hands out a copy of its options. This one is never initialised, so it computes and saves nothing.
    session = _pybind_state.InferenceSession(options, _EMPTY_MODEL, False, False)
    if options.enable_profiling and os.path.exists(profile := session.end_profiling()):
        os.remove(profile)
    return session.session_options


def entry(options: onnxruntime.SessionOptions | None, key: str) -> str | None:
    try:
        return None if options is None else options.get_session_config_entry(key)
    except RuntimeError:
        return None
