"""Users' operators on the extensions route. One op serves them all, since extensions takes no op late."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ort_ops.cuda.cupy_arrays import downloaded, uploaded
from ort_ops.custom import definition
from ort_ops.errors import InvalidInput, OrtOpsError
from ort_ops.extensions import python_ops

OP_TYPE = "Custom"  # Its attributes are `operator`, as "domain::Op", and that operator's `attributes`.


def _prepare(call: dict[str, Any], output_count: int) -> python_ops.Compute:
    name = call["operator"]

    def compute(inputs: Sequence[np.ndarray | None]) -> list[np.ndarray]:
        op = definition.find(*name.split("::"))
        if op is None:
            raise InvalidInput(f"{name} is not defined. Import the module that defines it with custom_op.")
        try:
            if python_ops.current_device() == "cpu":
                return op.run(inputs, call["attributes"])[:output_count]
            host = op.signature.host_inputs
            moved = [each if each is None or n in host else uploaded(each) for n, each in enumerate(inputs)]
            return [downloaded(each) for each in op.run(moved, call["attributes"])[:output_count]]
        except OrtOpsError as error:
            raise InvalidInput(f"{name}: {error}") from None

    return compute


python_ops.define(f"{python_ops.DOMAIN}::{OP_TYPE}", _prepare)
