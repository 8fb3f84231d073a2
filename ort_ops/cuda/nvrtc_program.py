"""One compilation by NVRTC. As a script it serves another process, so it needs only the standard library."""

import ctypes
import marshal
import sys
from ctypes import byref, c_char_p, c_size_t, c_void_p


def load(paths: list[str]) -> ctypes.CDLL:
    """The last one is NVRTC."""
    return [ctypes.CDLL(path) for path in paths][-1]


def run(library: ctypes.CDLL, source: bytes, flags: list[bytes], kind: str) -> tuple[int, bytes]:
    """NVRTC's status, with the product of that kind, or else the log."""
    program = c_void_p()
    status = library.nvrtcCreateProgram(byref(program), source, b"kernel.cu", 0, None, None)
    try:
        status = status or library.nvrtcCompileProgram(program, len(flags), (c_char_p * len(flags))(*flags))
        name = "ProgramLog" if status else kind
        getattr(library, f"nvrtcGet{name}Size")(program, byref(size := c_size_t()))
        getattr(library, f"nvrtcGet{name}")(program, content := ctypes.create_string_buffer(size.value))
        return status, content.raw
    finally:
        library.nvrtcDestroyProgram(byref(program))


if __name__ == "__main__":
    marshal.dump(run(load(sys.argv[1:]), *marshal.load(sys.stdin.buffer)), sys.stdout.buffer)
