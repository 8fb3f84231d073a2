import onnx
import pytest

from tests.support.fusing import fused
from tests.support.models import Library
from tests.support.random_regions import assert_agree, random_region, run_stock


@pytest.mark.parametrize("seed", range(60))
def test_fused_nodes_agree_with_stock(device, seed):
    model, feeds = random_region(seed)
    assert_agree(model, Library(device).run(fused(model)[0], feeds), run_stock(model, feeds))


@pytest.mark.parametrize("seed", range(100, 140))
def test_a_fused_file_is_valid_and_runs_without_the_library(seed):
    model, feeds = random_region(seed)
    result, _ = fused(model, optimised=False)
    onnx.checker.check_model(result, full_check=True)
    assert {node.domain for function in result.functions for node in function.node} <= {""}
    assert_agree(model, run_stock(result, feeds), run_stock(model, feeds))
    assert result.SerializeToString() == fused(model, optimised=False)[0].SerializeToString()


def test_most_random_models_have_a_region():
    assert sum(bool(fused(random_region(seed)[0])[1]) for seed in range(20)) >= 15
