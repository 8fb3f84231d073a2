"""Builds Convolution operators with their inputs."""

import numpy as np

from ort_ops.ops.convolution import Convolution
from ort_ops.ops.fused import HOST_SLOTS
from tests.support.kernels import Region


def convolution_of(image, weight, epilogue=lambda r, sums: sums, strides=1, dilations=1, pads=0, **attributes):
    """The operator, followed by its inputs. `epilogue` adds steps to a `Region`. A number stands for every axis."""
    axes, region = image.ndim - 2, Region()
    fused, *inputs = region.build(epilogue(region, region._operand(np.empty(0))))
    lists = [
        np.broadcast_to(each, count).tolist() for each, count in [(strides, axes), (dilations, axes), (pads, 2 * axes)]
    ]
    return Convolution(fused.program, *lists, **attributes), image, weight, *inputs[HOST_SLOTS + 1 :]
