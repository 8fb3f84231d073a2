"""A small model on disk whose weights are external."""

import numpy as np
import onnx

from tests.support import models

WEIGHTS = np.arange(20_000, dtype=np.float32)
FEEDS = {"x": np.ones(10_000, np.float32)}
EXPECTED = [(WEIGHTS + 1).astype(np.int32), np.array([1, 0], np.int32)]


def write(folder, location="weights.bin"):
    """Returns the model's path. Stock ONNX Runtime has no kernel for its OneHot, so every rewrite changes it."""
    model = models.parse(
        """g (float[10000] x) => (int32[20000] y, int32[2] z) <int32[1] i = {0}, int32 d = {2}, int32[2] v = {0, 1}> {
            t = Tile(x, r) s = Add(t, w) y = Cast<to = 6>(s) h = OneHot(i, d, v) z = Squeeze(h)
        }"""
    )
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "weights.bin").open("wb") as data:
        for name, array in (("r", np.array([2])), ("w", WEIGHTS)):
            tensor = onnx.numpy_helper.from_array(array, name)
            onnx.external_data_helper.set_external_data(tensor, location, data.tell(), array.nbytes)
            data.write(tensor.raw_data)
            tensor.ClearField("raw_data")
            model.graph.initializer.append(tensor)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def write_as_hub_cache(folder):
    """As in a Hugging Face cache: both files are symbolic links into a folder of blobs."""
    write(folder / "blobs")
    snapshot = folder / "snapshots" / "main"
    snapshot.mkdir(parents=True)
    for name, blob in (("model.onnx", "1a"), ("weights.bin", "2b")):
        (folder / "blobs" / name).rename(folder / "blobs" / blob)
        (snapshot / name).symlink_to(f"../../blobs/{blob}")
    return snapshot / "model.onnx"
