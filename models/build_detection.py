"""Builds detection.onnx: the post-processor of an anchor-free detector, up to but not including NMS.

The head gives 85 numbers for each of the 8,400 cells of a 640 x 640 image, at strides 8, 16 and 32: a box, an
objectness logit and 80 class logits. The model decodes the boxes, and keeps the cells that score over 0.5.
"""

from pathlib import Path

import numpy as np
import onnx

IMAGE_SIZE = 640
STRIDES = (8, 16, 32)

TEXT = """
<ir_version: 8, opset_import: ["" : 18], producer_name: "ort_ops examples">
detection (float[batch, 8400, 85] head)
    => (int64[hits, 2] image_and_cell, float[hits, 4] boxes, float[hits] scores, int32[hits] labels,
        float[80] hits_by_class)
    <int64[4] head_columns = {2, 2, 1, 80}, int64[2] cell_columns = {2, 1}, int64[2] once = {1, 1},
     int64[1] last_axis = {-1}, int64[1] first_axis = {0}, float half = {0.5}, float threshold = {0.5},
     int64 class_count = {80}, float[2] off_on = {0, 1}>
{
    ["head/split"] offset, log_size, object_logit, class_logits = Split <axis = 2> (head, head_columns)

    ["grid/cast"] cells = Cast <to = 1> (cell_table)
    ["grid/batch"] batch_size = Shape <end = 1> (head)
    ["grid/repeats"] repeats = Concat <axis = 0> (batch_size, once)
    ["grid/tile"] batch_cells = Tile (cells, repeats)
    ["grid/split"] corner, stride = Split <axis = 2> (batch_cells, cell_columns)

    ["box/shift"] centre_in_cells = Add (offset, corner)
    ["box/centre"] centre = Mul (centre_in_cells, stride)
    ["box/exp"] size_in_cells = Exp (log_size)
    ["box/size"] size = Mul (size_in_cells, stride)
    ["box/halve"] half_size = Mul (size, half)
    ["box/low"] top_left = Sub (centre, half_size)
    ["box/high"] bottom_right = Add (centre, half_size)
    ["box/concat"] all_boxes = Concat <axis = 2> (top_left, bottom_right)

    ["score/object"] objectness = Sigmoid (object_logit)
    ["score/classes"] class_scores = Sigmoid (class_logits)
    ["score/joint"] joint_scores = Mul (objectness, class_scores)
    ["score/best"] all_scores = ReduceMax <keepdims = 0> (joint_scores, last_axis)
    ["score/label"] all_labels = ArgMax <axis = 2, keepdims = 0> (class_logits)

    ["keep/mask"] kept = Greater (all_scores, threshold)
    ["keep/nonzero"] by_axis = NonZero (kept)
    ["keep/transpose"] image_and_cell = Transpose <perm = [1, 0]> (by_axis)
    ["keep/boxes"] boxes = GatherND (all_boxes, image_and_cell)
    ["keep/scores"] scores = GatherND (all_scores, image_and_cell)
    ["keep/labels"] wide_labels = GatherND (all_labels, image_and_cell)
    ["keep/cast"] labels = Cast <to = 6> (wide_labels)

    ["count/one_hot"] memberships = OneHot (wide_labels, class_count, off_on)
    ["count/sum"] hits_by_class = ReduceSum <keepdims = 0> (memberships, first_axis)
}
"""


def build() -> onnx.ModelProto:
    cells = [(x, y, s) for s in STRIDES for y in range(IMAGE_SIZE // s) for x in range(IMAGE_SIZE // s)]
    model = onnx.parser.parse_model(TEXT)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([cells], np.uint8), "cell_table"))
    onnx.checker.check_model(model, full_check=True)
    return model


if __name__ == "__main__":
    onnx.save(build(), Path(__file__).with_name("detection.onnx"))
