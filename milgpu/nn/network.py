"""The base class of the MIL networks, the two networks that score each instance by itself, and ensembles."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from milgpu.core.bags import Bags, BagsLike, as_batch
from milgpu.core.segments import bag_mean, bag_sum, per_instance
from milgpu.core.targets import Target, target_of_scores
from milgpu.nn.aggregators import MaxAggregator
from milgpu.runtime.errors import InputError


class Explanation(NamedTuple):
    """A network's outputs for some bags and their instances. With one output, logits have no last axis.

    Attributes
    ----------
    bag : tensor of shape (bags,) or (bags, outputs)
        The bags' logits.
    instance : tensor of shape (instances,) or (instances, outputs)
        The evidence for a class: the logits that each instance would get as a bag of one.
    attention : tensor of shape (instances,) or (instances, branches), or None
        How much each instance counts in its bag, whichever class it speaks for.
    """

    bag: Tensor
    instance: Tensor
    attention: Tensor | None = None


class Embeddings(NamedTuple):
    """What a network makes of some bags and of their instances, before its last layer.

    Attributes
    ----------
    bag : tensor of shape (bags, width), or a multiple of that width
    instance : tensor of shape (instances, width)
    """

    bag: Tensor
    instance: Tensor


class MILNetwork(nn.Module):
    """The base class of the networks: `network(bags)` gives the bags' logits.

    A subclass defines `explain`. It may override `forward`, where the bags' logits alone are cheaper, and `losses`,
    where its training loss is not simply that of the bags' logits. With `shift`, it starts from the rates of rare
    labels. In a learner, its methods get `Bags` of scaled features on the device, with the `coords` that were given.

    Attributes
    ----------
    learner_target : Target or None
        What the network predicts, which decides its loss. A learner sets it. Without one, logits of shape (rows,)
        stand for two classes, and those of shape (rows, outputs) for one class in each column.
    """

    learner_target: Target | None = None
    _logged: dict[str, Tensor | float] | None = None

    def explain(self, bags: BagsLike) -> Explanation:
        """Score bags and their instances.

        Parameters
        ----------
        bags : Bags, or a list of tensors of shape (size, features)

        Returns
        -------
        Explanation
        """
        raise NotImplementedError

    def forward(self, bags: BagsLike) -> Tensor:
        """The bags' logits, of shape (bags,) for one output and else (bags, outputs)."""
        logits = self.explain(bags).bag
        if logits.ndim != 1 and self.learner_target is not None and self.learner_target.n_outputs == 1:
            raise InputError(  # the loss would broadcast a column against the labels
                f"with one output, {type(self).__name__} must give logits of shape (bags,), not "
                f"{tuple(logits.shape)}; end it in a milgpu.nn.LinearScorer"
            )
        return logits

    def embed(self, bags: BagsLike) -> Embeddings:
        """The embeddings of bags and of their instances.

        By default an instance's is the output of the attribute `encoder`. A bag's is the sum of those under its
        attention weights, one branch after another, or without attention their mean.

        Parameters
        ----------
        bags : Bags, or a list of tensors of shape (size, features)

        Returns
        -------
        Embeddings
        """
        bags = as_batch(bags)
        encoder = getattr(self, "encoder", None)
        if encoder is None:
            raise InputError(f"{type(self).__name__} has no attribute encoder; give it a method embed")
        h = encoder(bags.x)
        attention = self.explain(bags).attention
        return Embeddings(bag_mean(h, bags) if attention is None else weighted_sums(h, attention, bags), h)

    def losses(self, bags: Bags, y: Tensor) -> Tensor:
        """The training loss of each bag.

        Parameters
        ----------
        bags : Bags
        y : tensor of shape (bags, ...)
            The labels' codes. Classes count from 0; for another target, see its `for_loss`.

        Returns
        -------
        tensor of shape (bags,)
        """
        return self.target_loss(self(bags), y)

    def log(self, name: str, values: Tensor | float) -> None:
        """Report a value from a training step. Its mean over the epoch goes into the history, and to TensorBoard.

        Outside a learner's training steps, this does nothing.

        Parameters
        ----------
        name : str
            One that begins with "loss/" is a part of the loss, and is weighted by bag as the loss is.
        values : tensor of shape (bags,), or a number
            Any other tensor stands for its mean.
        """
        if self._logged is not None:
            self._logged[name] = values.detach() if isinstance(values, Tensor) else values

    @contextmanager
    def logging(self) -> Iterator[dict[str, Tensor | float]]:
        """A context whose dict receives what `log` is given, by name."""
        logged: dict[str, Tensor | float] = {}
        vars(self)["_logged"] = logged
        try:
            yield logged
        finally:
            del vars(self)["_logged"]

    def shift(self, logits: Tensor) -> None:
        """Before training, raise every bag's logits by about these, of shape (outputs,). By default, do nothing."""

    def target_loss(self, logits: Tensor, y: Tensor) -> Tensor:
        """The target's loss for each row of logits, computed in at least float32.

        Parameters
        ----------
        logits : tensor of shape (rows,) or (rows, outputs)
        y : tensor of shape (rows,)
            The labels' codes.

        Returns
        -------
        tensor of shape (rows,)
        """
        return self._target_for(logits).loss(widened(logits), y)

    def _target_for(self, logits: Tensor) -> Target:
        return target_of_scores(logits) if self.learner_target is None else self.learner_target


