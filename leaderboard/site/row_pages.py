"""A page for each row, with the audio of its errors if asked."""

import io
import re
from functools import cache, partial
from itertools import chain

import soundfile

from ..._utils.files import digest
from ...tasks import audio
from ..comparison import rows
from ..comparison.board import Benchmark
from ..comparison.conditions import change_from
from ..comparison.ranking import Entry, Ranking
from ..record import layout, storage
from ..record.summary import Mistake
from . import details
from .output import SiteFolder
from .rendering import code_digest, render

_EXCERPT_SECONDS = 15
_DESCRIBING_FILES = (layout.RESULT_FILE, layout.AMENDMENTS_FILE, layout.ATTRIBUTION_FILE)


def write_row_pages(folder: SiteFolder, benchmark: Benchmark, embed_audio: bool) -> None:
    """A page holds no rank, so that a new run leaves the other rows' pages as they are."""
    placed = [(ranking, entry) for ranking in benchmark.all_rankings for entry in ranking.entries]
    for row, places in rows.grouped(placed, lambda place: place[1].row).items():
        runs = dict.fromkeys(chain(*row.trials, *row.scored.values()))
        found = (run.folder / name for run in runs for name in _DESCRIBING_FILES)
        files = [(path.stat().st_size, path.stat().st_mtime_ns) for path in found if path.exists()]
        shown = [
            (ranking.id, ranking.label, ranking.facts, entry.name) for ranking, entry in places
        ]
        stamp = None if embed_audio else digest([code_digest(), benchmark.title, shown, files])
        page = partial(_row_page, benchmark, places, folder if embed_audio else None)
        folder.write(f"rows/{row.id}.html", page, stamp)


def _row_page(
    benchmark: Benchmark, places: list[tuple[Ranking, Entry]], audio_folder: SiteFolder | None
) -> str:
    entry, metrics_of = places[0][1], cache(lambda folder: storage.read_result(folder)["metrics"])
    # A conditioned split is a line under its clean one, if the row has that.
    own = dict(places)
    under = {
        clean: [(r, own[r], change_from(own[clean], own[r], r.metric)) for r in alike if r in own]
        for clean, alike in benchmark.conditioned.items()
        if clean in own
    }
    listed = {ranking for lines in under.values() for ranking, *_ in lines}
    return render(
        "row.html",
        root="../",
        benchmark=benchmark,
        entry=entry,
        row=entry.row,
        places=[place for place in places if place[0] not in listed],
        under=under,
        split_details=partial(details.split_details, metrics_of=metrics_of),
        curve=details.curve(entry.row),
        command=details.command(entry.row),
        excerpt=audio_folder and partial(_write_excerpt, audio_folder),
    )


def _write_excerpt(folder: SiteFolder, mistake: Mistake) -> str | None:
    """The file's name in the site, or None if the audio that was scored is not at its path."""
    name = f"audio/{digest(mistake['audio_key'])}.mp3"
    if not (key := re.fullmatch(r"(.+):(\d+):(\d+)", mistake["audio_key"])):
        return None
    content, start, end = key.groups()

    def encode() -> bytes:
        if audio.inspect(mistake["path"]).content != content:
            raise audio.AudioError(mistake["path"], "it is not the audio that was scored")
        last = min(int(end), int(start) + _EXCERPT_SECONDS * audio.SAMPLE_RATE)
        encoded, wave = io.BytesIO(), audio.read(mistake["path"], int(start), last)
        soundfile.write(encoded, wave, audio.SAMPLE_RATE, format="MP3")
        return encoded.getvalue()

    try:
        folder.write(name, encode, stamp="whole")
    except audio.AudioError:
        return None
    return name
