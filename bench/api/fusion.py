"""`fuse`: from finished runs to the run folder of their fusion."""

import shutil
import time
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any, cast

import yaml

from ... import UserError, __version__
from ..._utils.files import digest
from ..._utils.locks import waiting_lock
from ..._utils.progress import say
from ...leaderboard.ranking.board import slug
from ...leaderboard.ranking.naming import fusion_name
from ...leaderboard.record import layout, storage
from ...leaderboard.record.schema import Cost, DataFacts, FusionFacts, TrainingFacts, UpstreamFacts
from ...tasks.metrics.scores import LOG_PROBABILITY_PREFIX, Scores
from ..config.settings import flatten, only
from ..systems.fusion.logistic import label_smoothing
from ..systems.fusion.members import Member, read_members
from ..systems.fusion.model import Fitted, fit_fuser


def fuse(*runs: str | Path, **keys: Any) -> storage.Result:
    """Fuse runs' scores, or calibrate one run's, with weights fitted on dev. Gives its result.json.

    The new run folder goes into `out`, or else beside the first run. If it exists, it is returned.
    """
    out = only(flatten(keys), ["out"]).get("out")
    if not runs:
        raise UserError("No run was given. Name one run folder to calibrate, or several to fuse.")
    folders = [Path(run).expanduser().resolve() for run in runs]
    members = read_members(folders)
    run_id = digest([member.fingerprint for member in members])
    out_dir = Path(out).expanduser().absolute() if out else _beside(folders[0])
    name = slug(_name(members))
    run_dir = out_dir / f"{slug(members[0].result['task']['name'])}-{name}-{run_id[:12]}"

    # The leaderboard skips dot-folders, so it never sees the copies of an unfinished fusion.
    scratch = out_dir / f".{run_dir.name}.partial"
    if not (run_dir / layout.RESULT_FILE).exists():
        with waiting_lock(out_dir / ".cells" / f"{run_id}.lock", run_dir.name):
            if not (run_dir / layout.RESULT_FILE).exists():
                shutil.rmtree(scratch, ignore_errors=True)
                _make(members, run_id, run_dir, scratch)
                shutil.rmtree(run_dir, ignore_errors=True)
                scratch.rename(run_dir)
    else:
        say(f"This run is already finished: {run_dir}")
    return storage.read_result(run_dir)


def _beside(run_dir: Path) -> Path:
    """Inside another run, where a fusion keeps its members, the leaderboard would not look."""
    holder = run_dir.parent.parent
    return holder.parent if (holder / layout.RESULT_FILE).exists() else run_dir.parent


def _name(members: Sequence[Member]) -> str:
    return str(fusion_name([member.result["upstream"]["name"] for member in members]))


def _make(members: Sequence[Member], run_id: str, run_dir: Path, scratch: Path) -> None:
    started = time.perf_counter()
    # Manifests of the same clips may differ in naming speakers; the one that tells most is kept.
    base = max(members, key=lambda m: m.result["data"]["splits"]["dev"]["speakers_seen_in_train"])
    dev_facts = base.result["data"]["splits"]["dev"]
    shares_voices = dev_facts["speakers_seen_in_train"] > 0 if dev_facts["speakers"] else None
    languages = sorted(base.result["data"]["languages"])
    in_set = base.tables["dev"]["language"].is_in(languages).to_numpy()
    if not in_set.any():
        raise UserError(
            f"The dev split of {base.folder} has no clip in a trained language, so there is "
            "nothing to fit on. Add some, and repeat the runs."
        )
    dev = Scores(base.tables["dev"].filter(in_set), languages)
    dev_scores = [member.scores["dev"][in_set] for member in members]
    fitted = fit_fuser(dev_scores, dev.truth, dev.groups().index, bool(shares_voices))
    if not fitted.fuser.mix[0].any():
        raise UserError(
            f"On dev, {_name(members)} does no better than chance, so every weight would be 0. "
            "Use better systems, or a larger dev."
        )
    training_seconds = time.perf_counter() - started

    tables = {
        split: storage.with_scores(
            table.drop("predicted", f"^{LOG_PROBABILITY_PREFIX}.*$", strict=False),
            fitted.fuser([member.scores[split] for member in members]),
            languages,
        )
        for split, table in base.tables.items()
    }
    scoring_seconds = time.perf_counter() - started - training_seconds
    results = [member.result for member in members]
    libraries = {name: version(name) for name in ("numpy", "scipy")}
    result: storage.Result = {
        "format": storage.FORMAT,
        "id": run_id,
        "run_dir": str(run_dir),
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "config": {
            "task": base.result["task"]["name"],
            "data": base.result["config"].get("data"),
            "members": [str(member.folder) for member in members],
            "seed": _seed(results),
            "out": str(run_dir.parent),
        },
        "task": base.result["task"],
        "upstream": _upstream_facts(_name(members), results),
        "data": _data_facts(base.result, results),
        "training": _training_facts(fitted, results),
        "fusion": _fusion_facts(fitted, results, dev, shares_voices),
        "metrics": {split: storage.summarise(table, languages) for split, table in tables.items()},
        "cost": _cost(results, training_seconds, scoring_seconds),
        "environment": {
            "versions": {"lidbench": __version__} | libraries,
            "hardware": _joined(each["environment"]["hardware"] for each in results),
        },
    }
    for number, member in enumerate(members, start=1):
        _copy(member, layout.member_dir(scratch, number))
    config = yaml.safe_dump(result["config"], sort_keys=False, allow_unicode=True)
    (scratch / layout.CONFIG_FILE).write_text(config, "utf-8")
    fitted.fuser.save(scratch / layout.WEIGHTS_FILE)
    storage.write_run(scratch, result, tables)


