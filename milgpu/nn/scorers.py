"""Maps from `(instances, features)` to logits: `(instances,)` for one output, else `(instances, outputs)`."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn


class LinearScorer(nn.Linear):
    def __init__(self, in_features: int, outputs: int = 1) -> None:
        super().__init__(in_features, outputs)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input).squeeze(-1)


class MLPScorer(nn.Module):
    """ReLU layers of the `hidden` widths (`encoder`), then a linear scorer (`head`).

    It has no batch normalisation, which would make a bag's score depend on the bags beside it.
    """

    def __init__(
        self, in_features: int, hidden: Sequence[int] = (128,), outputs: int = 1, dropout: float = 0.0
    ) -> None:
        super().__init__()
        widths = [in_features, *hidden]
        self.encoder = nn.Sequential()
        for before, after in pairwise(widths):
            self.encoder.extend([nn.Linear(before, after), nn.ReLU(inplace=True), nn.Dropout(dropout)])
        self.head = LinearScorer(widths[-1], outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.encoder(x))
