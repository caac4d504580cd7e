"""The static site: pages that open from disk, with their figures and exports."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from markupsafe import Markup

from ..._utils.files import digest
from ..comparison import rows
from ..comparison.board import Benchmark, Board, load_board
from ..comparison.ml_superb import suites
from ..comparison.overall import overall
from . import charts, conditions, corpora, curves
from .exports import baselines, export_files, overall_fields, ranked_rows
from .output import SiteFolder, site_folder
from .pairs import write_pair_pages
from .rendering import code_digest, render
from .row_pages import write_row_pages

_HERE = Path(__file__).parent
# Beyond this, tasks move to pages of their own and the first page shows the top of each.
_INDEX_BUDGET_BYTES = 2_000_000


@dataclass(frozen=True)
class Site:
    page: Path
    skipped: list[str]
    """A message for each damaged run."""
    rows: list[dict[str, Any]]
    """See `exports.ranked_rows`."""
    ml_superb: list[dict[str, Any]]
    """See `ml_superb.Suite`."""
    baselines: list[dict[str, Any]]
    """See `exports.baselines`."""
    overall: dict[str, Any]
    """See `exports.overall_fields`."""
    digests: dict[str, list[dict[str, Any]]]
    """The tables of `conditions` and `across_corpora`, and the lines of `curves`."""
    new_voices_first: list[str]
    """The ids of the clean rankings, with each task's in the order of its cards."""

    @property
    def document(self) -> dict[str, Any]:
        """What `--json` holds of the site."""
        tables = {"rankings": self.rows, "baselines": self.baselines, "ml_superb": self.ml_superb}
        tables |= {"new_voices_first": self.new_voices_first}
        return {"leaderboard": str(self.page), **tables, **self.overall, **self.digests}


class _View(NamedTuple):
    """What a benchmark's section shows beside its rankings."""

    corpora: dict[str, Any] | None
    conditions: list[dict[str, Any]]
    figures: dict[str, list[tuple[charts.Chart, str, Markup]]]
    """By part: each chart, with its file's name and its drawing."""


def build_site(folders: Sequence[Path], out: Path, embed_audio: bool = False) -> Site:
    """Rank the runs under `folders` and bring the site in `out` up to date."""
    board = load_board(folders)
    score, ranked = overall(board), ranked_rows(board)
    across = {each: corpora.corpora_table(each) for each in board.benchmarks}
    under = {each: conditions.condition_tables(each) for each in board.benchmarks}
    digests = {
        "conditions": list(chain(*under.values())),
        "across_corpora": list(filter(None, across.values())),
        "curves": curves.curve_records(board),
    }
    exports = export_files(board, ranked, score, digests)
    with site_folder(out) as folder:
        folder.refuse_foreign(["index.html", "published.html", *exports])
        for name, text in exports.items():
            folder.write(name, partial(str, text))
        published = yaml.safe_load((_HERE / "published.yaml").read_text(encoding="utf-8"))
        folder.write("published.html", partial(render, "published.html", sources=published))
        write_pair_pages(folder, board)
        views, with_downloads = {}, partial(render, exports=list(exports))
        for benchmark in board.benchmarks:
            write_row_pages(folder, benchmark, embed_audio)
            for ranking in chain(*benchmark.conditioned.values()):
                page = partial(with_downloads, "ranking.html", benchmark=benchmark, ranking=ranking)
                folder.write(f"ranking-{ranking.id}.html", page)
            figures = rows.grouped(_write_figures(folder, benchmark, board), lambda f: f[0].part)
            views[benchmark] = _View(across[benchmark], under[benchmark], figures)

        ml_superb = list(map(asdict, suites(board, published)))
        index = partial(with_downloads, "index.html", board=board, suites=ml_superb)
        index = partial(index, **overall_fields(score))
        text = index(views=views, in_full=True)
        if len(text.encode()) > _INDEX_BUDGET_BYTES:
            text = index(views=views, in_full=False)
            for benchmark, view in views.items():
                page = partial(with_downloads, "task.html", benchmark=benchmark, view=view)
                folder.write(f"task-{benchmark.id}.html", page)
        page = folder.write("index.html", partial(str, text))
    skipped = list(board.skipped.values())
    tables = ranked, ml_superb, baselines(board), overall_fields(score), digests
    order = [ranking.id for each in board.benchmarks for ranking in each.new_voices_first]
    return Site(page.absolute(), skipped, *tables, order)


def _write_figures(
    folder: SiteFolder, benchmark: Benchmark, board: Board
) -> list[tuple[charts.Chart, str, Markup]]:
    """Each chart of the benchmark's section, with its file's name and its drawing."""
    from . import drawing  # Importing matplotlib takes most of a second.

    def write(name: str, chart: charts.Chart) -> Path:
        return folder.write(
            name, partial(drawing.draw, chart), digest([code_digest(), asdict(chart)])
        )

    for ranking in benchmark.rankings:
        write(f"figures/{ranking.id}.svg", charts.ranking_chart(benchmark, ranking))
    figures = []
    for chart in charts.benchmark_charts(benchmark, board):
        name = f"figures/{benchmark.id}-{chart.name}.svg"
        svg = write(name, chart).read_text(encoding="utf-8")
        figures.append((chart, name, Markup(drawing.themed(svg))))
    return figures
