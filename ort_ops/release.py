"""Tells this code from any other: a version number does not, since an editable install keeps it."""

import hashlib
import os
import time

_IMPORTED_NS = time.time_ns()
_SUFFIXES = (".py", ".pyc", ".c", ".h", ".cu", ".cuh")


def stamp() -> tuple[str, int]:
    """For `has_stamp`, in another process."""
    return os.path.realpath(__file__), _IMPORTED_NS


def has_stamp(path: str, imported_ns: int) -> bool:
    """Whether this process runs the same code as the one that made the stamp."""
    return path == stamp()[0] and digest(imported_ns) is not None


def digest(imported_ns: int | None = None) -> str | None:
    """Of the package's source. None if a file has changed since the import: the code that runs is then unknown."""
    root, found = os.path.dirname(__file__), hashlib.sha256()
    for folder, folders, names in os.walk(root):
        folders[:] = sorted(set(folders) - {"__pycache__"})
        for name in sorted(name for name in names if name.endswith(_SUFFIXES)):
            with open(os.path.join(folder, name), "rb") as file:
                found.update(os.fsencode(f"{folder[len(root) :]}/{name}\0") + file.read())
                if os.fstat(file.fileno()).st_ctime_ns > (imported_ns or _IMPORTED_NS):
                    return None
    return found.hexdigest()
