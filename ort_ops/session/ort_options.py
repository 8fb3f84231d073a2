"""Copies `SessionOptions` and finds out what they hold, neither of which ONNX Runtime offers a way to do."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from onnxruntime import ExecutionOrder, OrtValue, SessionOptions
from onnxruntime.capi import _pybind_state

from ort_ops import stock_ort
from ort_ops.storage import raw_proto

DATA_FOLDER = "session.model_external_initializers_file_folder_path"
DATA_FILE_NAME = "session.optimized_model_external_initializers_file_name"


def copy(options: SessionOptions | None) -> SessionOptions:
    """New options with the same settings, config entries, dimension overrides and initializers.

    Custom-op libraries and providers that were added to `options` do not come along.
    """
    if options is None:
        return SessionOptions()
    # A session hands out a copy of its options. This one is never initialised, so it computes and saves nothing.
    session = _pybind_state.InferenceSession(options, raw_proto.model_of(), False, False)
    if options.enable_profiling and os.path.exists(profile := session.end_profiling()):
        os.remove(profile)
    return session.session_options


def entry(options: SessionOptions | None, key: str) -> str | None:
    try:
        return None if options is None else options.get_session_config_entry(key)
    except RuntimeError:
        return None


def set_entry(options: SessionOptions, key: str, value: str | Path | None) -> None:
    """ONNX Runtime logs a warning for each entry that is overwritten, even by its own value."""
    if value is not None and entry(options, key) != str(value):
        options.add_session_config_entry(key, str(value))


def switch_off(options: SessionOptions, key: str) -> None:
    if entry(options, key) == "1":
        options.add_session_config_entry(key, "0")


def saves_ort_format(options: SessionOptions) -> bool:
    stated = entry(options, "session.save_model_format")
    return stated == "ORT" if stated else options.optimized_model_filepath.lower().endswith(".ort")


def shared_initializers(options: SessionOptions | None, names: Iterable[str]) -> set[str]:
    """Those of `names` that `add_initializer` has given a value. It refuses a name the second time."""
    if options is None:
        return set()
    trial, value, found = copy(options), OrtValue.ortvalue_from_numpy(np.zeros(1, np.uint8)), set()
    for name in set(names):
        try:
            trial.add_initializer(os.fsencode(name), value)
        except RuntimeError:
            found.add(name)
    return found


def supplies_external_data(options: SessionOptions | None) -> bool:
    """Whether `add_external_initializers`, or its form for files in memory, was called.

    With the first, a model must have the tensors that were given. With the second, it must name no other file.
    """
    if options is None:
        return False
    trial = _for_probe(options)
    folder = entry(trial, DATA_FOLDER)
    if folder is None:
        trial.add_session_config_entry(DATA_FOLDER, os.path.dirname(os.path.realpath(__file__)))
    try:
        stock_ort.StockSession(
            raw_proto.model_of_one_byte(os.fsencode(Path(__file__).resolve().name)), trial, enable_fallback=0
        )
    except stock_ort.ERRORS as error:
        # In the caller's folder the file is missing, which is what fails if nothing is supplied.
        return folder is None or "ReplaceInitializedTensor" in str(error) or "InjectExternal" in str(error)
    return False


def overridden_inputs(options: SessionOptions, inputs: Sequence[bytes]) -> list[Any]:
    """The shapes that the overrides of free dimensions give to these serialised ValueInfos."""
    if not inputs:
        return []
    session = stock_ort.StockSession(raw_proto.model_of(inputs), _for_probe(options), enable_fallback=0)
    return [value.shape for value in session.get_inputs()]


def why_not_started(options: SessionOptions | None, providers: Sequence[tuple[str, dict[str, str]]]) -> str | None:
    """Why ONNX Runtime would go on without the first of these providers. Asking loads that provider's libraries."""
    trial = _for_probe(options)
    providers = [(name, {key: given[key] for key in given.keys() - {"enable_cuda_graph"}}) for name, given in providers]
    try:
        session = stock_ort.StockSession(raw_proto.model_of_constant(), trial, providers, enable_fallback=0)
    except stock_ort.ERRORS as error:
        # Stock takes a RuntimeError for a provider's failure. Any other is about options that this model does not suit.
        return str(error) if isinstance(error, RuntimeError) else None
    return None if providers[0][0] in session.get_providers() else "ONNX Runtime fell back to the CPU."


def follow_the_graphs_order(options: SessionOptions) -> None:
    """That of a model with engines keeps few tensors alive at once."""
    if options.execution_order == ExecutionOrder.DEFAULT:
        options.execution_order = ExecutionOrder.PRIORITY_BASED


def _for_probe(options: SessionOptions) -> SessionOptions:
    trial = copy(options)
    trial.optimized_model_filepath, trial.enable_profiling, trial.log_severity_level = "", False, 4
    switch_off(trial, "ep.context_enable")
    return trial
