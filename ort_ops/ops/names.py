"""The names that a file gives the domain's nodes: one for each distinct body of an operator."""

import re

ENGINE = "Engine"

NODE_NAME = "__node"
"""The attribute that tells a kernel its node's name, which inlining loses. ONNX's checker skips names like this."""

# ONNX Runtime's Cast merging and TensorRT's parser go by name alone, so no node may have a standard operator's.
_STANDARD = ("Cast", "OneHot", "Split", "Tile")
_NUMBERED = re.compile(r"([A-Za-z]+)_[0-9]+")
# Stored files count on these. Each name costs every session 0.1 ms, or 0.3 ms for `Fused`.
_REGISTERED = {"Fused": 32, "OrtOpsPack": 16, "OrtOpsUnpack": 32}
_REGISTERED_BY_DEFAULT = 8


def numbered(op_type: str, number: int) -> str:
    """The name of the nodes that have the operator's body of that number."""
    return f"{op_type}_{number}" if number or op_type in _STANDARD else op_type


def operator_of(name: str) -> str:
    parts = _NUMBERED.fullmatch(name)
    return parts[1] if parts else name


def registered_count(op_type: str) -> int:
    """How many of the numbered names have a kernel."""
    return _REGISTERED.get(op_type, _REGISTERED_BY_DEFAULT)


def aliases(op_type: str) -> tuple[str, ...]:
    """The names that have a kernel, apart from the operator's own."""
    return tuple(name for number in range(registered_count(op_type)) if (name := numbered(op_type, number)) != op_type)
