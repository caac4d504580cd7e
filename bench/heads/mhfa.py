"""Multi-head factorised attentive pooling (Peng et al., 2023)."""

import torch
from torch import Tensor, nn

from ... import UserError
from .packing import pack
from .tdnn import full_precision


class Mhfa(nn.Module):
    """One mix of the states decides which frames count, and another what is taken from them."""

    def __init__(
        self,
        width: int,
        num_classes: int,
        num_states: int,
        heads: int = 8,
        compressed: int = 128,
        embedding_size: int = 256,
    ) -> None:
        super().__init__()
        if min(heads, compressed, embedding_size) < 1:
            raise UserError("The options of mhfa are sizes. Give numbers of at least 1.")
        self.mixes = nn.Parameter(torch.zeros(2, num_states))
        self.keys, self.values = nn.Linear(width, compressed), nn.Linear(width, compressed)
        self.queries = nn.Linear(compressed, heads, bias=False)  # softmax would cancel a bias
        self.embedding = nn.Linear(heads * compressed, embedding_size)
        self.classifier = nn.Linear(embedding_size, num_classes)

    def embed(self, clips: list[Tensor]) -> Tensor:
        """Map (states, frames, width) clips to (clips, embedding_size)."""
        states, packing = pack(clips, dim=1)
        for_keys, for_values = torch.tensordot(self.mixes.softmax(dim=1), states, 1)
        scores, values = self.queries(self.keys(for_keys)), self.values(for_values)
        with full_precision(values):
            scores, values = packing.padded(scores.float()), packing.padded(values.float())
            weights = scores.masked_fill(packing.is_padding[..., None], -torch.inf).softmax(dim=1)
            return self.embedding((weights.mT @ values).flatten(1))

    def forward(self, clips: list[Tensor]) -> Tensor:
        embeddings = self.embed(clips)
        with full_precision(embeddings):
            return self.classifier(embeddings)
