"""Every schedule compiles for every GPU generation that NVRTC 13 supports. It needs no GPU."""

import numpy as np

from ort_ops.cuda import compiler
from ort_ops.ops.fused import HOST_SLOTS
from ort_ops.plan.recording import record
from ort_ops.schedule.card import H100
from tests.soak import attention, schedules
from tests.support.kernels import words_of
from tests.support.products import product_of

ALL = (75, 80, 86, 87, 89, 90, 100, 103, 110, 120)


def _layer(rows):
    arrays = [np.empty(shape, np.float16) for shape in ((rows, 768), (768, 768))]
    return product_of(lambda r: arrays, lambda r, y: [r.Gelu(y)], weights=(HOST_SLOTS + 1,))


def _kernels(architecture):
    """Products and convolutions are planned for the card."""
    card = H100._replace(architecture=architecture)
    calls = [*schedules.calls(), _layer(32), _layer(8192)]
    return [kernel for op, *inputs in calls for kernel in record(op, words_of(op, inputs), card).kernels]


def one_of_each(architecture):
    """The source of one kernel of each schedule."""
    return list({name.rpartition("_")[0]: source for name, source in reversed(_kernels(architecture))}.values())


def every_kernel(architecture):
    return {kernel.source for kernel in _kernels(architecture)} | attention.kernels(architecture)


def check():
    images = [compiler.cubin(source, each) for each in ALL for source in every_kernel(each)]
    return f"{len(images)} kernels, of every schedule, compile for sm_{', sm_'.join(map(str, ALL))}"
