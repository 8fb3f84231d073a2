import onnx
import pytest

from tests.support.fusing import fused
from tests.support.models import Library
from tests.support.random_regions import assert_agree, random_region, run_stock
from tests.support.releases import since

ALIASES = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze")

pytestmark = since("1.27")  # Stock runs these bodies, which only their overloads tell apart.


@pytest.mark.parametrize("seed", range(60))
def test_fused_nodes_agree_with_stock(device, seed):
    model, feeds = random_region(seed)
    assert_agree(model, Library(device).run(fused(model)[0], feeds), run_stock(model, feeds))


@pytest.mark.parametrize("seed", range(100, 140))
def test_a_fused_file_is_valid_and_runs_without_the_library(seed):
    model, feeds = random_region(seed)
    result, _ = fused(model, portable=True)
    onnx.checker.check_model(result, full_check=True)
    assert {node.domain for function in result.functions for node in function.node} <= {""}
    assert_agree(model, run_stock(result, feeds), run_stock(model, feeds))
    assert result.SerializeToString() == fused(model, portable=True)[0].SerializeToString()


def test_most_random_models_have_a_region():
    assert sum(bool(fused(random_region(seed)[0])[1]) for seed in range(20)) >= 15


def safe_bindings(model, by_data):
    """The inputs and outputs of one type that may share a buffer: whatever reads the input comes before the output."""
    pairs = set()
    for output in model.graph.output:
        needed, earlier = {output.name}, set()
        for place, node in reversed(list(enumerate(model.graph.node))):
            if needed & set(node.output):
                needed.update(() if by_data and node.op_type == "Shape" else node.input)
                earlier.add(place)
        for given in model.graph.input:
            memory, readers = {given.name}, set()
            for place, node in enumerate(model.graph.node):
                if node.input and node.input[0] in memory and node.op_type in ALIASES:
                    memory.update(node.output)
                elif memory & set(node.input) and node.op_type != "Shape":
                    readers.add(place)
            if given.type.tensor_type.elem_type == output.type.tensor_type.elem_type and readers <= earlier:
                pairs.add((given.name, output.name))
    return pairs


def test_an_input_and_an_output_that_could_share_a_buffer_still_can():
    checked = 0
    for seed in range(1420, 1480):
        model = random_region(seed)[0]
        safe = safe_bindings(model, by_data=True)  # Fusion cuts a Shape node loose from what it reads.
        assert safe <= safe_bindings(fused(model)[0], by_data=False), seed
        checked += len(safe)
    assert checked > 20
