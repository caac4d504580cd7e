"""The parts of a result.json."""

from typing import Any, NotRequired, TypedDict


class TaskFacts(TypedDict):
    name: str
    decision: str
    """How a language is chosen, such as `pooled`. Different rules never share a ranking."""
    metrics: dict[str, str]
    """Each headline metric and whether `higher` or `lower` is better. The first one ranks."""
    departures: NotRequired[list[str]]
    """From the task's official recipe. Runs that have any are ranked apart."""


class UpstreamFacts(TypedDict):
    name: str
    source: str
    revision: str | None
    """The Hub commit, where there is one."""
    fingerprint: str
    """Covers the weights, the preprocessing and any plugin code."""
    licence: str | None
    languages: str | None
    pretrained_on: list[str]
    """Corpus names in the spelling of `DataFacts.name`, such as `voxlingua107`."""
    parameters: int
    states: int
    width: int
    frames_per_second: float
    precision: str
    """What `precision=auto` resolved to."""
    bf16_error: float | None
    int8_error: NotRequired[float]
    variant: NotRequired[int]
    """Counts changes in a plugin's output that its fingerprint did not show."""
    candidates: NotRequired[str | None]
    """With `select=upstream`, a fingerprint of all the upstreams among which dev chooses."""


class SplitFacts(TypedDict):
    fingerprint: str
    """Covers the audio and labels of the split's clips, not their order or location."""
    clips: int
    minutes: float
    speakers: int
    """0 if the corpus names none."""
    speakers_seen_in_train: int
    domain: str
    """`speech` or `singing`."""


class DataFacts(TypedDict):
    name: str
    fingerprint: str
    languages: list[str]
    """The trained languages, in the order of the head's outputs."""
    splits: dict[str, SplitFacts]
    """Including `train` and `dev`."""
    excluded: dict[str, int]
    notes: list[str]
    audit: dict[str, Any]
    is_ml_superb: NotRequired[bool]
    """The corpus has ML-SUPERB's training lists and languages."""
    augmentation: NotRequired[dict[str, Any]]
    """The copies that were added to train, and their sources."""
    tokens: NotRequired[list[str]]
    """A CTC head's outputs, in order."""


class Epoch(TypedDict):
    epoch: int
    train_loss: float
    dev_loss: float
    dev_accuracy: NotRequired[float]


class TrainingFacts(TypedDict):
    feed: str
    best_epoch: int
    """0, with no history, for a head that is fitted rather than trained."""
    too_long: NotRequired[int]
    """The training clips that got no CTC loss, as their target needs more frames."""
    averaged_epochs: NotRequired[list[int]]
    dev_loss: float
    """Of the kept weights. Choices between runs, such as the learning rate, are made on this."""
    history: list[Epoch]
    layer_weights: dict[str, float]
    """The softmax weight of each state that was used, by its index."""
    trained_parameters: int
    head_precision: str
    head_fingerprint: str | None
    """Of a plugin head's code."""


class MemberFacts(TypedDict):
    id: str
    upstream: str
    weight: float
    """Multiplies the log-likelihoods of the member's Gaussian back-end."""
    relevance: int
    """The clips a language that the back-end's prior counted for."""


class FusionFacts(TypedDict):
    members: list[MemberFacts]
    """In the order of their folders' numbers."""
    offsets: dict[str, float]
    label_smoothing: float
    dev_shares_training_voices: bool | None
    """None if dev names no speakers."""
    dev_lacks: list[str]
    """Trained languages with no dev clip."""
    withheld_sharpening: float | None
    """The factor by which a dev of heard voices would have raised a calibration's confidence."""


class Cost(TypedDict):
    seconds: float
    """The three below together: what this run takes on its own with an empty cache."""
    extraction_seconds: float
    """What its stored features cost to compute, even if an earlier run paid for them."""
    training_seconds: float
    scoring_seconds: float
    upstream_audio_seconds: float
    """Audio that this run itself sent through the upstream; 0 if all was cached."""


class Environment(TypedDict):
    versions: dict[str, str]
    hardware: str