def weighted_sums(h: Tensor, weights: Tensor, bags: Bags) -> Tensor:
    """Each bag's sum of `h`, of shape (instances, width), under each column of `weights`, side by side."""
    columns = weights.reshape(len(h), -1).to(h.dtype).unbind(1)
    return torch.cat([bag_sum(column[:, None] * h, bags) for column in columns], 1)


def widened(values: Tensor) -> Tensor:
    """The values in at least float32, which sums over a bag need under mixed precision."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


class BagNetwork(MILNetwork):
    """Scores each instance, then aggregates: mi-Net (Wang, Yan, Tang, Bai and Liu, Pattern Recognition 2018).

    The logits of a bag with instances x_1, ..., x_n are::

        aggregator(scorer(x_1), ..., scorer(x_n))

    Parameters
    ----------
    scorer : Module
        From (instances, features) to logits of shape (instances,) or (instances, outputs).
    aggregator : Module
        From those logits and the bags to logits of shape (bags,) or (bags, outputs). See `Aggregator`.
    """

    def __init__(self, scorer: nn.Module, aggregator: nn.Module) -> None:
        super().__init__()
        self.scorer = scorer
        self.aggregator = aggregator

    def explain(self, bags: BagsLike) -> Explanation:
        bags = as_batch(bags)
        logits = self._instance_logits(bags.x)
        return Explanation(self.aggregator(logits, bags), logits)

    def embed(self, bags: BagsLike) -> Embeddings:
        """An instance's embedding is what the scorer's last module takes.

        A bag's is a mean of those, in which each counts as much as its logit moves the bag's. So under the maximum it
        is the best instance's. Several outputs give one such mean after another.
        """
        bags = as_batch(bags)
        scorer = self.scorer
        encoder = scorer[:-1] if type(scorer) is nn.Sequential else getattr(scorer, "encoder", nn.Identity())
        h = encoder(bags.x)
        logits = self._instance_logits(bags.x).detach()
        pooled, slopes_of = torch.func.vjp(lambda own: self.aggregator(own, bags), logits)[:2]
        slopes = slopes_of(torch.ones_like(pooled))[0].abs() + torch.finfo(logits.dtype).tiny
        return Embeddings(weighted_sums(h, slopes / per_instance(bag_sum(slopes, bags), bags), bags), h)

    def _instance_logits(self, x: Tensor) -> Tensor:
        logits = widened(self.scorer(x))
        # A user's scorer may give its one output as a column.
        return logits.squeeze(1) if logits.ndim == 2 else logits


class SILNetwork(BagNetwork):
    """Single-instance learning (Ray and Craven, ICML 2005): every instance is trained on its bag's label.

    A bag scores as its best instance does, class by class. With instances x_1, ..., x_n and the label y::

        logits = max_j scorer(x_j)
        loss = mean_j loss(scorer(x_j), y)

    With more than two classes, an instance's logits are first made log probabilities, so that instances can be
    compared.

    Parameters
    ----------
    scorer : Module
        From (instances, features) to logits of shape (instances,) or (instances, outputs).
    aggregator : Module, optional
        Takes the place of the maximum.
    """

    def __init__(self, scorer: nn.Module, aggregator: nn.Module | None = None) -> None:
        super().__init__(scorer, aggregator or MaxAggregator())

    def _instance_logits(self, x: Tensor) -> Tensor:
        logits = super()._instance_logits(x)
        return self._target_for(logits).comparable(logits)

    def losses(self, bags: Bags, y: Tensor) -> Tensor:
        logits = self._instance_logits(bags.x)
        instance_y = y.index_select(0, bags.index)
        return bag_mean(self.target_loss(logits, instance_y), bags)


class AverageNetwork(MILNetwork):
    """The mean of several networks' logits, and of their attention weights.

    Parameters
    ----------
    members : iterable of MILNetwork
        Their outputs have the same shapes.

    Attributes
    ----------
    members : torch.nn.ModuleList
    """

    def __init__(self, members: Iterable[MILNetwork]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)

    def explain(self, bags: BagsLike) -> Explanation:
        bags = as_batch(bags)
        members: Iterable[Any] = self.members
        bag, instance, attention = zip(*(member.explain(bags) for member in members), strict=True)
        return Explanation(_mean(bag), _mean(instance), None if attention[0] is None else _mean(attention))

    def forward(self, bags: BagsLike) -> Tensor:
        bags = as_batch(bags)
        return _mean(member(bags) for member in self.members)

    def embed(self, bags: BagsLike) -> Embeddings:
        """The members' embeddings side by side, since each has a space of its own."""
        members: Iterable[Any] = self.members
        bag, instance = zip(*(member.embed(bags) for member in members), strict=True)
        return Embeddings(torch.cat(bag, 1), torch.cat(instance, 1))


def _mean(values: Iterable[Tensor]) -> Tensor:
    return torch.stack(list(values)).mean(0)
