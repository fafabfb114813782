"""Modules that treat each instance by itself: scorers give its logits, and encoders its embedding.

Each keeps its constructor's arguments in the dict `_arguments`, so that a search can build a like module with some of
them changed: `type(module)(**module._arguments)`.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from milgpu.nn.dropout import dropped, later_keys

# Adam moves every weight at about one speed, so without this a covariate would lag far behind a wide embedding.
# Stored weights depend on it.
COVARIATE_GAIN = 30.0
LAYER = [nn.Linear, nn.ReLU, nn.Dropout]  # the modules that make one layer of an `MLPEncoder`
FEWEST_FUSED_ROWS = 256  # fewer do not repay loading the compiled code


class LinearScorer(nn.Linear):
    """The logits `W x + b` of each instance.

    It maps (instances, in_features) to (instances,) for one output, and else to (instances, outputs).

    Parameters
    ----------
    in_features : int
    outputs : int
        1 for two classes; else the number of classes.
    """

    def __init__(self, in_features: int, outputs: int = 1) -> None:
        super().__init__(in_features, outputs)
        self._arguments: dict[str, Any] = {"in_features": in_features, "outputs": outputs}

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input).squeeze(-1)


class MLPEncoder(nn.Sequential):
    """Layers `dropout(relu(W x + b))`, from (instances, in_features) to embeddings of shape (instances, hidden[-1]).

    It has no batch normalisation, which would make a bag's score depend on the bags beside it.

    Parameters
    ----------
    in_features : int
    hidden : sequence of int
        The width of each layer. With none, the embeddings are the features.
    dropout : float
        The probability that a unit is dropped in training.
    """

    keys: Tensor | None = None  # of the rows of the next input, as in `nn.dropout`; a learner sets them as it trains

    def __init__(self, in_features: int, hidden: Sequence[int] = (128,), dropout: float = 0.0) -> None:
        super().__init__()
        self._arguments: dict[str, Any] = {"in_features": in_features, "hidden": hidden, "dropout": dropout}
        for width_in, width_out in pairwise([in_features, *hidden]):
            self.extend([nn.Linear(width_in, width_out), nn.ReLU(inplace=True), nn.Dropout(dropout)])

    def forward(self, input: Tensor) -> Tensor:
        modules: list[Any] = list(self)
        is_fused = can_fuse(input, *modules) and self.is_as_built()
        if input.dtype == torch.bfloat16 and input.device.type == "cpu" and modules and not is_fused:
            input = input.to(modules[0].weight.dtype)
        dtype = input.dtype
        keys = self.keys
        if keys is None and is_fused:  # in a user's own loop, the masks follow torch's global generator
            keys = later_keys(torch.randint(2**62, ()), torch.arange(len(input)))
        is_training = all(module.training for module in modules)
        if keys is None or keys.shape != input.shape[:-1] or not (is_training and self.is_as_built()):
            return super().forward(input)

        first_unit = 0
        for linear, relu, dropout in zip(modules[::3], modules[1::3], modules[2::3], strict=True):
            if is_fused:
                from milgpu.nn.fused import Layer

                input = Layer.apply(input, linear.weight, linear.bias, keys, first_unit, dropout.p, dtype)
            else:
                input = dropped(relu(linear(input)), keys, first_unit, dropout.p)
            first_unit += linear.out_features
        return input

    def is_as_built(self) -> bool:
        """Whether the modules, some of which a user may have changed, are the usual ones."""
        modules: list[Any] = list(self)
        if [type(module) for module in modules] != LAYER * (len(modules) // 3):
            return False
        return all(dropout.p < 1 and not dropout._forward_hooks for dropout in modules[2::3])


class MLPScorer(nn.Module):
    """The logits `head(encoder(x))` of each instance.

    It maps (instances, in_features) to (instances,) for one output, and else to (instances, outputs).

    Parameters
    ----------
    in_features : int
    hidden : sequence of int
        The width of each of the encoder's layers.
    outputs : int
        1 for two classes; else the number of classes.
    dropout : float
        The probability that a hidden unit is dropped in training.

    Attributes
    ----------
    encoder : MLPEncoder
    head : LinearScorer
    """

    def __init__(
        self, in_features: int, hidden: Sequence[int] = (128,), outputs: int = 1, dropout: float = 0.0
    ) -> None:
        super().__init__()
        self._arguments: dict[str, Any] = {
            "in_features": in_features,
            "hidden": hidden,
            "outputs": outputs,
            "dropout": dropout,
        }
        widths = [in_features, *hidden]
        self.encoder = MLPEncoder(in_features, hidden, dropout)
        self.head = LinearScorer(widths[-1], outputs)

    def forward(self, x: Tensor) -> Tensor:
        """Logits of shape (instances,) or (instances, outputs), for `x` of shape (instances, in_features)."""
        return self.head(self.encoder(x))


class CovariateEncoder(nn.Module):
    """Encodes all but the last few columns of its input, and puts those, the covariates, after the embedding.

    They are the same throughout a bag, so under any weighted mean they come out beside the bag's embedding.

    Parameters
    ----------
    encoder : Module
        From (instances, features) to (instances, width).
    width : int
        Of its embeddings.
    n_covariates : int
    padding : int
        Columns of zeros to follow, for a network that needs a certain width.
    gain : float
        A factor on the covariates.
    """

    def __init__(
        self, encoder: nn.Module, width: int, n_covariates: int, padding: int = 0, gain: float = COVARIATE_GAIN
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.width = width
        self.n_covariates = n_covariates
        self.padding = padding
        self.gain = gain

    @torch.no_grad()
    def mute(self, network: nn.Module) -> None:
        """Zero the covariates' weights in the layers of a new network that take this module's output.

        A random weight would give a covariate a strong effect, of either sign, which a short fit could not undo.
        """
        own = set(self.modules())
        whole = self.width + self.n_covariates + self.padding
        for layer in network.modules():
            if isinstance(layer, nn.Linear) and layer not in own and layer.in_features % whole == 0:
                layer.weight.unflatten(1, (-1, whole))[..., self.width :] = 0

    def forward(self, x: Tensor) -> Tensor:
        """From shape (instances, features + covariates) to (instances, width + covariates + padding)."""
        h = self.encoder(x[:, : -self.n_covariates].contiguous())
        covariates = self.gain * x[:, -self.n_covariates :]
        return torch.cat([h, nn.functional.pad(covariates.to(h.dtype), (0, self.padding))], 1)


class PatchEncoder(nn.Module):
    """Gives a user's encoder patches of shape (instances, channels, height, width), as torch's layers take them."""

    def __init__(self, encoder: nn.Module, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.encoder = encoder
        self.shape = shape

    def forward(self, x: Tensor) -> Tensor:
        return self.encoder(x.unflatten(1, self.shape).permute(0, 3, 1, 2))


def can_fuse(x: Tensor, *replaced: nn.Module) -> bool:
    """Whether a layer of `nn.fused` may stand in for some modules.

    It may in eager training on the CPU, on enough rows, and where no hook would go uncalled. The weights must have full
    precision. So must the rows, outside autocast, unless they are in bfloat16.

    Parameters
    ----------
    x : tensor of shape (instances, features)
        The modules' input.
    *replaced : Module

    Returns
    -------
    bool
    """
    weights = (weight for module in replaced for weight in module.parameters())
    is_rounded = x.dtype == torch.bfloat16 and all(weight.dtype == torch.float32 for weight in weights)
    return (
        not torch.compiler.is_compiling()
        and x.device.type == "cpu"
        and x.ndim == 2
        and len(x) >= FEWEST_FUSED_ROWS
        and (is_rounded or (x.dtype in (torch.float32, torch.float64) and not torch.is_autocast_enabled("cpu")))
        and torch.is_grad_enabled()
        and all(own.training and not has_hooks(own) for module in replaced for own in module.modules())
    )


def has_hooks(module: nn.Module) -> bool:
    """Whether torch calls other functions in the module's forward or backward pass, its children aside."""
    forward_hooks = module._forward_hooks or module._forward_pre_hooks
    return bool(forward_hooks or module._backward_hooks or module._backward_pre_hooks)
