"""Classifiers of one vector per clip."""

from typing import Any

BACKENDS: dict[str, Any] = {}
