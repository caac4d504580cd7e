"""Where a run of an ML-SUPERB task departs from the official recipe."""

from dataclasses import asdict

from ...tasks.definitions import TASKS
from ...tasks.protocol.transcripts import MONO_RUNS
from ..config.keys import Config
from ..config.settings import flatten

# An entrant chooses the upstream and the learning rate. These are to stay as a blank config's.
_FIXED = ("layers", "tuning", "pca", "units", "augment", "augmentation", "head_options")
_FIXED_TRAINING = ("train.minutes", "train.hours")


def departures(config: Config, is_release: bool) -> list[str]:
    task = TASKS[config.task]
    if task.defaults["head"] != "ctc":
        return []
    found = [] if is_release else ["the data is not the ML-SUPERB release"]
    if config.head != "ctc":
        return [*found, "the head is not ctc"]
    own, blank = flatten(asdict(config)), flatten(asdict(Config()))
    fixed = [key for key in own if key.partition(".")[0] in _FIXED or key in _FIXED_TRAINING]
    official = {key: blank.get(key) for key in fixed} | flatten(task.defaults | task.ctc_defaults)
    del official["train.lr"]
    if config.mono and config.mono not in MONO_RUNS:
        found.append(f"mono={config.mono}")
    return found + [f"{key}={own[key]}" for key in official if own[key] != official[key]]
