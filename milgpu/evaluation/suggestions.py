"""Which instances to label next."""

import numpy as np
from scipy.stats import rankdata

from milgpu.core.annotations import check_target, is_annotated
from milgpu.core.bags import BagsLike, as_bags
from milgpu.core.dataset import Dataset, labels_for
from milgpu.core.rules import SEED, at_least
from milgpu.learners.base.classifier import BagClassifier, check_classifier

WIDTH = 0.7  # the standard deviation of the logarithm of a suggested instance's rank


def suggest(model: BagClassifier, data: "Dataset | BagsLike", n: int, random_state: int | None = 0) -> np.ndarray:
    """Choose the instances whose labels would help a model most.

    The instances of a negative bag are known to be negative already, so they come from the positive bags. Those are
    ranked by their scores, and drawn from around the rank at which the model stops calling them positive: about two
    thirds lie within a factor of two of it. So the model is in doubt about them, and they are not all alike.

    Annotated instances are never chosen, and `instance_labels` are not read.

    Parameters
    ----------
    model : BagClassifier
        Fitted to two classes, usually on these same data.
    data : Dataset, or bags
        Without labels, the bags that the model calls positive take the place of the positive ones.
    n : int
        If the positive bags have fewer instances, the highest scores of the other bags follow.
    random_state : int or None

    Returns
    -------
    ndarray of shape (n,)
        Indices into the rows of `data.bags.x`. The first m of them are the suggestions for m. There are fewer than n
        only if no more instances lack an annotation.

    References
    ----------
    Settles, Craven and Ray, "Multiple-instance active learning", NIPS 2007.

    Examples
    --------
    >>> import milgpu
    >>> data = milgpu.fetch("digits")
    >>> model = milgpu.learners.MILR().fit(data.bags, data.labels)
    >>> suggest(model, data, 20).shape
    (20,)
    """
    at_least(0).check("n", n)
    SEED.check("random_state", random_state)
    check_classifier(model)._check_fitted()
    target = model.target_
    check_target(target, "suggest")
    data = data if isinstance(data, Dataset) else Dataset(as_bags(data))
    bags = data.bags
    bag_scores, scores = model.bag_and_instance_scores(bags)
    is_positive = bag_scores > 0 if data.labels is None else target.encode(labels_for(target, bags, data.labels)) == 1

    rng = np.random.default_rng(random_state)
    candidates = np.flatnonzero(is_positive.repeat(bags.sizes))
    candidates = candidates[rng.permutation(len(candidates))]  # so that ties fall at random
    log_ranks = np.log(rankdata(-scores[candidates], "ordinal"))
    # Each positive bag has a witness, and a model without cuts may call every instance one.
    n_flagged = int(np.count_nonzero(scores[candidates] > 0))
    n_called = max(min(n_flagged, len(candidates) // 2), int(is_positive.sum()), 1)
    log_chances = -(((log_ranks - np.log(n_called)) / WIDTH) ** 2) / 2 - log_ranks
    drawn = candidates[np.argsort(-log_chances - rng.gumbel(size=len(candidates)))]  # without replacement

    others = np.flatnonzero(~is_positive.repeat(bags.sizes))
    ordered = np.concatenate([drawn, others[np.argsort(-scores[others], kind="stable")]])
    return ordered[~is_annotated(bags)[ordered]][:n]
