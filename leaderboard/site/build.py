"""The static site: pages that open from disk, with their figures and exports."""

import io
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import jinja2
import soundfile
import xxhash
import yaml
from markupsafe import Markup, escape

from ... import __version__
from ..._utils.files import digest
from ..._utils.progress import duration
from ...tasks import audio
from ...tasks.metrics import statistics
from ..ranking import naming, rows
from ..ranking.board import Board, Contest, Entry, Ranking, load_board
from ..ranking.ml_superb import suites
from ..ranking.overall import overall
from ..ranking.privacy import without_folders
from ..record import layout
from ..record.summary import Mistake
from . import charts, details, wording
from .exports import export_files, ranked_rows
from .output import SiteFolder, site_folder

_HERE = Path(__file__).parent
# Beyond this, tasks move to pages of their own and the first page shows the top of each.
_INDEX_BUDGET_BYTES = 2_000_000
_EXCERPT_SECONDS = 15


@dataclass(frozen=True)
class Site:
    page: Path
    skipped: list[str]
    """A message for each damaged run."""
    rows: list[dict[str, Any]]
    """See `exports.ranked_rows`."""
    ml_superb: list[dict[str, Any]]
    """See `ml_superb.Suite`."""


def build_site(folders: Sequence[Path], out: Path, embed_audio: bool = False) -> Site:
    """Rank the runs under `folders` and bring the site in `out` up to date."""
    board = load_board(folders)
    score = overall(board)
    exports = export_files(board, score)
    with site_folder(out) as folder:
        folder.refuse_foreign(["index.html", "published.html", *exports])
        for name, text in exports.items():
            folder.write(name, partial(str, text))
        published = yaml.safe_load((_HERE / "published.yaml").read_text(encoding="utf-8"))
        folder.write("published.html", partial(_render, "published.html", sources=published))
        for contest in board.contests:
            _write_row_pages(folder, contest, embed_audio)
        figures = {contest: _write_figures(folder, contest, board) for contest in board.contests}

        ml_superb = list(map(asdict, suites(board, published)))
        index = partial(_render, "index.html", board=board, overall=score, exports=list(exports))
        index = partial(index, suites=ml_superb)
        text = index(figures=figures, in_full=True)
        if len(text.encode()) > _INDEX_BUDGET_BYTES:
            text = index(figures=figures, in_full=False)
            for contest in board.contests:
                page = partial(_render, "task.html", contest=contest, figures=figures[contest])
                folder.write(f"task-{contest.id}.html", page)
        page = folder.write("index.html", partial(str, text))
    return Site(page.absolute(), list(board.skipped.values()), ranked_rows(board), ml_superb)


def _write_figures(
    folder: SiteFolder, contest: Contest, board: Board
) -> list[tuple[charts.Chart, str, Markup]]:
    """Each chart of the contest's section, with its file's name and its drawing."""
    from . import drawing  # Importing matplotlib takes most of a second.

    def write(name: str, chart: charts.Chart) -> Path:
        return folder.write(name, partial(drawing.draw, chart), digest([_code(), asdict(chart)]))

    for ranking in contest.rankings:
        write(f"figures/{ranking.id}.svg", charts.ranking_chart(contest, ranking))
    figures = []
    for chart in charts.contest_charts(contest, board):
        name = f"figures/{contest.id}-{chart.name}.svg"
        svg = write(name, chart).read_text(encoding="utf-8")
        figures.append((chart, name, Markup(drawing.themed(svg))))
    return figures


def _write_row_pages(folder: SiteFolder, contest: Contest, embed_audio: bool) -> None:
    """A page holds no rank, so that a new run leaves the other rows' pages as they are."""
    placed = [(ranking, entry) for ranking in contest.rankings for entry in ranking.entries]
    for row, places in rows.grouped(placed, lambda place: place[1].row).items():
        files = [
            (path.stat().st_size, path.stat().st_mtime_ns)
            for trial in row.trials
            for run in trial
            for path in (run.folder / layout.RESULT_FILE, run.folder / layout.ATTRIBUTION_FILE)
            if path.exists()
        ]
        shown = [(ranking.id, ranking.facts, entry.name) for ranking, entry in places]
        stamp = None if embed_audio else digest([_code(), contest.title, shown, files])
        page = partial(_row_page, contest, places, folder if embed_audio else None)
        folder.write(f"rows/{row.id}.html", page, stamp)


def _row_page(
    contest: Contest, places: list[tuple[Ranking, Entry]], audio_folder: SiteFolder | None
) -> str:
    entry = places[0][1]
    return _render(
        "row.html",
        root="../",
        contest=contest,
        entry=entry,
        row=entry.row,
        places=places,
        details=details.split_details(entry.row),
        curve=details.curve(entry.row),
        command=escape(details.command(entry.row)),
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


def _render(template: str, root: str = "", **values: Any) -> str:
    return _environment().get_template(template).render(root=root, **values)


def _public(value: Any) -> Any:
    """Applied to all that a template prints. Markup has been through it, or is our own."""
    is_text = isinstance(value, str | list | dict) and not isinstance(value, Markup)
    return without_folders(str(value)) if is_text else value


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_HERE / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
        finalize=_public,
    )
    environment.filters |= {"public": without_folders, "duration": duration}
    environment.globals.update(
        say=wording,
        charts=charts,
        heat_cells=details.heat_cells,
        rows=rows,
        system_names=naming.system_names,
        alpha=statistics.ALPHA,
        version=__version__,
    )
    return environment


@cache
def _code() -> str:
    """Changes with the code and templates, and so makes every page stale."""
    files = sorted([*_HERE.parent.rglob("*.py"), *_HERE.glob("templates/*")])
    return xxhash.xxh3_64_hexdigest(__version__.encode() + b"".join(f.read_bytes() for f in files))
