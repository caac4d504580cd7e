"""Gives each cell of one upstream its cheapest exact feed, and extracts what those need."""

from collections.abc import Sequence
from typing import NamedTuple

from ... import UserError
from ..._utils.progress import say
from ...tasks.protocol.task_data import TaskData
from ...upstreams.upstream import Upstream
from ..config.keys import Config
from .cache import FeatureCache, Need
from .extraction import extract
from .feeds import Feed, FramesFeed, LiveFeed, PooledFeed
from .store import Store


class Demand(NamedTuple):
    """What one cell asks of its upstream."""

    config: Config
    pools_first: bool
    indices: tuple[int, ...]
    data: TaskData


def stored_kind(config: Config, pools_first: bool) -> str | None:
    """`pooled` or `frames` if stored features would be exact, else None."""
    if config.feed == "pooled" and not pools_first:
        raise UserError(f"The head {config.head} needs frames, so feed=pooled cannot feed it.")
    if not config.frozen or config.feed == "live":
        return None
    return "pooled" if pools_first and config.feed != "frames" else "frames"


def need_of(demand: Demand) -> Need | None:
    kind = stored_kind(demand.config, demand.pools_first)
    # The states below the last one asked for are computed anyway, and their means are small.
    indices = tuple(range(max(demand.indices) + 1)) if kind == "pooled" else demand.indices
    return Need(kind, indices, demand.data) if kind else None


def ordered_needs(demands: Sequence[Demand]) -> list[Need]:
    """Pooled needs are the smallest. Within a kind, a store of more states also serves fewer."""
    distinct = dict.fromkeys(filter(None, map(need_of, demands)))
    return sorted(distinct, key=lambda need: (need.kind != "pooled", -len(need.indices)))


def claim_stores(cache: FeatureCache, demands: Sequence[Demand]) -> list[Store | None]:
    """Each demand's store, or None where it is to be fed live."""
    needs = [need_of(demand) for demand in demands]
    stores = {need: cache.claim(need) for need in ordered_needs(demands)}
    unserved = {
        need: demand.config
        for demand, need in zip(demands, needs, strict=True)
        if need and not stores[need]
    }
    for demand, need in zip(demands, needs, strict=True):
        if need and need in unserved and demand.config.feed != "auto":
            raise UserError(f"{_why_unserved(cache, need, demand.config)} Or use feed=auto.")
    for why in dict.fromkeys(_why_unserved(cache, *pair) for pair in unserved.items()):
        say(f"{why} Until then the upstream runs in every epoch.")
    return [stores[need] if need else None for need in needs]


def _why_unserved(cache: FeatureCache, need: Need, config: Config) -> str:
    size = f"{max(0.01, cache.look_up(need, verify=False)[1] / 1e9):.2f} GB"
    if not cache.is_writable:
        return (
            f"The cache {config.cache_dir} lacks some {need.kind} features and cannot be written. "
            "Name one that can with cache.dir=."
        )
    return (
        f"The {need.kind} feed needs {size}, more than the cache {config.cache_dir} has room for. "
        "Raise cache.max_gb, or free space on its disk, of which 1 GB is always left."
    )


def fill_stores(
    upstream: Upstream, demands: Sequence[Demand], stores: Sequence[Store | None]
) -> dict[TaskData, float]:
    """One pass for each data set. Returns the seconds of audio that each took."""
    wanted: dict[TaskData, dict[Store, None]] = {}
    for demand, store in zip(demands, stores, strict=True):
        if store:
            wanted.setdefault(demand.data, {})[store] = None
    return {data: extract(upstream, data.windows, list(own)) for data, own in wanted.items()}


def open_feed(upstream: Upstream, demands: Sequence[Demand], store: Store | None) -> Feed:
    """One feed for demands on the same data."""
    windows = demands[0].data.windows
    indices = sorted({index for demand in demands for index in demand.indices})
    if store is None:
        return LiveFeed(windows, indices, upstream)
    return (PooledFeed if store.kind == "pooled" else FramesFeed)(windows, indices, upstream, store)
