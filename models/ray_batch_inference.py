"""Batch inference on Ray Data, with a model that holds our operators and a user's. Needs `pip install "ray[data]"`.

Run it as `python models/ray_batch_inference.py [cpu|cuda]`. It starts a local cluster, unless RAY_ADDRESS names one.
"""

import sys

import numpy as np
import ray

import ort_ops

CLASSES = 4
ROWS = 1000


@ort_ops.custom_op("examples::Bucket", outputs=lambda x: [(x.shape, "int64")])
def bucket(x, out, *, edges: list[float]):
    out[...] = sum(x >= edge for edge in edges)


class Predictor:
    """Ray makes one in each worker. A session cannot be pickled, so it is sent the model's bytes."""

    def __init__(self, model, operators, device):
        # Unpickling `operators` has defined them in this process.
        self.session = ort_ops.InferenceSession(model, providers=[f"{device.upper()}ExecutionProvider"])

    def __call__(self, batch):
        (features,) = self.session.run(None, {"score": batch["score"]})
        return {**batch, "features": features}


def main(device="cpu"):
    g = ort_ops.GraphBuilder()
    buckets = g.op(bucket, g.input("score", "float32", ("rows",)), edges=[0.25, 0.5, 0.75])
    model = g.build({"features": g.one_hot(buckets, CLASSES)}).SerializeToString()

    ray.init(include_dashboard=False)
    rows = ray.data.range(ROWS).map_batches(lambda batch: {"score": (batch["id"] / ROWS).astype(np.float32)})
    results = rows.map_batches(
        Predictor,
        fn_constructor_args=(model, [bucket], device),
        batch_size=128,
        compute=ray.data.ActorPoolStrategy(size=2),
        num_cpus=0.25,
        num_gpus=0.5 if device == "cuda" else 0,
    ).take_batch(ROWS)

    expected = np.eye(CLASSES, dtype=np.float32)[(results["score"] * CLASSES).astype(int)]
    np.testing.assert_array_equal(results["features"], expected, strict=True)
    print(f"{len(expected)} rows match their reference on {device}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
