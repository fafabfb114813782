"""A scikit-learn transformer of instances, as a transformer of bags."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, TransformerMixin, clone
from sklearn.utils.validation import check_is_fitted

from milgpu.core.alignment import by_bag_id
from milgpu.core.bags import Bags, BagsLike, SparseBags, as_bags
from milgpu.core.labels import as_labels
from milgpu.core.schema import Schema
from milgpu.core.targets import target_of_labels
from milgpu.data.matching import in_layout_of
from milgpu.preprocessing.columns import encoded, fit_encoded


class InstanceTransformer(TransformerMixin, BaseEstimator):
    """Lets a transformer of instances, such as PCA, stand before a learner in a `Pipeline`.

    Parameters
    ----------
    transformer : scikit-learn transformer
        It is fitted on all the training instances. One that needs labels gets each instance's bag's.

    Attributes
    ----------
    transformer_ : the fitted copy
    schema_ : Schema
        Of the training bags. New bags are matched to it by their features' names.

    Examples
    --------
    >>> from sklearn.decomposition import PCA
    >>> InstanceTransformer(PCA(2)).fit_transform([np.eye(3), np.ones((2, 3))])
    Bags(2 bags, 5 instances, 2 features, on cpu)
    """

    def __init__(self, transformer: Any) -> None:
        self.transformer = transformer

    def fit(self, bags: BagsLike, y: ArrayLike | None = None) -> Self:
        """Fit a copy of the transformer to the instances of some bags, with a label for each bag or without."""
        self._fit(bags, y)
        return self

    def fit_transform(self, bags: BagsLike, y: ArrayLike | None = None, **_: Any) -> Bags:
        """`fit` and `transform`. A training bag's own label has no part in what is learned for it from a raw table."""
        return self.transform(self._fit(bags, y))

    def _fit(self, bags: BagsLike, y: ArrayLike | None) -> Bags:
        """The training bags, with any features that had to be learned."""
        bags = as_bags(bags)
        labels = None if y is None else as_labels(by_bag_id(y, bags), bags.ids)
        if bags.schema.is_raw:
            everything = np.arange(len(bags))
            bags = fit_encoded(bags, everything, _signal(bags, labels), np.ones(len(bags)), everything)
        inherited = None if labels is None else np.repeat(labels, bags.sizes, 0)
        self.transformer_ = clone(self.transformer).fit(_instances(bags, bags.schema), inherited)
        self.schema_ = bags.schema
        return bags

    def transform(self, bags: BagsLike) -> Bags:
        """The same bags with transformed instances, whose features have no names."""
        check_is_fitted(self)
        bags = encoded(in_layout_of(bags, self.schema_), self.schema_)
        schema = bags.schema.of_labels()
        checked = Bags(
            self.transformer_.transform(_instances(bags, self.schema_)), bags.sizes, ids=bags.ids, schema=schema
        )
        return bags.with_features(checked.matrix, replace(checked.schema, names=None))


def _signal(bags: Bags, labels: np.ndarray | None) -> np.ndarray:
    """The labels as `Target.signal` gives them. Which class is positive does not matter here."""
    if labels is None:
        return np.zeros(len(bags))
    positive = labels[0] if labels.ndim == 1 and len(np.unique(labels)) == 2 else None
    target = target_of_labels(labels, positive, bags.schema.target, bags.schema.label_columns)
    return target.signal(target.encode(labels))


def _instances(bags: Bags, schema: Schema) -> Any:
    """A copy, since a transformer may work in place: a data frame if the dense features have names."""
    import pandas as pd

    if isinstance(bags, SparseBags):
        return bags.matrix.csr.copy()
    x = bags.x.detach().cpu().numpy().copy()
    return pd.DataFrame(x, columns=schema.names) if schema.names else x
