"""The exceptions that the package raises."""


class OrtOpsError(Exception):
    """Base of every error of this package. Its message names the cause and, where there is one, the remedy."""


class InvalidInput(OrtOpsError, ValueError):
    """An operator was given a value, shape, dtype or attribute that its definition refuses."""


class NeedsPython(InvalidInput):
    """An operator cannot be recorded once for all the sizes or values that it may be given."""


class Unavailable(OrtOpsError, RuntimeError):
    """Something that the call needs is missing from this machine: the bridge, a driver, CuPy or NVRTC."""


class DeviceError(OrtOpsError, RuntimeError):
    """A CUDA call failed."""


class InvalidModel(OrtOpsError, ValueError):
    """A model is damaged, invalid, or past a stated limit."""


class NewerFormat(InvalidModel):
    """A model was written by a later release, in a version of the domain that this one cannot read."""


class FileError(OrtOpsError, OSError):
    """A model or its external data cannot be read, or an output cannot be written."""


class CompileError(DeviceError):
    """A kernel could not be generated or compiled."""
