"""Lhotse cuts: one file, or a folder with a file for each split. A supervision is a clip."""

import gzip
import json
import re
import zlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ... import UserError
from ..manifest.corpus import Listing
from . import pipes
from .common import Row, make_corpus, split_names

LAYOUT = "files named like cuts_train.jsonl.gz"
_SUFFIX = r"\.jsonl(\.gz)?$"


def fits(path: Path) -> bool:
    if path.is_dir():
        return bool(_cut_files(path))
    if not re.search(_SUFFIX, path.name):
        return False
    _, first_line = next(_lines(path), ("", b""))
    return re.search(rb'"type":\s*"\w*Cut"', first_line) is not None


def read(path: Path, files: Path) -> Listing:
    parts = {file: _part_name(file) for file in (_cut_files(path) if path.is_dir() else [path])}
    splits = split_names(set(parts.values()), path)
    rows: list[Row] = []
    excluded: Counter[str] = Counter()
    for file, part in parts.items():
        if part in splits:
            rows += [row | {"split": splits[part]} for row in _file_rows(file, excluded)]
        else:
            excluded["further files of training cuts"] += 1
    name = path.name if path.is_dir() else path.parent.name
    return make_corpus(name, rows, path, excluded=excluded)


def _cut_files(folder: Path) -> list[Path]:
    return sorted(f for f in folder.glob("*cuts*") if re.match(rf"[^.].*{_SUFFIX}", f.name))


def _part_name(file: Path) -> str:
    """`train` for `cuts_train`, `fleurs-de_cuts_train`, `train_cuts` and `cuts_train.000001`."""
    stem = re.sub(rf"(\.\d+)?{_SUFFIX}", "", file.name)
    before, _, after = stem.partition("cuts")
    return after.strip("._-") or before.strip("._-")


def _lines(file: Path) -> Iterator[tuple[str, bytes]]:
    try:
        with gzip.open(file) if file.suffix == ".gz" else file.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                if line.strip():
                    yield f"{file.name} line {number}", line
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"Cannot read {file} ({error}). Write or copy it again.") from error


def _file_rows(file: Path, excluded: Counter[str]) -> list[Row]:
    rows = []
    for origin, line in _lines(file):
        try:
            cut = json.loads(line)
            if reason := _exclusion_reason(cut):
                excluded[reason] += 1
            else:
                rows += _cut_rows(cut, origin)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise UserError(
                f"{origin} is not a Lhotse cut with its recording ({error!r}). "
                "Write the cuts again with CutSet.to_file."
            ) from error
    base = pipes.recipe_folder(file.parent, (row["path"] for row in rows))
    return [row | {"path": str(base / row["path"])} for row in rows]


def _exclusion_reason(cut: dict[str, Any]) -> str | None:
    if cut.get("type") in ("MixedCut", "PaddingCut"):
        return "mixed or padding cuts"
    if any(step["name"] != "Resample" for step in cut["recording"].get("transforms") or ()):
        return "cuts of perturbed recordings"
    return None if cut.get("supervisions") else "cuts with no supervision"


def _cut_rows(cut: dict[str, Any], origin: str) -> list[Row]:
    path, supervisions = _audio_path(cut, origin), cut["supervisions"]
    rows = []
    for supervision in supervisions:
        # A supervision's times start at its cut, and may reach outside it.
        start = max(0, supervision["start"])
        end = min(cut["duration"], supervision["start"] + supervision["duration"])
        rows.append(
            {
                "id": cut["id"] if len(supervisions) == 1 else f"{cut['id']}/{supervision['id']}",
                "path": path,
                "start": round(float(cut["start"] + start), 8),
                "end": round(float(cut["start"] + end), 8),
                "origin": origin,
            }
            | {name: supervision.get(name) for name in ("language", "speaker", "text", "gender")}
        )
    return rows


def _audio_path(cut: dict[str, Any], origin: str) -> str:
    channel = cut["channel"]
    channels = set(channel) if isinstance(channel, list) else {channel}
    source = next((s for s in cut["recording"]["sources"] if set(s["channels"]) == channels), None)
    if source is None:
        raise UserError(
            f"{origin}: the cut's channels are not those of one file, and lidbench reads whole "
            "files mixed to mono. Write the cuts' audio out with CutSet.save_audios."
        )
    if source["type"] == "file":
        return source["source"]
    found = pipes.command_input(source["source"]) if source["type"] == "command" else None
    if found and not (found.one_channel and pipes.has_several_channels(found.path)):
        return found.path
    raise UserError(
        f"{origin}: the audio is a '{source['type']}' source, not a file to be used as it is. "
        f"{pipes.NEXT_STEP} CutSet.save_audios does so."
    )
