"""The cells of one upstream, carried out in this process: extract once, train, score, record."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import numpy as np

from ..._utils.errors import RunError
from ..._utils.files import write_json
from ..._utils.locks import waiting_lock
from ..._utils.progress import copied_to, progress, say
from ...leaderboard.record.layout import ATTRIBUTION_FILE
from ...leaderboard.record.storage import num_outputs
from ...tasks.audio import SAMPLE_RATE
from ...tasks.protocol.task_data import DataSpec, TaskData, prepare
from ...upstreams.sources import Located, locate
from ...upstreams.upstream import Upstream
from ..features.cache import FeatureCache
from ..features.feeds import Feed, LiveFeed
from ..features.planning import Demand, claim_stores, fill_stores, open_feed
from ..features.space import Pin
from ..features.store import Store
from ..heads.downstream import state_indices
from ..objectives.classification import objective_of
from ..runs.cell import Cell
from ..runs.results import write_results
from ..runs.variants import reopen_outdated, variant
from ..training import ranks
from ..training.fitting import fit_backend, fit_head, fit_transforms
from ..training.learner import Learner
from ..training.loop import train
from ..training.scoring import score


@dataclass
class _Session:
    """A loaded upstream, and the outcome of each cell so far."""

    upstream: Upstream
    datas: dict[DataSpec, TaskData]
    errors: dict[Cell, Exception] = field(default_factory=dict)
    unreported_audio_seconds: dict[TaskData, float] = field(default_factory=dict)


def carry_out(
    cells: Sequence[Cell],
    peers: Sequence[Cell],
    pin: Pin | None = None,
    located: Located | None = None,
    datas: dict[DataSpec, TaskData] | None = None,
) -> dict[Cell, Exception]:
    """Finish `cells` and return the errors of those that failed.

    `peers` are all the cells whose features are extracted together, `cells` among them. `located`
    and `datas` spare a caller that has them the second look.
    """
    errors: dict[Cell, Exception] = {}
    first = peers[0]
    with _isolated(cells or peers, errors), ExitStack() as stack:
        device = ranks.choose_device(first.config.device)
        ranks.join(device)
        if ranks.index() == 0:
            stack.enter_context(copied_to(lambda line: _log(cells or peers, line)))
        with _running(cells or peers):
            located = located or locate(first.card)
            _check_unchanged(first.card.name, located.fingerprint, first.upstream_fingerprint)
            if first.config.scores_lyrics:
                _score_lyrics(first, datas or {})
                return errors
            upstream = Upstream(located, first.config.precision, str(device))
            say(_describe(upstream))
            reopen_outdated(cells if ranks.count() == 1 else [], upstream)
            session = _Session(upstream, dict(datas or {}), errors)
            demands = _demands(session, [peer for peer in peers if not peer.is_done])
            limits = first.config.cache_dir, first.config.cache.max_gb
            cache = stack.enter_context(FeatureCache(*limits, upstream, pin))
            stores = claim_stores(cache, list(demands.values()))
            session.unreported_audio_seconds = fill_stores(upstream, list(demands.values()), stores)
        store_of = dict(zip(demands, stores, strict=True))
        for group in _groups([cell for cell in cells if cell in demands], store_of):
            with _isolated(group, errors), _running(group):
                feed = open_feed(upstream, [demands[cell] for cell in group], store_of[group[0]])
                _finish(session, group, feed)
    return errors


def _score_lyrics(cell: Cell, datas: dict[DataSpec, TaskData]) -> None:
    from ..systems.lyrics import score_songs  # its libraries are slow to import

    spec = cell.config.data_spec
    data = datas.get(spec) or prepare(spec, cell.config.cache_dir)
    _check_unchanged(cell.config.data, data.facts["fingerprint"], cell.data_fingerprint)
    if not cell.is_done:
        score_songs(cell, data)
    cell.slot.record("done", reason=None)


def _describe(upstream: Upstream) -> str:
    shape = f"{upstream.num_states} state(s) of width {upstream.width}"
    error = ""
    if upstream.precision_error is not None:
        tried = "int8" if upstream.precision == "int8" else "bf16"
        error = f" ({tried} error {upstream.precision_error:.3f})"
    alone = ", one clip at a time as it depends on batch mates" if upstream.one_at_a_time else ""
    return f"{upstream.name}: {shape}, {upstream.precision}{error} on {upstream.device}{alone}."


def _check_unchanged(name: str, fingerprint: str, planned: str) -> None:
    if fingerprint != planned:
        raise RunError(f"{name} has changed since the sweep was planned. Start the sweep again.")


def _demands(session: _Session, cells: Sequence[Cell]) -> dict[Cell, Demand]:
    demands = {}
    for cell in cells:
        with _isolated([cell], session.errors):
            config, spec = cell.config, cell.config.data_spec
            if spec not in session.datas:
                session.datas[spec] = prepare(spec, config.cache_dir)
            data = session.datas[spec]
            _check_unchanged(config.data, data.facts["fingerprint"], cell.data_fingerprint)
            indices = state_indices(config.layers, session.upstream)
            demands[cell] = Demand(config, cell.head.pools_first, indices, data)
    return demands


def _groups(cells: Sequence[Cell], store_of: dict[Cell, Store | None]) -> list[list[Cell]]:
    """Cells that train from one stream. Stored frames are cheap to read again for each."""
    groups = defaultdict(list)
    for cell in cells:
        store = store_of[cell]
        alone = ranks.count() > 1 or (store is not None and not cell.head.pools_first)
        groups[cell if alone else (cell.config.schedule_key, store)].append(cell)
    return list(groups.values())


def _finish(session: _Session, cells: list[Cell], feed: Feed) -> None:
    data = session.datas[cells[0].config.data_spec]
    learners: dict[Cell, Learner] = {}
    untrained: dict[Cell, Learner] = {}
    for cell in cells:
        with _isolated([cell], session.errors):
            if ranks.index() == 0:
                cell.remove_scratch()
            learner = Learner(cell.config, cell.head, feed.upstream, num_outputs(data.facts))
            # Another process may have trained the cell while this one waited for its lock.
            if ranks.gather(cell.is_trained)[0]:
                learner.load_run(cell.run_dir)
            else:
                untrained[cell] = learner
            learners[cell] = learner
    if untrained:
        _train_and_record(session, untrained, feed, data)
    for cell, learner in learners.items():
        if ranks.index() == 0 and cell not in session.errors:
            with _isolated([cell], session.errors):
                if not cell.is_done:
                    from ..attribution.layers import attribute_layers  # Captum is slow to import

                    attribution = attribute_layers(learner.system, feed, data)
                    write_json(cell.run_dir / ATTRIBUTION_FILE, attribution)
                cell.slot.record("done", reason=None)


def _train_and_record(
    session: _Session, learners: dict[Cell, Learner], feed: Feed, data: TaskData
) -> None:
    first, learner = next(iter(learners.items()))
    what = first.slot.label if len(learners) == 1 else f"{len(learners)} cells"
    tuned = "" if first.config.frozen else _describe_tuning(learner)
    say(f"Training {what} from the {feed.name} feed{tuned}.")
    _each(session, learners, lambda learner: fit_transforms(learner, feed, data))
    fitted = {cell: learner for cell, learner in learners.items() if cell.head.is_fitted}
    _each(session, fitted, lambda learner: fit_head(learner, feed, data))
    paths = {
        learner: cell.checkpoints / f"{variant(cell, feed.upstream)}.checkpoint"
        for cell, learner in learners.items()
        if not cell.head.is_fitted and cell not in session.errors
    }
    if paths:
        train(paths, feed, data)
    for cell, learner in learners.items():
        if learner.error:
            _fail([cell], learner.error, session.errors)
    _each(session, learners, lambda learner: fit_backend(learner, feed, data))
    learners = {cell: learner for cell, learner in learners.items() if cell not in session.errors}
    if not learners:
        return

    rows = np.concatenate([data.rows(split) for split in data.scored_splits])
    started = time.perf_counter()
    with progress("Scoring", len(rows)) as advance:
        systems = [learner.system for learner in learners.values()]
        scored = score(feed, systems, rows, advance, objective_of(data).decide)
    shared_seconds = time.perf_counter() - started - sum(scores.head_seconds for scores in scored)
    audio_seconds = session.unreported_audio_seconds.pop(data, 0.0)
    audio_seconds += feed.audio_samples / SAMPLE_RATE if isinstance(feed, LiveFeed) else 0
    for (cell, learner), scores in zip(learners.items(), scored, strict=True):
        if ranks.index() == 0:
            with _isolated([cell], session.errors):
                cost = shared_seconds + scores.head_seconds, audio_seconds
                write_results(cell, learner, feed, data, rows, scores.outputs, *cost)
                cell.remove_checkpoints()
                audio_seconds = 0.0


def _each(
    session: _Session, learners: dict[Cell, Learner], action: Callable[[Learner], None]
) -> None:
    for cell, learner in learners.items():
        if cell not in session.errors:
            with _isolated([cell], session.errors):
                action(learner)


def _describe_tuning(learner: Learner) -> str:
    cnn = "trains" if learner.config.train.cnn else "stays frozen"
    return f": {learner.num_trained_parameters:,} parameters train, and the CNN {cnn}"


@contextmanager
def _running(cells: Sequence[Cell]) -> Iterator[None]:
    """Hold the cells' locks. One that is still `running` after its process has gone, died there."""
    cells = [] if ranks.index() else sorted(cells, key=lambda cell: cell.id)
    with ExitStack() as stack:
        for cell in cells:
            stack.enter_context(waiting_lock(cell.lock_path, cell.slot.label))
        _move(cells, "pending", "running")
        yield
        _move(cells, "running", "pending")


def _move(cells: Sequence[Cell], old_state: str, new_state: str) -> None:
    for cell in cells:
        if cell.slot.recorded_state == old_state:
            cell.slot.record(new_state, reason=None)


@contextmanager
def _isolated(cells: Sequence[Cell], errors: dict[Cell, Exception]) -> Iterator[None]:
    """An error in the block fails these cells and no others."""
    try:
        yield
    except Exception as error:
        _fail([cell for cell in cells if cell not in errors and not cell.is_done], error, errors)
        if ranks.count() > 1:
            raise SystemExit(1) from error  # which also ends the ranks that wait for this one


def _fail(cells: Sequence[Cell], error: Exception, errors: dict[Cell, Exception]) -> None:
    for cell in cells:
        errors[cell] = error
        cell.slot.fail(error)


def _log(cells: Sequence[Cell], line: str) -> None:
    for cell in cells:
        if cell.slot.recorded_state == "running":
            cell.slot.log(line)
