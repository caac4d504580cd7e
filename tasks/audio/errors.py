"""What unusable audio leads to, and audio that may not be decoded here."""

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


class ReplacedError(AudioError):
    def __init__(self, path: str, fault: str = "it was replaced while it was in use") -> None:
        super().__init__(path, fault)

    def __str__(self) -> str:
        return f"{self.path} was replaced while it was in use. Repeat the command."


class DecodingLeft(Exception):
    """Files of so many bytes are yet to be indexed. With none, the audit or a detector is left."""

    def __init__(self, num_bytes: int) -> None:
        super().__init__(num_bytes)
        self.num_bytes = num_bytes


@contextmanager
def as_audio_error(path: str, library_error: type[Exception]) -> Iterator[None]:
    try:
        yield
    except library_error as error:
        reason = getattr(error, "error_string", None) or getattr(error, "strerror", error)
        raise AudioError(path, f"it cannot be decoded ({str(reason).rstrip('.')})") from error
