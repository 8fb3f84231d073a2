"""Builds moe_router.onnx: the router of a mixture-of-experts layer, with seeded random weights.

Each token picks the best 2 of 8 experts. An expert takes tokens in order until it is full, at 1.25 times its fair
share. The model gives each token's gate for each expert, and the accepted tokens sorted by expert.
"""

from pathlib import Path

import numpy as np
import onnx

WIDTH = 256
EXPERTS = 8

TEXT = """
<ir_version: 8, opset_import: ["" : 18], producer_name: "ort_ops examples">
moe_router (float16[tokens, 256] hidden)
    => (float16[tokens, 8] gates, int64[accepted, 1] expert_of_row, float16[accepted, 256] rows, float[8] load)
    <int64[1] two = {2}, int64 expert_count = {8}, float[2] off_on = {0, 1}, int64[1] choice_axis = {1},
     int64[1] first_axis = {0}, int64 token_axis = {0}, float capacity_a_token = {0.3125}, int64[2] columns = {1, 1},
     int64[1] last_axis = {2}, int64[3] for_each_expert = {1, 1, 8}>
{
    ["route/widen"] wide = Cast <to = 1> (hidden)
    ["route/logits"] logits = MatMul (wide, router_weights)
    ["route/top"] best_logits, best_experts = TopK (logits, two)
    ["route/softmax"] weights = Softmax (best_logits)
    ["route/one_hot"] choices = OneHot (best_experts, expert_count, off_on)
    ["route/chosen"] chosen = ReduceSum <keepdims = 0> (choices, choice_axis)

    ["capacity/tokens"] token_count = Shape <end = 1> (hidden)
    ["capacity/cast"] token_count_float = Cast <to = 1> (token_count)
    ["capacity/scale"] share = Mul (token_count_float, capacity_a_token)
    ["capacity/ceil"] capacity = Ceil (share)
    ["capacity/queue"] place_in_queue = CumSum (chosen, token_axis)
    ["capacity/fits"] fits = LessOrEqual (place_in_queue, capacity)
    ["capacity/mask"] fits_float = Cast <to = 1> (fits)
    ["capacity/admit"] admitted = Mul (chosen, fits_float)
    ["capacity/load"] load = ReduceSum <keepdims = 0> (admitted, first_axis)

    ["gate/unsqueeze"] weight_column = Unsqueeze (weights, last_axis)
    ["gate/tile"] weight_rows = Tile (weight_column, for_each_expert)
    ["gate/place"] placed = Mul (weight_rows, choices)
    ["gate/merge"] merged = ReduceSum <keepdims = 0> (placed, choice_axis)
    ["gate/drop"] wide_gates = Mul (merged, admitted)
    ["gate/narrow"] gates = Cast <to = 10> (wide_gates)

    ["dispatch/by_expert"] by_expert = Transpose <perm = [1, 0]> (admitted)
    ["dispatch/nonzero"] by_axis = NonZero (by_expert)
    ["dispatch/transpose"] pairs = Transpose <perm = [1, 0]> (by_axis)
    ["dispatch/split"] expert_of_row, token_of_row = Split <axis = 1> (pairs, columns)
    ["dispatch/gather"] rows = GatherND (hidden, token_of_row)
}
"""


def build() -> onnx.ModelProto:
    weights = np.random.RandomState(0).normal(0, WIDTH**-0.5, (WIDTH, EXPERTS)).astype(np.float32)
    model = onnx.parser.parse_model(TEXT)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "router_weights"))
    onnx.checker.check_model(model, full_check=True)
    return model


if __name__ == "__main__":
    onnx.save(build(), Path(__file__).with_name("moe_router.onnx"))
