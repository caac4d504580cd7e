"""The corpus of a restored run, with its stored features if the cache has them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ... import UserError
from ...tasks.protocol.task_data import TaskData, prepare
from ..features.cache import FeatureCache
from ..features.feeds import Feed
from ..features.planning import FeedRequest, open_feed, store_spec
from .network import Network
from .restore import stored_spec


@contextmanager
def own_corpus(system: Network, indices: Sequence[int] = ()) -> Iterator[tuple[TaskData, Feed]]:
    """The feed gives those states, or else the head's."""
    config, stored = system.config, system.data.facts["splits"]
    data = prepare(stored_spec(config, system.data.facts), config.cache_dir)
    for name, split in data.facts["splits"].items():
        if stored.get(name, {}).get("fingerprint") != split["fingerprint"]:
            raise UserError(
                f"{config.data} no longer holds the clips that this run used. Name them with data=."
            )
    request = FeedRequest(config, tuple(indices) or system.model.indices, data)
    with FeatureCache(config.cache_dir, config.cache.max_gb, system.upstream) as cache:
        # One pass at most is needed, so features are used if they are there but are not stored.
        wanted = store_spec(request)
        store = cache.claim(wanted) if wanted and cache.look_up(wanted)[1] == 0 else None
        yield data, open_feed(system.upstream, [request], store)
