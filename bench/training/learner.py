"""One cell's model and everything about its training that must survive an interruption."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from ... import UserError
from ..._utils.errors import release
from ...leaderboard.record.layout import WEIGHTS_FILE
from ...leaderboard.record.schema import Epoch
from ...leaderboard.record.storage import num_outputs
from ...tasks.protocol.task_data import TaskData
from ...upstreams.seeding import seeded
from ...upstreams.upstream import Upstream
from .. import ranks
from ..config.keys import Config
from ..downstream import Downstream
from ..features.feeds import Batch
from ..objectives.base import Objective
from . import stopping
from .tuning import set_training, unfreeze

# Without it small gradients vanish. It never grows, as the heads' batch norms clamp large ones.
_FP16_LOSS_SCALE, _NEVER = 4096.0, 2**31 - 1


@dataclass
class Progress:
    next_step: int = 0
    epoch_loss: float = 0.0
    """Summed over the updates of the epoch so far."""
    history: list[Epoch] = field(default_factory=list)
    is_finished: bool = False
    seconds: float = 0.0
    too_long: set[int] = field(default_factory=set)
    """The windows met so far whose CTC target needs more frames than they have."""

    @property
    def num_epochs(self) -> int:
        return self.history[-1]["epoch"] if self.history else 0


class Learner(nn.Module):
    def __init__(
        self, config: Config, upstream: Upstream, data: TaskData, original: "Learner | None" = None
    ) -> None:
        """A copy for a speaker fold trains the upstream as its `original` has unfrozen it."""
        super().__init__()
        self.config = config
        self.objective: Objective = config.head_spec.load_objective()(data)
        self.objective.calibrates = bool(config.train.head_first) or config.aam.margin is not None
        self.progress = Progress()
        self.fold_history: list[Epoch] = []
        """The mean over the speaker folds, if those choose the epoch in place of dev."""
        self.error: Exception | None = None
        self.kept: dict[int, dict[str, Tensor]] = {}
        """The weights of the best epochs."""
        self._start: dict[str, Tensor] = {}
        with seeded(config.seed):
            model = Downstream(config, upstream, num_outputs(data.facts), data.languages)
            # Released weight files know the downstream model by this name.
            self.system = model.to(upstream.device)
            # A frozen upstream is no submodule, so nothing can switch it to train mode or save it.
            self.upstream = None if config.frozen else upstream
            self._tuned: list[nn.Parameter] = original._tuned if original else []
            if not (config.frozen or original):
                self._tuned = unfreeze(upstream, config, self.system.indices)
        is_fp16 = not config.frozen and upstream.precision == "fp16"
        self.scaler = torch.amp.GradScaler(
            upstream.device.type, _FP16_LOSS_SCALE, growth_interval=_NEVER, enabled=is_fp16
        )
        self.set_mode(training=False)

    @property
    def downstream(self) -> Downstream:
        return self.system

    @cached_property
    def optimizer(self) -> torch.optim.Optimizer:
        train = self.config.train
        groups = [{"params": own} for own in ([*self.downstream.parameters()], self._tuned) if own]
        betas = 0.9, train.beta2
        return torch.optim.Adam(groups, betas=betas, weight_decay=train.weight_decay, fused=True)

    def forward(self, batch: Batch) -> Tensor:
        """The batch's summed loss."""
        loss = self.objective.loss(self.downstream, batch)
        self.progress.too_long.update(loss.too_long)
        return loss.total

    @property
    def is_training(self) -> bool:
        return not (self.error or self.progress.is_finished)

    def fail(self, error: Exception) -> None:
        """Stop, and leave the device's memory to the learners that go on."""
        if ranks.count() > 1:
            raise error  # the other ranks would wait for this one for ever
        self.error = release(error)
        self.zero_grad()
        vars(self).pop("optimizer", None)

    @property
    def num_trained_parameters(self) -> int:
        return sum(p.numel() for p in self.parameters() if p.requires_grad)

    @property
    def history(self) -> list[Epoch]:
        return self.fold_history or self.progress.history

    @property
    def best_epochs(self) -> list[int]:
        """Those whose weights are kept, the best first."""
        return stopping.best_epochs(self.history, self.config.train.average)

    @property
    def best_figures(self) -> Epoch:
        return self.history[self.best_epochs[0] - self.history[0]["epoch"]]

    @property
    def planned_epochs(self) -> int:
        if self.fold_history:
            return max(self.best_epochs)
        return stopping.planned_epochs(self.config.train)

    def has_epochs_left(self, done: Progress) -> bool:
        if self.fold_history:
            return done.num_epochs < self.planned_epochs
        return stopping.goes_on(self.config.train, done.history, done.next_step)

    def set_mode(self, training: bool, epoch: int = 0) -> None:
        """During the head's warm-up the upstream stays in eval mode, and so gets no gradient."""
        self.downstream.train(training)
        if self.upstream is not None:
            set_training(self.upstream, training and epoch >= self.config.train.warmup_epochs)

    def _trained_state(self) -> dict[str, Tensor]:
        """All that training changes: no frozen weight of the upstream is in it."""
        frozen = {
            name
            for name, parameter in self.named_parameters(remove_duplicate=False)
            if name.startswith("upstream.") and not parameter.requires_grad
        }
        return {name: tensor for name, tensor in self.state_dict().items() if name not in frozen}

    def trained_weights(self) -> dict[str, Tensor]:
        """Copies, on the host."""
        state = self._trained_state()
        return {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in state.items()}

    def update(self, rate_factor: float = 1) -> None:
        train = self.config.train
        # A head that was fitted first has only to follow the upstream.
        rates = train.upstream_lr if train.head_first else train.lr, train.upstream_lr
        for group, rate in zip(self.optimizer.param_groups, rates, strict=False):
            group["lr"] = rate * rate_factor
        if limit := train.clip_norm:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.parameters(), limit)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()

    def keep_if_among_best(self) -> None:
        best = [epoch for epoch in self.best_epochs if epoch <= self.progress.num_epochs]
        if self.progress.num_epochs in best:
            self.kept = {epoch: self.kept.get(epoch) or self.trained_weights() for epoch in best}

    def load_best(self) -> None:
        """The mean of the `train.average` best epochs' weights."""
        first, *others = (self.kept[epoch] for epoch in self.best_epochs)
        mean = {
            name: torch.stack([tensor, *(other[name] for other in others)]).mean(dim=0)
            for name, tensor in first.items()
            if others and tensor.is_floating_point()
        }
        self.set_mode(training=False)
        self.load_weights(first | mean)
        self._start = {}
        self.objective.scale = self.best_figures.get("scale", 1.0)

    def start_from(self, frozen: "Learner") -> None:
        """Take the mix and the head that were trained on the frozen upstream."""
        weights = frozen.downstream.state_dict()
        self.downstream.load_state_dict(weights, strict=False)  # that one has no back-end
        self.progress.epoch_loss = frozen.best_figures["train_loss"]
        self.progress.seconds = frozen.progress.seconds
        self._start = self.trained_weights()

    @contextmanager
    def blended(self) -> Iterator[None]:
        """Meanwhile its weights lie between its start and the trained ones, as in WiSE-FT."""
        if not self._start:
            yield
            return
        trained, share = self.trained_weights(), self.config.train.tuned_share
        floats = (name for name, tensor in trained.items() if tensor.is_floating_point())
        self.load_weights(trained | {n: self._start[n].lerp(trained[n], share) for n in floats})
        yield
        self.load_weights(trained)

    def load_weights(self, weights: dict[str, Tensor]) -> None:
        if differing := weights.keys() ^ self._trained_state().keys():
            raise RuntimeError(f"the stored and the built model differ in {min(differing)}")
        self.load_state_dict(weights, strict=False)

    def load_run(self, run_dir: Path) -> None:
        path = run_dir / WEIGHTS_FILE
        try:
            self.load_weights(load_file(path))
        except (OSError, SafetensorError, RuntimeError) as error:
            raise UserError(
                f"Cannot load {path} ({error}). Delete the run and repeat it."
            ) from error
        self.downstream.uses_backend = self.downstream.backend is not None
