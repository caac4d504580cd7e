"""A training step as in s3prl's recipes: its upstream and weighted sum in fp32, then a head."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...upstreams.checkpoint import TRAINING_OVERRIDES, quiet
from ...upstreams.contract import Stream
from ...upstreams.sources.s3prl_shim import import_hub
from ..config.keys import Config
from ..heads import head_of
from ..training.ranks import choose_device

BATCH_SIZE = 8


class S3prlStep:
    def __init__(self, checkpoint: Path, config: Config, num_classes: int) -> None:
        import_hub()
        from s3prl.nn import Featurizer, S3PRLUpstream
        from transformers import AutoConfig

        self._device, self._is_frozen = choose_device(config.device), config.frozen
        is_hubert = AutoConfig.from_pretrained(checkpoint).model_type == "hubert"
        with quiet():
            entry = "hf_hubert_custom" if is_hubert else "hf_wav2vec2_custom"
            self._upstream = S3PRLUpstream(entry, path_or_url=str(checkpoint))
        # The same work as ours: every block runs, and the CNN does not train.
        model: Any = self._upstream.upstream.model
        model.config.update(TRAINING_OVERRIDES)
        model.feature_extractor._freeze_parameters()
        self._mix = Featurizer(self._upstream)
        self._head = head_of(config).build([Stream(self._mix.output_size)], num_classes, {})
        whole = nn.ModuleList([self._upstream, self._mix, self._head]).to(self._device)
        self._upstream.train(not config.frozen)
        self._optimizer = torch.optim.Adam(whole.parameters(), lr=1e-5)

    def __call__(self, waves: list[Tensor]) -> None:
        padded = nn.utils.rnn.pad_sequence(waves, batch_first=True).to(self._device)
        lengths = torch.tensor([len(wave) for wave in waves], device=self._device)
        with torch.set_grad_enabled(not self._is_frozen):
            states = self._upstream(padded, lengths)
        frames, counts = self._mix(*states)
        logits = self._head([clip[:count] for clip, count in zip(frames, counts, strict=True)])
        losses = [-own.log_softmax(dim=-1)[..., 0].mean() for own in logits]
        torch.stack(losses).sum().backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
