"""The public name of `open_recogniser`."""

from ..systems.recogniser import open_recogniser

__all__ = ["open_recogniser"]
