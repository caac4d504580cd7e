"""Integrated gradients over the states, beside Captum run through the whole model."""

from functools import partial
from typing import Any

import torch
from captum.attr import LayerIntegratedGradients
from torch import Tensor, nn

from ..._utils.progress import say
from ...tasks.audio import SAMPLE_RATE
from ..attribution import gradients
from ..features.states import States, encode
from ..heads.downstream import System
from ..runs.restore import restore
from .subject import Subject
from .timing import Row, row, seconds_of

_CLIPS = 16
_CAPTUM_STEPS, _CAPTUM_BATCH = 50, 5


def time_attribution(subject: Subject) -> list[Row]:
    return [own for head in ("linear", "ecapa") for own in _attribution(subject, head)]


def _attribution(subject: Subject, head: str) -> list[Row]:
    run, data = subject.cold_run(head), subject.data
    system = restore(run.folder, {"device": subject.config.device}, trust=False).learner.system
    say(f"Timing attribution through the {head} head.")
    rows = data.rows("dev")
    rows = rows[data.labels[data.windows.clip[rows]] >= 0]
    rows = rows[:: -(-len(rows) // _CLIPS)]
    waves = subject.waves(rows)
    labels = torch.from_numpy(data.labels[data.windows.clip[rows]]).to(subject.device)

    integrals = []

    def ours() -> None:
        arrays, ids = [wave.numpy() for wave in waves], list(data.windows.clip_ids(rows))
        states = States.of(encode(subject.upstream, arrays, system.indices, ids), system.indices)
        terms = gradients.terms_of(system, states.select(system.indices, system.norm))
        integrals.append(gradients.over_states(system, terms, states.lengths, labels))

    model, extractor = subject.in_transformers()
    whole = _WholeModel(model.requires_grad_(False), system)
    middle = sorted(range(len(waves)), key=lambda clip: len(waves[clip]))[len(waves) // 2]
    inputs = extractor(waves[middle].numpy(), sampling_rate=SAMPLE_RATE, return_tensors="pt")

    def theirs(num_steps: int) -> None:
        LayerIntegratedGradients(whole, whole.states).attribute(
            inputs["input_values"].to(subject.device),
            target=int(labels[middle]),
            n_steps=num_steps,
            internal_batch_size=_CAPTUM_BATCH,
        )

    with gradients.exact(system):
        own_speed = sum(map(len, waves)) / SAMPLE_RATE / seconds_of(ours)
        their_seconds = {
            num_steps: seconds_of(partial(theirs, num_steps))
            for num_steps in (_CAPTUM_STEPS, integrals[0].num_steps)
        }
    method = (
        "Attribution: integrated gradients of a trained run, from decoded audio. Ours takes "
        f"{len(waves)} dev clips, and doubles its steps until they are complete. Captum's "
        "LayerIntegratedGradients takes the median clip through the whole model in fp32, with its "
        f"default {_CAPTUM_STEPS} steps and with as many as we ended on."
    )
    job, audio_seconds = f"attribution, {head} head", len(waves[middle]) / SAMPLE_RATE
    return [
        row(job, own_speed, f"Captum, {steps} steps", audio_seconds / spent, "x real time", method)
        for steps, spent in their_seconds.items()
    ]


class _WholeModel(nn.Module):
    def __init__(self, model: Any, system: System) -> None:
        super().__init__()
        self.model, self.states, self.system = model, nn.Identity(), system

    def forward(self, waves: Tensor) -> Tensor:
        hidden = self.model(waves, output_hidden_states=True).hidden_states
        clips = list(self.states(torch.stack(hidden, dim=1)))
        return self.system(States.of(clips, self.system.indices))
