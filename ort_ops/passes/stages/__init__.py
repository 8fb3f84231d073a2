"""The passes that make the stages which only an engine runs. They run if `Settings.engine` is set.

Each says whether it has changed the model. It may leave dead nodes, an unsorted graph and stale facts.
"""

from collections.abc import Callable, Container, Sequence

import onnx_ir as ir

from ort_ops import shapes
from ort_ops.passes.simplification.cleanup import Sweeper
from ort_ops.passes.stages import convolutions, norms, pools, products, ranges, user_kernels, weights
from ort_ops.passes.stages.attention import bias_softmax, key_transposes, operators
from ort_ops.passes.stages.attention.fusing import fuse_attention
from ort_ops.passes.stages.products import scales
from ort_ops.passes.state import State

Pass = Callable[[State, Container[ir.Node]], bool]
"""The second argument holds the nodes that must stay as they are."""

EXPANSIONS: list[Pass] = [
    norms.expand_sums,
    norms.expand_group_norms,
    operators.expand,
    bias_softmax.separate,
    key_transposes.straighten,
    pools.separate,
    ranges.count_in_integers,
]
"""Before simplification, these write composite operators out in simpler ones."""

STAGES: list[Pass] = [
    weights.fold_narrow_arithmetic,
    user_kernels.make_stages,
    fuse_attention,
    convolutions.lay_out,
    convolutions.make_stages,
    products.multiply_outer_products,
    scales.absorb,
    products.make_stages,
]
"""After it, in order: weights, attention, convolutions, products."""


def run(passes: Sequence[Pass], state: State, leave: Container[ir.Node]) -> None:
    for each in passes if state.settings.engine else ():
        sweeper = Sweeper(state.model)
        if each(state, leave):
            state.model.graph.sort()
            sweeper.sweep()
            shapes.refresh(state.model, state.facts)
