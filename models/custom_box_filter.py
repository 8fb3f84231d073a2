"""Keeps the detection boxes that are confident and large enough. How many there are depends on the data.

Run it as `python models/custom_box_filter.py [cpu|cuda]`.
"""

import sys

import numpy as np

import ort_ops


@ort_ops.custom_op(
    "examples::FilterBoxes", outputs=lambda boxes, scores: [((None, 4), boxes.dtype), ((None,), "int64")]
)
def filter_boxes(boxes, scores, kept_boxes, kept_indices, *, min_score: float = 0.5, min_side: float = 0.0):
    """The same lines serve NumPy and CuPy. On a GPU, `where_index` waits for ORT's stream to learn the count."""
    sides = boxes[:, 2:] - boxes[:, :2]
    indices = ort_ops.where_index((scores >= min_score) & (sides[:, 0] >= min_side) & (sides[:, 1] >= min_side))[:, 0]
    kept_boxes((len(indices), 4))[...] = boxes[indices]
    kept_indices((len(indices),))[...] = indices


def main(device="cpu"):
    g = ort_ops.GraphBuilder()
    boxes, logits = g.input("boxes", "float32", ("n", 4)), g.input("logits", "float32", ("n",))
    scores = g.op("Sigmoid", logits)
    kept, indices = g.op(filter_boxes, boxes, scores, min_side=8)
    model = g.build({"kept": kept, "kept_logits": g.op("Gather", logits, indices)})
    session = ort_ops.InferenceSession(model.SerializeToString(), providers=[f"{device.upper()}ExecutionProvider"])

    rng = np.random.default_rng(0)
    for count, bias in ((1000, 0), (77, 2), (50, -100), (0, 0)):
        corners = rng.integers(0, 600, (count, 2))
        given = np.hstack([corners, corners + rng.integers(1, 40, (count, 2))]).astype(np.float32)
        given_logits = (rng.integers(-5, 5, count) + bias + 0.5).astype(np.float32)
        found, found_logits = session.run(None, {"boxes": given, "logits": given_logits})

        wanted = [n for n, (a, b, c, d) in enumerate(given) if given_logits[n] > 0 and min(c - a, d - b) >= 8]
        np.testing.assert_array_equal(found, given[wanted], strict=True)
        np.testing.assert_array_equal(found_logits, given_logits[wanted], strict=True)
        ort_ops.check_op(filter_boxes, [given, given_logits], {"min_side": 8}, devices=[device])
    print(f"FilterBoxes matches its reference on {device}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
