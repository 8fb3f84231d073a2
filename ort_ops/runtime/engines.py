"""The Engine node. The bridge runs it, and turns to Python only for a stage that none of its plans fits."""

from ort_ops import ops
from ort_ops.cuda import background
from ort_ops.errors import InvalidInput
from ort_ops.ops.engine import HOST_SLOTS, Program
from ort_ops.runtime import nodes, session_plans
from ort_ops.runtime.bridge.calls import Call, NodeInfo, Stage, Stages
from ort_ops.runtime.bridge.operators import Input

INPUTS = (*[Input.OPTIONAL | Input.ON_HOST] * HOST_SLOTS, Input.VARIADIC)


class EngineNode:
    shelf_address: int | None = None

    def __init__(self, node: NodeInfo) -> None:
        if not isinstance(text := node.attribute("program"), str):
            raise InvalidInput("the attribute 'program' is missing.")
        self._program = program = Program.decode(text, ops.build)
        self.gpu = nodes.gpu_for(node)
        self._nodes = [
            nodes.Node(each.name, each.op, each.output_types, self.gpu, is_stage=True) for each in program.stages
        ]
        if self.gpu:
            stages = [
                Stage(kernel, f"{each.op.title} node {each.name!r}", each.output_types)
                for kernel, each in zip(self._nodes, program.stages, strict=True)
            ]
            node.stages = Stages(program.table(), stages, session_plans.wants_graphs())

    def compute(self, call: Call) -> None:
        """On a GPU, this only comes before the caller's own capture."""
        if self.gpu:
            return background.wait()
        kernels = iter(self._nodes)
        inputs = [each and each.numpy() for each in call.inputs()]
        nodes.write_on_host(call, self._program.run(inputs, lambda _, operands: next(kernels).compute_on_cpu(operands)))
