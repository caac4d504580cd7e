"""A checkpoint's own classifier on the fast path."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..contract import AnswerStates
from ..devices import send
from ..interface import Encoder
from .encoder import PackedEncoder
from .lone import Lone
from .packing import Packing


class PackedClassifier(Encoder):
    """Its one state has one frame: the log-probabilities of its labels.

    Unlike logits, those that decide are near 0, where bf16 is at its finest.
    """

    is_packed = True

    def __init__(self, encoder: PackedEncoder) -> None:
        super().__init__()
        self.encoder = encoder
        self.min_samples, self.padded_samples = encoder.min_samples, encoder.padded_samples

    @property
    def states(self) -> Sequence[int]:
        """The encoder's that it needs, which are the last few."""
        return [len(self.encoder.blocks())]

    def logits(self, stacked: Tensor, waves: Packing) -> Tensor:
        """`(waves, labels)`, from those states of waves that the encoder took whole."""
        raise NotImplementedError

    def answers(self, stacked: Tensor, lengths: list[int], num_parts: list[int]) -> Tensor:
        """Each clip's log-probabilities, from those states of all its parts."""
        logits = self.logits(stacked, Packing(lengths, stacked.device))
        return Packing(num_parts, logits.device).means(logits).log_softmax(dim=1)

    def encode(self, waves: list[Tensor], states: Sequence[int] | None) -> list[Tensor]:
        parts = [self.encoder.parts_of(wave) for wave in waves]
        with torch.autocast(waves[0].device.type, enabled=False):
            whole = self.encoder.whole([part for clip in parts for part in clip], self.states)
            return list(self.answers(*whole, list(map(len, parts)))[None].split(1, dim=1))

    def set_precision(self, precision: str, device: torch.device, is_plain: bool) -> None:
        self.encoder.set_precision(precision, device, is_plain)


class WithClassifier(Encoder):
    """The states of a classifier's encoder and then its `answer`, from one pass."""

    is_packed = True

    def __init__(self, classifier: PackedClassifier, labels: Sequence[str]) -> None:
        super().__init__()
        self.classifier, encoder = classifier, classifier.encoder
        self.answer = AnswerStates(labels, encoder.model.config.hidden_size)
        self.part_samples = encoder.part_samples
        self.min_samples, self.padded_samples = encoder.min_samples, encoder.padded_samples

    def encode(self, waves: list[Tensor], states: Sequence[int] | None) -> list[Tensor]:
        classifier, encoder = self.classifier, self.classifier.encoder
        parts = [encoder.parts_of(wave) for wave in waves]
        with torch.autocast(waves[0].device.type, enabled=False):
            stacked, lengths = encoder.whole([part for clip in parts for part in clip], None)
            needed = stacked[-len(classifier.states) :]
            answers = self.answer.write(classifier.answers(needed, lengths, list(map(len, parts))))
        stacked, lengths = encoder.of_clips(stacked, lengths, parts)
        spread = Packing(lengths, stacked.device).spread(answers).transpose(0, 1)
        stacked = torch.cat([stacked, spread])
        if states is not None and list(states) != list(range(len(stacked))):
            stacked = stacked.index_select(0, send(list(states), stacked.device))
        return list(stacked.split(lengths, dim=1))

    def encode_lone(self, wave: Tensor, states: Sequence[int]) -> Tensor:
        classifier, encoder = self.classifier, self.classifier.encoder
        stacked = encoder.whole_lone(wave, range(len(encoder.blocks()) + 1))
        needed = stacked[-len(classifier.states) :]
        logits = classifier.logits(needed, Lone(stacked.shape[1], wave.device))
        stacked, answer = encoder.of_lone(stacked, wave), self.answer.write(logits.log_softmax(1))
        spread = answer.transpose(0, 1).expand(-1, stacked.shape[1], -1)
        return torch.cat([stacked, spread]).index_select(0, send(list(states), wave.device))

    def set_precision(self, precision: str, device: torch.device, is_plain: bool) -> None:
        self.classifier.set_precision(precision, device, is_plain)


class MeanClassifier(PackedClassifier):
    """transformers' head of two linear layers. The mean over time can come before both."""

    def __init__(self, encoder: PackedEncoder, model: Any) -> None:
        super().__init__(encoder)
        self.projector, self.classifier = model.projector, model.classifier
        self.layer_weights = model.layer_weights if model.config.use_weighted_layer_sum else None

    @property
    def states(self) -> Sequence[int]:
        return super().states if self.layer_weights is None else range(len(self.layer_weights))

    def logits(self, stacked: Tensor, waves: Packing) -> Tensor:
        weights = self.layer_weights
        mixed = stacked[0] if weights is None else torch.tensordot(weights.softmax(0), stacked, 1)
        return self.classifier(self.projector(waves.means(mixed)))


class LanguageToken(PackedClassifier):
    """Whisper's first decoder step, for its language tokens alone."""

    def __init__(self, encoder: PackedEncoder, model: Any, tokens: list[int]) -> None:
        super().__init__(encoder)
        decoder, (start, *languages) = model.model.decoder, tokens
        self.layers, self.layer_norm = decoder.layers, decoder.layer_norm
        first = decoder.embed_tokens.weight[start] + decoder.embed_positions.weight[0]
        self.first = nn.Parameter(first.detach())
        self.languages = nn.Parameter(model.proj_out.weight[languages].detach())

    def logits(self, stacked: Tensor, waves: Packing) -> Tensor:
        # The decoder also attends to the frames of any padding, as it did in training.
        padded, is_padding = waves.padded(stacked[0]), waves.is_padding[:, None]
        rows, linear = self.first.expand(len(padded), -1), self._linear
        for layer in self.layers:
            own, norm = layer.self_attn, layer.self_attn_layer_norm
            # A lone token gives all its attention to itself.
            rows = rows + linear(linear(norm(rows), own.v_proj), own.out_proj)
            normed = layer.encoder_attn_layer_norm(rows)
            rows = rows + self._attend(layer.encoder_attn, normed, padded, is_padding)
            wide = layer.activation_fn(linear(layer.final_layer_norm(rows), layer.fc1))
            rows = rows + linear(wide, layer.fc2)
        return self.layer_norm(rows) @ self.languages.T

    def _attend(self, attention: Any, rows: Tensor, padded: Tensor, is_padding: Tensor) -> Tensor:
        """The one query is taken back through the key projection, and values are projected after
        they are averaged, so no frame is ever projected."""
        heads = attention.num_heads, attention.head_dim
        queries = self._linear(rows, attention.q_proj).unflatten(1, heads) * heads[1] ** -0.5
        folded = queries.transpose(0, 1) @ attention.k_proj.weight.unflatten(0, heads)
        logits = (folded.transpose(0, 1) @ padded.mT).masked_fill(is_padding, -torch.inf)
        means = (logits.softmax(dim=2) @ padded).transpose(0, 1)
        values = means @ attention.v_proj.weight.unflatten(0, heads).mT
        values = values.transpose(0, 1).flatten(1) + attention.v_proj.bias
        return self._linear(values, attention.out_proj)

    def _linear(self, rows: Tensor, layer: nn.Module) -> Tensor:
        return self.encoder.matmuls.linear(rows, layer, int8=False).float()
