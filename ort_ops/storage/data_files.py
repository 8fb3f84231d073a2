"""Finds the file behind a location of external data. It needs no onnx."""

import os
from pathlib import Path

from ort_ops.errors import FileError
from ort_ops.storage.raw_proto import INLINE

LFS_POINTER = b"version https://git-lfs"


def find(location: str, needed_bytes: int, source: Path) -> Path:
    """The real file, checked to belong to the model at `source` and to be long enough."""
    if location == INLINE:
        return real if (real := source.resolve()).exists() else source  # As under /proc, for a file with no name.
    what = f"External data {location!r} of {str(source)!r}"
    file = Path(os.path.realpath(source.parent / location))
    # In a Hugging Face cache, the model and its data are links into one folder of blobs.
    homes = (source.parent.resolve(), source.resolve().parent)
    if os.path.isabs(location) or not any(file.is_relative_to(home) for home in homes):
        raise FileError(f"{what} lies outside the model's folder. Copy both into one folder, as real files (`cp -L`).")
    if not os.path.isfile(file):
        raise FileError(f"{what} is missing. Put it beside the model.")
    try:
        with file.open("rb") as data:
            head = data.read(len(LFS_POINTER))
    except OSError as error:
        raise FileError(f"{what} cannot be read: {error.strerror}.") from None
    if head == LFS_POINTER:
        raise FileError(f"{what} is a Git LFS pointer. Run `git lfs pull`.")
    if (size := file.stat().st_size) < needed_bytes:
        raise FileError(f"{what} is cut off: it has {size} bytes of {needed_bytes}. Download it again.")
    return file
