"""The entries of ONNX's operators and of ORT's contrib ones. A step has the operator's newest form."""

from ort_ops.ops.standard import (  # noqa: F401 (each fills the table)
    activations,
    gathers,
    interpolation,
    joins,
    movement,
    norms,
    others,
    pointwise,
    pools,
    products,
    reductions,
    resampling,
    reshapes,
    scatters,
    slices,
    sources,
    windows,
)
