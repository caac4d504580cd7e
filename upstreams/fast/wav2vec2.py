"""The wav2vec2, HuBERT and WavLM families on the fast path."""

from typing import Any

import torch
from torch import Tensor

from .attention import distances
from .cnn import Cnn
from .encoder import Block, Dropouts, PackedEncoder
from .packing import Packing, concatenated, groups


class PackedWav2Vec2(PackedEncoder):
    def __init__(self, model: Any, standardise: bool, epsilon: float = 1e-7) -> None:
        config = model.config
        rates = config.hidden_dropout, config.attention_dropout, config.activation_dropout
        super().__init__(model, config.do_stable_layer_norm, Dropouts(*rates))
        self._cnn = Cnn(model.feature_extractor.conv_layers, standardise, epsilon)
        self.min_samples = self._cnn.min_samples

    @staticmethod
    def supports(config: Any) -> bool:
        return (
            config.model_type in ("wav2vec2", "hubert", "wavlm")
            and config.hidden_act == config.feat_extract_activation == "gelu"
            and not getattr(config, "conv_pos_batch_norm", False)
        )

    @property
    def stack(self) -> Any:
        return self.model.encoder

    def block_modules(self, layer: Any) -> Block:
        return Block(
            layer.attention,
            layer.layer_norm,
            layer.feed_forward.intermediate_dense,
            layer.feed_forward.output_dense,
            layer.final_layer_norm,
            getattr(layer, "adapter_layer", None),
        )

    def embed(self, waves: list[Tensor]) -> tuple[Tensor, list[int]]:
        device, layers = waves[0].device, self.model.feature_extractor.conv_layers
        grouped = groups(waves, self.matmuls.joins_clips(device))
        frames = concatenated([self._cnn(own, layers, self.matmuls) for own in grouped]).float()
        lengths = list(map(self._cnn.num_frames, waves))
        frames, conv = self._projected(frames), self.stack.pos_conv_embed.conv
        positions, _ = self.matmuls.padded_conv(frames, Packing(lengths, device), conv)
        return self._with_positions(frames, positions), lengths

    def embed_lone(self, wave: Tensor) -> Tensor:
        frames = self._projected(self._cnn.lone(wave, self.model.feature_extractor.conv_layers))
        return self._with_positions(frames, self.stack.pos_conv_embed(frames[None])[0])

    def _projected(self, frames: Tensor) -> Tensor:
        projection = self.model.feature_projection
        if hasattr(projection, "layer_norm"):
            frames = projection.layer_norm(frames)
        return projection.dropout(self.matmuls.linear(frames, projection.projection, int8=False))

    def _with_positions(self, frames: Tensor, positions: Tensor) -> Tensor:
        frames = frames.float() + positions
        return frames if self.pre_norm else self.stack.layer_norm(frames)

    def bias_by_distance(self, lengths: list[int], device: torch.device) -> Tensor | None:
        """WavLM's relative position bias, which all blocks share."""
        first = self.stack.layers[0].attention
        if not hasattr(first, "rel_attn_embed"):
            return None
        values = first.rel_attn_embed(first._relative_positions_bucket(distances(lengths, device)))
        return values.T.to(self.matmuls.dtype).contiguous()

    def bias_gates(self, attention: Any, frames: Tensor) -> Tensor | None:
        if not hasattr(attention, "gru_rel_pos_linear"):
            return None
        by_head = frames.unflatten(1, (attention.num_heads, -1))
        logits = self.matmuls.linear(by_head, attention.gru_rel_pos_linear, int8=False)
        update, reset = logits.unflatten(2, (2, 4)).sum(3, dtype=torch.float32).sigmoid().unbind(2)
        gates = torch.addcmul(2 - update, update * reset, attention.gru_rel_pos_const.flatten())
        return gates.T.to(self.matmuls.dtype).contiguous()
