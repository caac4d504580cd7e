"""The error that every unusable audio file leads to."""

from collections.abc import Iterator
from contextlib import contextmanager

from ... import UserError


class AudioError(UserError):
    """A file cannot be used as audio."""

    def __init__(self, path: str, fault: str) -> None:
        super().__init__(path, fault)
        self.path, self.fault = path, fault

    def __str__(self) -> str:
        return f"{self.path}: {self.fault}. Replace the file or leave it out."


@contextmanager
def as_audio_error(path: str, library_error: type[Exception]) -> Iterator[None]:
    try:
        yield
    except library_error as error:
        reason = getattr(error, "error_string", None) or getattr(error, "strerror", error)
        raise AudioError(path, f"it cannot be decoded ({str(reason).rstrip('.')})") from error