def _copy(member: Member, target: Path) -> None:
    """Only what a run itself wrote, and without its permissions, which may be read-only."""
    folder = member.folder
    checked = [folder / layout.RESULT_FILE, *(layout.scores_path(folder, s) for s in member.tables)]
    others = [folder / layout.CONFIG_FILE, folder / layout.WEIGHTS_FILE]
    others += [path for split in member.tables for path in layout.summary_paths(folder, split)]
    # A link could bring any file of this machine into a folder that is meant for sharing.
    inside = [path for path in others if path.is_file() and path.resolve().is_relative_to(folder)]
    if folder / layout.WEIGHTS_FILE not in inside:
        say(
            f"{folder} has no {layout.WEIGHTS_FILE}, or only a link to one elsewhere: "
            "the fusion is ranked, but cannot predict."
        )
    for path in (*checked, *inside):
        copy = target / path.relative_to(folder)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)


def _seed(results: Sequence[storage.Result]) -> Any:
    """The members' seed, or where they differ, all of them: `1+2`."""
    seeds = [result["config"].get("seed") for result in results]
    return seeds[0] if len(set(seeds)) == 1 else "+".join(map(str, seeds))


def _joined(texts: Iterable[str]) -> str:
    return "; ".join(sorted(set(texts)))


def _upstream_facts(name: str, results: Sequence[storage.Result]) -> UpstreamFacts:
    upstreams = [result["upstream"] for result in results]
    distinct = {upstream["fingerprint"]: upstream for upstream in upstreams}.values()
    weighty = [upstream for upstream in distinct if upstream["parameters"]] or distinct
    return {
        "name": name,
        "source": "scores",
        "revision": None,
        "fingerprint": digest([upstream["fingerprint"] for upstream in upstreams]),
        "licence": _joined(upstream["licence"] or "not stated" for upstream in weighty),
        "languages": None,
        "pretrained_on": sorted({corpus for each in distinct for corpus in each["pretrained_on"]}),
        "parameters": sum(upstream["parameters"] for upstream in distinct),
        "states": len(results),
        "width": len(results[0]["data"]["languages"]),
        "frames_per_second": 0.0,
        "precision": _joined(upstream["precision"] for upstream in upstreams),
        "bf16_error": None,
    }


def _data_facts(base: storage.Result, results: Sequence[storage.Result]) -> DataFacts:
    """Without what belongs to one member, such as its augmentation."""
    data = {key: value for key, value in base["data"].items() if key != "augmentation"}
    notes = [n for n in base["data"]["notes"] if all(n in r["data"]["notes"] for r in results)]
    languages = sorted(base["data"]["languages"])
    return cast(DataFacts, data | {"notes": notes, "languages": languages})


def _training_facts(fitted: Fitted, results: Sequence[storage.Result]) -> TrainingFacts:
    own = sum(tensor.size for tensor in fitted.fuser.tensors.values())
    return {
        "feed": "scores",
        "best_epoch": 0,
        "dev_loss": fitted.dev_loss,
        "history": [],
        "layer_weights": {},
        "trained_parameters": own + sum(r["training"]["trained_parameters"] for r in results),
        "head_precision": "fp64",
        "head_fingerprint": None,
    }


def _fusion_facts(
    fitted: Fitted, results: Sequence[storage.Result], dev: Scores, shares_voices: bool | None
) -> FusionFacts:
    weights, offsets = (part.tolist() for part in fitted.fuser.mix)
    return {
        "members": [
            {"id": each["id"], "upstream": each["upstream"]["name"], "weight": w, "relevance": r}
            for each, w, r in zip(results, weights, fitted.relevances, strict=True)
        ],
        "offsets": dict(zip(dev.languages, offsets, strict=True)),
        "label_smoothing": label_smoothing(len(dev.truth)),
        "dev_shares_training_voices": shares_voices,
        "dev_lacks": sorted(set(dev.languages) - set(dev.table["language"])),
        "withheld_sharpening": fitted.withheld_sharpening,
    }


def _cost(results: Sequence[storage.Result], training: float, scoring: float) -> Cost:
    """That of the members as well, as a fusion is worth nothing without them."""
    own = {"extraction_seconds": 0.0, "training_seconds": training, "scoring_seconds": scoring}
    parts = {key: value + sum(r["cost"][key] for r in results) for key, value in own.items()}
    cost = {"seconds": sum(parts.values()), **parts, "upstream_audio_seconds": 0.0}
    return cast(Cost, {key: round(value, 3) for key, value in cost.items()})
