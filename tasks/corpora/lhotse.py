"""Lhotse cuts, or recordings with supervisions, for one split or more. A supervision is a clip."""

import functools
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import soundfile

from ... import UserError
from ..._utils.files import atomic, digest
from ..._utils.wording import some
from .. import audio
from ..audio.paths import file_of
from ..manifest.corpus import Listing
from ..manifest.roles import find_roles
from ..manifest.spelling import split_in_name
from . import pipes
from .common import Row, file_stamp, make_listing, split_names
from .lhotse_files import Manifest, Record, manifest_at, manifests_in, records

LAYOUT = "files named like cuts_train.jsonl.gz, or recordings_train and supervisions_train"
_LABELS = ("language", "speaker", "text", "gender", "source", "split")


def fits(path: Path) -> bool:
    return bool(manifests_in(path) if path.is_dir() else manifest_at(path))


def read(path: Path, files: Path) -> Listing:
    folder = path if path.is_dir() else path.parent
    found = manifests_in(folder)
    chosen, unread = _choose(found, None if path.is_dir() else manifest_at(path))
    if not chosen:
        raise UserError(
            f"{path} has Lhotse recordings, but no supervisions or cuts to give their languages. "
            "Put those beside them."
        )
    splits = split_names({manifest.part for manifest in chosen}, path)
    rows: list[Row] = []
    excluded: Counter[str] = Counter()
    for manifest in chosen:
        if manifest.part not in splits:
            excluded[f"further files of training {manifest.kind}"] += 1
            continue
        cuts = records(manifest.file)
        if manifest.kind == "supervisions":
            cuts = _as_cuts(manifest, found, excluded)
        own = _rows(cuts, manifest.file.parent, files, excluded)
        rows += [row | {"split": splits[manifest.part] or row.get("split")} for row in own]
    names = [manifest.file.name for manifest in unread]
    notes = [f"The cuts were read, and not {some(names)} beside them."] if names else []
    return make_listing(folder.name, rows, path, excluded=excluded, notes=notes)


def _choose(found: list[Manifest], named: Manifest | None) -> tuple[list[Manifest], list[Manifest]]:
    """What to read, and the supervisions that are passed over because cuts stand for them."""
    supervisions = [manifest for manifest in found if manifest.kind == "supervisions"]
    if named:
        own = [manifest for manifest in supervisions if manifest.stem == named.stem]
        return own if named.kind == "recordings" else [named], []
    cuts = [manifest for manifest in found if manifest.kind == "cuts"]
    has_splits = any(split_in_name(manifest.part) for manifest in cuts)

    def stands_for(cut: Manifest, other: Manifest) -> bool:
        is_of_split = not has_splits or split_in_name(other.part) in (split_in_name(cut.part), None)
        return is_of_split and (cut.words <= other.words or other.words <= cut.words)

    unread = [m for m in supervisions if any(stands_for(cut, m) for cut in cuts)]
    return cuts + [manifest for manifest in supervisions if manifest not in unread], unread


@contextmanager
def _expecting(what: str, origin: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, OverflowError, LookupError, TypeError, AttributeError) as error:
        raise UserError(
            f"{origin} is not a Lhotse {what} ({error!r}). Write the file again with to_file."
        ) from error


def _as_cuts(
    supervisions: Manifest, found: list[Manifest], excluded: Counter[str]
) -> Iterator[tuple[str, Record]]:
    """Each supervision in a cut of its whole recording."""
    listing = [manifest for manifest in found if manifest.kind == "recordings"]
    own = [manifest for manifest in listing if manifest.stem == supervisions.stem]
    recordings, used = {}, set()
    for origin, recording in (item for m in own or listing for item in records(m.file)):
        with _expecting("recording", origin):
            if recordings.setdefault(recording["id"], recording) != recording:
                raise UserError(f"{origin} repeats the id '{recording['id']}'. Rename one.")
    for origin, supervision in records(supervisions.file):
        with _expecting("supervision", origin):
            if (recording := recordings.get(supervision["recording_id"])) is None:
                raise UserError(
                    f"{origin}: no recordings file beside it has '{supervision['recording_id']}'. "
                    "Put that file there, or write cuts and name those."
                )
            used.add(recording["id"])
            _times(supervision)
            cut = {"id": supervision["id"], "start": 0, "duration": recording["duration"]}
        yield origin, cut | {"recording": recording, "supervisions": [supervision]}
    excluded["recordings with no supervision"] += len(recordings) - len(used) if own else 0


def _rows(
    cuts: Iterator[tuple[str, Record]], folder: Path, files: Path, excluded: Counter[str]
) -> list[Row]:
    rows = []
    for origin, cut in cuts:
        with _expecting("cut with its recording", origin):
            if reason := _exclusion_reason(cut):
                excluded[reason] += 1
            else:
                rows += _cut_rows(cut, origin)
    base = pipes.recipe_folder(folder, (row["path"][0] for row in rows))
    path_of = functools.cache(lambda paths: _one_file([str(base / p) for p in paths], files))
    return [row | {"path": path_of(row["path"])} for row in rows]


