"""The language of any audio, by the path that scored the run's test clips."""

from pathlib import Path
from typing import Any

from ... import UserError
from ..config.settings import flatten
from ..prediction import inputs
from ..prediction.batches import verdicts_on
from ..prediction.model import Model, Verdict
from ..prediction.narrowing import Languages, Priors
from ..prediction.selection import Selection
from ..prediction.sheet import Sheet
from ..prediction.stretches import Stretches
from ..prediction.wanted import Wanted

File = str | Path | None


def load_run(
    run: str | Path,
    trust: bool = False,
    *,
    languages: Languages = None,
    priors: Priors = None,
    reject: float | None = None,
    **keys: Any,
) -> Model:
    """A model to call many times, as `model(wave, sample_rate)["language"]`.

    `run` is a folder, or a system's name, which stands for its seed with the best dev loss.
    `languages` are those that it may answer, and `priors` their shares, such as `{"de": 0.7}`.
    `reject` is the share of dev's clips that it would call `unknown`, by default 0.05.
    """
    return Model(run, flatten(keys), trust, languages, priors, reject)


def predict(
    run: str | Path,
    audio: inputs.Sources,
    timeline_seconds: float | None = None,
    trust: bool = False,
    *,
    languages: Languages = None,
    priors: Priors = None,
    reject: float | None = None,
    segments: bool = False,
    reference: File = None,
    out: File = None,
    confident: File = None,
    contradicted: File = None,
    min_probability: float | None = None,
    **keys: Any,
) -> list[Verdict]:
    """`path`, `status`, `language` and `probabilities` of each clip in files, folders or manifests.

    The options are those of `load_run` and of `lidbench predict`. A clip that cannot be read has
    the status `error`. A run that writes text adds `text`.
    """
    files = (
        Path(path).expanduser() if path else None
        for path in (reference, out, confident, contradicted)
    )
    wanted = Wanted(timeline_seconds, segments, min_probability, *files)
    sources, overrides = inputs.as_paths(audio), flatten(keys)
    wanted.check(sources)
    columns = inputs.take_columns(overrides)
    listed = inputs.list_clips(sources, columns)
    if contradicted and not listed["language"].count():
        raise UserError("--contradicted needs labels. Give a manifest with a language column.")

    model = Model(run, overrides, trust, languages, priors, reject)
    if wanted.segments or wanted.rttm or reference or wanted.selects:
        model.check_tells_languages()
    stretches = Stretches(model, wanted, listed["path"])
    sheet = Sheet(wanted.csv, model) if wanted.csv else None
    clips = inputs.indexed(listed, overrides)
    verdicts = verdicts_on(clips, model, sheet)
    if wanted.stretches:
        stretches.add_to(verdicts, clips)
    if wanted.selects:
        selection = Selection(listed, verdicts, model, min_probability)
        if wanted.confident:
            selection.write_confident(wanted.confident, columns)
        if wanted.contradicted:
            selection.write_contradicted(wanted.contradicted)
    return verdicts
