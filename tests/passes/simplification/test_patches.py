"""Convolutions whose windows tile the image, as matrix products."""

import numpy as np
import onnxruntime
import pytest

from ort_ops.passes.simplification import patches
from tests.support import models
from tests.support.fusing import fused, random_feeds, stock_nodes


def convolution(op_type, image, weight, attributes="", bias=True, dtype="float"):
    filters = weight[op_type == "ConvTranspose"]
    inputs = f"{dtype}[{image}] x, {dtype}{list(weight)} w" + f", {dtype}[{filters}] b" * bias
    strides = "" if "strides" in attributes else f"strides = {list(weight[2:])}"
    node = f"{op_type}<{', '.join(filter(None, [strides, attributes]))}>(x, w{', b' * bias})"
    return models.parse(f"g ({inputs}) => ({dtype}[{','.join('?' * len(weight))}] y) {{ y = {node} }}")


def session_of(model, device):
    """As in a session of ours, ONNX Runtime's optimiser does not run after fusion."""
    library = models.Library(device)
    library.options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return library.session(fused(model)[0])


@pytest.mark.parametrize("op_type", patches.OP_TYPES)
@pytest.mark.parametrize(
    ("image", "weight", "bias"),
    [
        ("N,3,8,12", (3, 3, 4, 4), True),
        ("N,5,H,W", (5, 5, 2, 3), False),
        ("N,C,W", (5, 5, 4), True),
        ("N,2,H,7,W", (2, 2, 2, 3, 1), True),
    ],
)
def test_the_product_agrees_with_the_convolution(device, op_type, image, weight, bias):
    weight = (7, *weight[1:]) if op_type == "Conv" else (weight[0], 7, *weight[2:])
    model = convolution(op_type, image, weight, bias=bias)
    rewritten, _ = fused(model)
    assert op_type not in stock_nodes(rewritten) and "FusedMatMul" in stock_nodes(rewritten)
    session = session_of(model, device)
    for batch, height, width in [(2, 4, 12), (1, 7, 5), (3, 2, 4)]:
        # Small whole numbers make every sum exact, in any order and in TF32.
        feeds = {name: np.rint(3 * x) for name, x in random_feeds(model, N=batch, C=5, H=height, W=width).items()}
        for got, wanted in zip(session.run(None, feeds), models.plain_session(model).run(None, feeds), strict=True):
            np.testing.assert_array_equal(got, wanted, strict=True)


@pytest.mark.parametrize(("op_type", "shape"), [("Conv", (0, 3, 2, 2)), ("ConvTranspose", (0, 3, 8, 8))])
def test_an_empty_batch(device, op_type, shape):
    model = convolution(op_type, "N,3,H,W", (3, 3, 2, 2))
    assert session_of(model, device).run(None, random_feeds(model, N=0, H=4, W=4))[0].shape == shape


@pytest.mark.parametrize("image", [(3, 1, 4), (3, 4, 1), (6, 4, 4), (6, 1, 4)])
def test_an_image_that_does_not_suit_the_weight_is_an_error(image):
    sizes = dict(zip("CHW", image, strict=True))
    model = convolution("Conv", "2,C,H,W", (3, 3, 2, 2))
    with pytest.raises(Exception, match=r"(?i)reshape"):
        session_of(model, "cpu").run(None, random_feeds(model, **sizes))


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("Conv", "strides = [1, 2]"),
        ("Conv", "pads = [0, 0, 1, 0]"),
        ("Conv", "dilations = [2, 1]"),
        ("Conv", "group = 2"),
        ("Conv", 'auto_pad = "SAME_UPPER"'),
        ("ConvTranspose", "output_padding = [1, 0]"),
        ("ConvTranspose", "output_shape = [9, 9]"),
    ],
)
def test_any_other_convolution_stays(op_type, attributes):
    assert stock_nodes(fused(convolution(op_type, "N,C,H,W", (4, 4, 2, 2), attributes))[0]) == [op_type]


def test_a_convolution_over_four_axes_stays():
    assert stock_nodes(fused(convolution("Conv", "N,3,2,2,2,2", (4, 3, 2, 2, 2, 2)))[0]) == ["Conv"]


def test_a_portable_file_keeps_its_convolution():
    assert stock_nodes(fused(convolution("Conv", "N,3,8,8", (4, 3, 2, 2)), portable=True)[0]) == ["Conv"]
