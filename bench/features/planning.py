"""Gives each cell of one upstream its cheapest exact feed, and extracts what those need."""

from collections.abc import Sequence
from typing import NamedTuple

from ... import UserError
from ..._utils.progress import say
from ...tasks.protocol.task_data import TaskData
from ...upstreams.upstream import Upstream
from ..config.keys import Config
from .cache import FeatureCache, StoreSpec
from .extraction import extract
from .feeds import Feed, FramesFeed, PooledFeed
from .store import Store


class FeedRequest(NamedTuple):
    """What one cell asks of its upstream."""

    config: Config
    indices: tuple[int, ...]
    data: TaskData


def stored_kind(config: Config) -> str | None:
    """`pooled` or `frames` if stored features would be exact, else None."""
    if config.feed == "pooled" and not config.pools_first:
        raise UserError(f"The head {config.head} needs frames, so feed=pooled cannot feed it.")
    if config.feed in (None, "live") or not config.frozen or config.head_spec.alters_input:
        return None
    return "pooled" if config.pools_first and config.feed != "frames" else "frames"


def store_spec(request: FeedRequest) -> StoreSpec | None:
    kind = stored_kind(request.config)
    # The states below the last one asked for are computed anyway, and their means are small.
    indices = tuple(range(max(request.indices) + 1)) if kind == "pooled" else request.indices
    return StoreSpec(kind, indices, request.data) if kind else None


def ordered_specs(requests: Sequence[FeedRequest]) -> list[StoreSpec]:
    """Pooled stores are the smallest. Within a kind, a store of more states also serves fewer."""
    distinct = dict.fromkeys(filter(None, map(store_spec, requests)))
    return sorted(distinct, key=lambda spec: (spec.kind != "pooled", -len(spec.indices)))


def claim_stores(cache: FeatureCache, requests: Sequence[FeedRequest]) -> list[Store | None]:
    """Each request's store, or None where it is to be fed live."""
    specs = [store_spec(request) for request in requests]
    stores = {spec: cache.claim(spec) for spec in ordered_specs(requests)}
    unserved = {
        spec: request.config
        for request, spec in zip(requests, specs, strict=True)
        if spec and not stores[spec]
    }
    for request, spec in zip(requests, specs, strict=True):
        if spec and spec in unserved and request.config.feed != "auto":
            raise UserError(f"{_why_unserved(cache, spec, request.config)} Or use feed=auto.")
    for why in dict.fromkeys(_why_unserved(cache, *pair) for pair in unserved.items()):
        say(f"{why} Until then the upstream runs in every epoch.")
    return [stores[spec] if spec else None for spec in specs]


def _why_unserved(cache: FeatureCache, spec: StoreSpec, config: Config) -> str:
    size = f"{max(0.01, cache.look_up(spec, verify=False)[1] / 1e9):.2f} GB"
    if not cache.is_writable:
        return (
            f"The cache {config.cache_dir} lacks some {spec.kind} features and cannot be written. "
            "Name one that can with cache.dir=."
        )
    return (
        f"The {spec.kind} feed needs {size}, more than the cache {config.cache_dir} has room for. "
        "Raise cache.max_gb, or free space on its disk, of which 1 GB is always left."
    )


def fill_stores(
    upstream: Upstream, requests: Sequence[FeedRequest], stores: Sequence[Store | None]
) -> dict[TaskData, float]:
    """One pass for each data set. Returns the seconds of audio that each took."""
    wanted: dict[TaskData, dict[Store, None]] = {}
    for request, store in zip(requests, stores, strict=True):
        if store:
            wanted.setdefault(request.data, {})[store] = None
    return {data: extract(upstream, data.windows, list(own)) for data, own in wanted.items()}


def open_feed(upstream: Upstream, requests: Sequence[FeedRequest], store: Store | None) -> Feed:
    """One feed for requests on the same data."""
    windows = requests[0].data.windows
    indices = sorted({index for request in requests for index in request.indices})
    if store is None:
        return Feed(windows, indices, upstream)
    return (PooledFeed if store.kind == "pooled" else FramesFeed)(windows, indices, upstream, store)
