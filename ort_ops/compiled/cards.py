"""The cards that a folder has code for."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from ort_ops.cuda import driver, nvrtc
from ort_ops.errors import InvalidInput
from ort_ops.schedule.card import Card

_WITHOUT_A_GPU = ("sm_80", "sm_86", "sm_90")
# Of T4, A100, A10, Orin, L40S, H100, B200 and RTX 5090. A count only steers the choice among schedules.
_MULTIPROCESSORS = {75: 40, 80: 108, 86: 72, 87: 16, 89: 142, 90: 132, 100: 148, 120: 170}
_USUAL_MULTIPROCESSORS = 132
# A folder moves to cards with more memory than the one that it was compiled beside.
_MEMORY_BYTES = 512 << 30
# No later card has less shared memory, or lacks an instruction of this one.
_PLAINEST = 86


class Code(NamedTuple):
    """Plans for `card`, with kernels for `architecture`: cubins, or PTX that any later card can take."""

    card: Card
    architecture: int
    is_ptx: bool
    tuned_on: Card | None = None


def codes_for(names: Sequence[str] | None, tuned: bool = False) -> list[Code]:
    """In the order that the library tries them. By default they are for this machine's GPU, or for common ones."""
    local = None if driver.why_unusable() else driver.gpu(0).card
    if names is None:
        names = [f"sm_{local.architecture}"] if local else _WITHOUT_A_GPU
    if isinstance(names, str) or not names:
        raise InvalidInput(f"architectures is {names!r}. Give a list such as ['sm_80', 'sm_90'].")
    architectures = sorted(set(map(_architecture, names)), reverse=True)

    if tuned and not (local and local.architecture in architectures):
        raise InvalidInput(f"Tuning needs a GPU to compile for: {driver.why_unusable() or 'this one is left out.'}")

    def card(architecture: int) -> Card:
        count = _MULTIPROCESSORS.get(architecture, _USUAL_MULTIPROCESSORS)
        is_local = local and local.architecture == architecture
        return Card(architecture, local.multiprocessors if local and is_local else count, _MEMORY_BYTES)

    oldest = architectures[-1]
    portable = Code(card(oldest if oldest < 80 else _PLAINEST), oldest, True)
    timed = {local.architecture: local} if local and tuned else {}
    return [*(Code(card(each), each, False, timed.get(each)) for each in architectures), portable]


def _architecture(name: str) -> int:
    known = [each for each in nvrtc.architectures() if each >= driver.OLDEST_ARCHITECTURE]
    parts = re.fullmatch(r"sm_([0-9]{2,3})", name) if isinstance(name, str) else None
    if parts is None or int(parts[1]) not in known:
        raise InvalidInput(f"The architecture {name!r:.40} is not known. Use {', '.join(f'sm_{n}' for n in known)}.")
    return int(parts[1])
