"""Maps from `(instances, features)` to logits: `(instances,)` for one output, else `(instances, outputs)`."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from milgpu.nn import fused

LAYER = [nn.Linear, nn.ReLU, nn.Dropout]


class LinearScorer(nn.Linear):
    def __init__(self, in_features: int, outputs: int = 1) -> None:
        super().__init__(in_features, outputs)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input).squeeze(-1)


class MLPEncoder(nn.Sequential):
    """ReLU layers of the `hidden` widths, with dropout. It gives `(instances, hidden[-1])` embeddings.

    It has no batch normalisation, which would make a bag's score depend on the bags beside it.
    """

    def __init__(self, in_features: int, hidden: Sequence[int] = (128,), dropout: float = 0.0) -> None:
        super().__init__()
        for before, after in pairwise([in_features, *hidden]):
            self.extend([nn.Linear(before, after), nn.ReLU(inplace=True), nn.Dropout(dropout)])

    def forward(self, input: Tensor) -> Tensor:
        parts: list[Any] = list(self)
        unchanged = [type(part) for part in parts] == LAYER * (len(parts) // 3)
        if not (fused.applies(input, *parts) and unchanged and all(dropout.p < 1 for dropout in parts[2::3])):
            return super().forward(input)
        from milgpu.nn.fused.layer import Layer

        for linear, dropout in zip(parts[::3], parts[2::3], strict=True):
            input = Layer.apply(input, linear.weight, linear.bias, dropout.p)
        return input


class MLPScorer(nn.Module):
    """An `MLPEncoder` (`encoder`), then a linear scorer (`head`)."""

    def __init__(
        self, in_features: int, hidden: Sequence[int] = (128,), outputs: int = 1, dropout: float = 0.0
    ) -> None:
        super().__init__()
        self.encoder = MLPEncoder(in_features, hidden, dropout)
        self.head = LinearScorer([in_features, *hidden][-1], outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.encoder(x))
