class Error(Exception):
    """Any of tenweft's errors. By itself it means that the system refused: memory, a file, or a compiler that failed."""

    __module__ = "tenweft"


class InvalidError(Error, ValueError):
    """The program or its arguments are wrong."""

    __module__ = "tenweft"


class UnavailableError(Error, RuntimeError):
    """A device, or its compiler, is absent."""

    __module__ = "tenweft"
