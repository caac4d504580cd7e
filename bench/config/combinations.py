"""Which valid settings make an experiment together."""

from ... import UserError, upstreams
from ...tasks.definitions import TASKS
from ...tasks.protocol.transcripts import MONO_RUNS
from ...upstreams.sources import is_plugin
from ..heads import HEADS
from .keys import Config


class MeaninglessError(UserError):
    """Valid values that make no experiment together. A sweep leaves such cells out."""


def check_combination(config: Config, card: upstreams.Card) -> None:
    _check_training(config)
    _check_ctc(config)
    _check_upstream(config, card)


def check_recogniser(card: upstreams.Card) -> None:
    if not card.source.startswith("hf:"):
        raise MeaninglessError(
            f"{card.name} is no CTC checkpoint. Name one, such as upstream=wav2vec2-base-960h, "
            "or a run with head=ctc."
        )


def _check_training(config: Config) -> None:
    if TASKS[config.task].adds_speech and not config.speech:
        raise UserError(f"task={config.task} needs speech=CORPUS beside the singing in data=.")
    if config.speech and not TASKS[config.task].adds_speech:
        raise UserError(f"task={config.task} takes no speech=. Use task=ulid, or leave it out.")
    if config.devices > 1 and config.train.batch_size < 2 * config.devices:
        raise UserError("train.batch_size is shared by all devices. Give each at least 2 clips.")
    is_fitted = config.head in HEADS and HEADS[config.head].is_fitted
    if (is_fitted or config.head == "linear") and config.backend:
        raise MeaninglessError(f"backend= takes an embedding, which {config.head} does not give.")
    if (is_fitted or config.head == "linear") and config.fusion:
        raise MeaninglessError(f"{config.head} cannot share separate inputs. Use fusion=append.")
    if config.frozen:
        return
    if is_fitted or config.pca or config.units:
        raise MeaninglessError("What is fitted needs frozen states. Use tuning=frozen.")
    if config.precision == "int8":
        raise MeaninglessError("No gradient passes through int8. Use precision=auto to finetune.")
    if config.layers.isdigit():
        raise MeaninglessError("Finetuning takes layers=weighted or layers=last.")
    if config.feed in ("pooled", "frames"):
        raise MeaninglessError("Stored features cannot be finetuned. Use feed=auto.")
    if (config.train.warmup_epochs or 0) >= config.train.epochs:
        raise MeaninglessError("The warm-up takes every epoch. Lower train.warmup_epochs.")


def _check_ctc(config: Config) -> None:
    task, train = TASKS[config.task], config.train
    if task.is_monolingual and not config.mono:
        runs = ", ".join(MONO_RUNS)
        raise UserError(f"task={task.name} needs mono=, with a language or one of {runs}.")
    if config.mono and not task.is_monolingual:
        raise MeaninglessError(f"task={task.name} takes no mono=. Use an ml-superb-mono task.")
    if task.writes_text and config.head != "ctc":
        raise MeaninglessError(f"{config.head} writes no text. Use head=ctc for {task.name}.")
    if config.head == "ctc" and (config.backend or config.fusion):
        raise MeaninglessError("ctc has no embedding. Leave out backend= and fusion=.")
    if (train.batches_per_epoch or 0) % train.accumulate:
        raise UserError(
            f"train.batches_per_epoch={train.batches_per_epoch} would end an epoch within an "
            f"update. Give a multiple of train.accumulate, which is {train.accumulate}."
        )


def _check_upstream(config: Config, card: upstreams.Card) -> None:
    if card.is_signal_processing and not config.frozen:
        raise MeaninglessError(f"{card.name} has no weights to finetune. Use tuning=frozen.")
    if card.parts and not config.frozen:
        raise MeaninglessError(f"{card.name} takes chosen states as they are. Use tuning=frozen.")
    if card.has_one_state and config.layers not in ("weighted", "last", "0"):
        raise MeaninglessError(f"{card.name} has only one state. Leave out layers=.")
    if config.fusion and len(card.parts) < 2:
        raise MeaninglessError("fusion=separate needs several upstreams, joined as in A@6+B@4.")
    if config.head == "prlm" and not config.units and not _may_give_tokens(card):
        raise MeaninglessError(
            f"prlm needs tokens. Use a PLLR upstream for {card.name}, or units=."
        )
    if card.has_zero_mean and config.head == "linear" and not config.units:
        raise MeaninglessError(
            f"Every clip of {card.name} has a mean of zero, which leaves the linear head nothing. "
            "Use head=xvector or head=ivector."
        )


def _may_give_tokens(card: upstreams.Card) -> bool:
    if card.parts:
        return all(_may_give_tokens(part.card) for part in card.parts)
    return card.options.get("output") == "pllr" or is_plugin(card)
