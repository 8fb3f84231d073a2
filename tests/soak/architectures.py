"""Every schedule compiles for every GPU generation that NVRTC 13 supports. It needs no GPU."""

from ort_ops.cuda import compiler
from tests.soak import attention, schedules
from tests.support.kernels import sources

ALL = (75, 80, 86, 87, 89, 90, 100, 103, 110, 120)


def one_of_each():
    """The source of one kernel of each schedule."""
    kernels = (each for call in reversed(schedules.calls()) for each in sources(*call).items())
    return list({name.rpartition("_")[0]: source for name, source in kernels}.values())


def every_kernel():
    return {source for call in schedules.calls() for source in sources(*call).values()}


def check():
    kernels = every_kernel()
    for architecture in ALL:
        for source in kernels | attention.kernels(architecture):
            compiler.cubin(source, architecture)
    return f"{len(kernels)} kernels of every schedule, and attention, compile for sm_{', sm_'.join(map(str, ALL))}"
