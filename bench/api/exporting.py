"""A run as one ONNX file."""

from pathlib import Path
from typing import Any

from ... import UserError


def export(run: str | Path, out: str | Path, trust: bool = False, **keys: Any) -> dict[str, Any]:
    raise UserError("No kind of run can be exported yet. Use `lidbench predict`.")