def _exclusion_reason(cut: Record) -> str | None:
    if cut.get("type") in ("MixedCut", "PaddingCut"):
        return "mixed or padding cuts"
    if any(step["name"] != "Resample" for step in cut["recording"].get("transforms") or ()):
        return "cuts of perturbed recordings"
    is_labelled = cut.get("supervisions") or _labels(cut, cut["recording"])["language"]
    return None if is_labelled else "cuts with no supervision"


def _cut_rows(cut: Record, origin: str) -> list[Row]:
    supervisions = cut.get("supervisions") or [{"start": 0, "duration": cut["duration"]}]
    rows, (cut_start, cut_seconds) = [], _times(cut)
    for supervision in supervisions:
        # A supervision's times start at its cut, and may reach outside it.
        first, seconds = _times(supervision)
        start, end = max(0, first), min(cut_seconds, first + seconds)
        own, all_channels = _channels(supervision), _channels(cut)
        rows.append(
            {
                "id": cut["id"] if len(supervisions) == 1 else f"{cut['id']}/{supervision['id']}",
                "path": _paths(cut["recording"], own & all_channels or own or all_channels, origin),
                "start": round(cut_start + start, 8),
                "end": round(cut_start + end, 8),
                "origin": origin,
            }
            | _labels(supervision, cut, cut["recording"])
        )
    return rows


def _times(holder: Record) -> tuple[float, float]:
    start, seconds = float(holder["start"]), float(holder["duration"])
    if not math.isfinite(start + seconds):
        raise ValueError(f"start {start}, duration {seconds}")
    return start, seconds


def _labels(*holders: Record) -> Row:
    """The standard fields and the plain `custom` ones, each from the first holder that has it."""
    labels: Row = dict.fromkeys(_LABELS[:4])
    for holder in holders:
        standard = ((name, holder.get(name)) for name in _LABELS[:4])
        for name, value in (*standard, *(holder.get("custom") or {}).items()):
            is_number = isinstance(value, int | float) and math.isfinite(value)
            if is_number or (isinstance(value, str) and value):
                role = _role(name)
                is_free = role in _LABELS and labels.get(role) is None
                column = role if role and is_free else f"{name}_" if role else name
                if labels.get(column) is None:
                    labels[column] = str(value)
    return labels


@functools.cache
def _role(name: str) -> str | None:
    return name if name == "origin" else next(iter(find_roles([name], {})), None)


def _channels(holder: Record) -> set[int]:
    channel = holder.get("channel")
    return set(channel if isinstance(channel, list) else [] if channel is None else [channel])


def _paths(recording: Record, channels: set[int], origin: str) -> tuple[str, ...]:
    """The files, or channels of files, that hold these channels. No channels means all."""
    channels = channels or {n for source in recording["sources"] for n in source["channels"]}
    paths, missing = [], set(channels)
    for source in recording["sources"]:
        held = source["channels"]
        wanted = [n for n, channel in enumerate(held) if channel in channels]
        missing -= set(held)
        if wanted and (len(held) == 1 or set(held) == channels):
            paths.append(_source_path(source, origin))
        else:
            paths += [audio.with_channel(_source_path(source, origin), n) for n in wanted]
    if missing or not paths:
        raise UserError(
            f"{origin}: the recording lacks the channels {sorted(missing)}. Correct its 'channel'."
        )
    return tuple(paths)


def _source_path(source: Record, origin: str) -> str:
    if source["type"] == "file":
        return str(source["source"])
    if source["type"] == "command" and (found := pipes.command_input(source["source"])):
        return audio.with_channel(found.path, found.side - 1) if found.side else found.path
    raise UserError(
        f"{origin}: the audio is a '{source['type']}' source, not a file to be used as it is. "
        f"{pipes.NEXT_STEP} CutSet.save_audios does so."
    )


def _one_file(paths: list[str], files: Path) -> str:
    """The only path, or else a file that holds the mean of them all."""
    if len(paths) == 1:
        return paths[0]
    stamps = [file_stamp(Path(file_of(path))) for path in paths]
    mix = files / "lhotse" / f"{digest([paths, stamps])}.flac"
    if not mix.exists():
        total = np.zeros(0, np.float32)
        for wave in map(audio.read, paths):
            total = np.pad(total, (0, max(0, len(wave) - len(total))))
            total[: len(wave)] += wave / len(paths)
        with atomic(mix) as scratch:
            soundfile.write(scratch, total.clip(-1, 1), audio.SAMPLE_RATE, "PCM_24", format="FLAC")
    return str(mix)
