"""`attribute`, starting from a run folder."""

from pathlib import Path
from typing import Any

from ... import UserError
from ..._utils.files import read_json
from ..._utils.progress import say
from ...leaderboard.comparison.finding import run_folder
from ...leaderboard.record.layout import ATTRIBUTION_FILE
from ...leaderboard.record.schema import Attribution
from ..attribution import sampling
from ..attribution.layers import attribute_layers
from ..attribution.moments import attribute_moments, packed_frame
from ..config.settings import flatten
from ..prediction.inputs import readable
from ..runs.integrity import damaged_files
from ..runs.results import save_attribution
from ..systems.network import Network
from ..systems.own_corpus import own_corpus
from ..systems.restore import restore_network


def attribute(
    run: str | Path,
    audio: str | Path | None = None,
    minutes: float | None = None,
    trust: bool = False,
    **keys: Any,
) -> Attribution | dict[str, Any]:
    """Which states a run relies on, also saved in its folder; with `audio`, which moments of it."""
    if minutes is not None and not minutes > 0:
        raise UserError(f"--minutes {minutes} is out of range. Give a number above 0.")
    if minutes is not None and audio is not None:
        raise UserError("--minutes is not used with --audio, which takes the whole clip. Keep one.")
    overrides, run_dir = flatten(keys), run_folder(run)
    system = restore_network(run_dir, overrides, trust, reads_corpus=audio is None)
    if audio is not None:
        feed = system.live_feed(system.windows(readable([Path(audio)], overrides)))
        frame = _baseline_frame(system, run_dir)
        return {"path": str(audio)} | attribute_moments(system.model, system.objective, feed, frame)
    with own_corpus(system) as (data, feed):
        attribution = attribute_layers(system.model, type(system.objective)(data), feed, minutes)
    save_attribution(run_dir, attribution)
    return attribution


def _baseline_frame(system: Network, run_dir: Path) -> str | None:
    """From the run's attribution, or else from its corpus."""
    stored = read_json(run_dir / ATTRIBUTION_FILE).get("baseline_frame")
    if stored and ATTRIBUTION_FILE not in damaged_files(run_dir):
        return stored
    try:
        with own_corpus(system) as (data, feed):
            clips = sampling.baseline_sample(data)
            means = sampling.clip_means(system.model, feed, sampling.clean_windows(feed, clips))
    except UserError:
        say(
            "The run's corpus is not here, so the baseline is zero and not the training mean. "
            "To keep that mean in the run, attribute it once without --audio, with data=CORPUS."
        )
        return None
    return packed_frame(system.model, sampling.mean_states(data, clips, means))
