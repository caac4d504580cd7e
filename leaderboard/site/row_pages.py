"""A page for each row, with the audio of its errors if asked."""

from functools import cache, partial
from itertools import chain

from ..._utils.files import digest
from ..comparison import rows
from ..comparison.board import Benchmark
from ..comparison.conditions import change_from
from ..comparison.ranking import Entry, Ranking
from ..record import layout, storage
from ..record.schema import attributed_splits
from ..record.summary import NUM_ERRORS
from . import details, row_facts
from .commands import command
from .excerpts import write_excerpt
from .heat_maps import shares
from .output import SiteFolder
from .rendering import code_digest, render

_DESCRIBING_FILES = (layout.RESULT_FILE, layout.AMENDMENTS_FILE, layout.ATTRIBUTION_FILE)
_DESCRIBING_FILES += (layout.WEIGHTS_FILE,)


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
        row_facts=row_facts,
        attributed_splits=attributed_splits,
        shares=shares,
        command=command(entry.row),
        excerpt=audio_folder and partial(write_excerpt, audio_folder),
        num_excerpts=NUM_ERRORS,
    )
