"""From a template and its values to a page."""

from functools import cache
from pathlib import Path
from typing import Any

import jinja2
import xxhash

from ... import __version__
from ..._utils.progress import duration
from ...tasks import metrics
from ...tasks.metrics import statistics
from ..comparison import naming, paths, rows
from . import charts, conditions, details, marks, tables, verdicts, wording
from .exports import overall_notes
from .shapes import MAX_ROWS

_HERE = Path(__file__).parent


def render(template: str, root: str = "", **values: Any) -> str:
    return wording.printable(_environment().get_template(template).render(root=root, **values))


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_HERE / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.policies["json.dumps_kwargs"] = {"ensure_ascii": False, "separators": (",", ":")}
    environment.filters |= {
        "duration": duration,
        "file_name": paths.file_name,
        "key_and_value": paths.key_and_value,
    }
    environment.globals.update(
        say=wording,
        verdicts=verdicts,
        marks=marks,
        tables=tables,
        overall_notes=overall_notes,
        charts=charts,
        conditions=conditions,
        max_rows=MAX_ROWS,
        heat_cells=details.heat_cells,
        rows=rows,
        metrics=metrics.METRICS,
        system_names=naming.system_names,
        min_groups=statistics.MIN_GROUPS,
        version=__version__,
    )
    return environment


@cache
def code_digest() -> str:
    """Changes with the code, the templates and the metrics, and so makes every page stale."""
    declared = Path(metrics.__file__).parent.glob("*.py")
    files = sorted([*_HERE.parent.rglob("*.py"), *_HERE.glob("templates/*"), *declared])
    return xxhash.xxh3_64_hexdigest(__version__.encode() + b"".join(f.read_bytes() for f in files))
