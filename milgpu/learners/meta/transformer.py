"""A scikit-learn transformer of instances, as a transformer of bags."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, TransformerMixin, clone
from sklearn.utils.validation import check_is_fitted

from milgpu.core.alignment import by_bag_id
from milgpu.core.bags import Bags, BagsLike, as_bags
from milgpu.core.labels import as_labels
from milgpu.core.schema import Schema
from milgpu.data.matching import in_layout_of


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
        bags = as_bags(bags)
        inherited = None if y is None else np.repeat(as_labels(by_bag_id(y, bags), bags.ids), bags.sizes, 0)
        self.transformer_ = clone(self.transformer).fit(_instances(bags, bags.schema), inherited)
        self.schema_ = bags.schema
        return self

    def transform(self, bags: BagsLike) -> Bags:
        """The same bags with transformed instances, whose features have no names."""
        check_is_fitted(self)
        bags = in_layout_of(bags, self.schema_)
        schema = bags.schema.of_labels()
        checked = Bags(
            self.transformer_.transform(_instances(bags, self.schema_)), bags.sizes, ids=bags.ids, schema=schema
        )
        return bags.with_features(checked.x, replace(checked.schema, names=None))


def _instances(bags: Bags, schema: Schema) -> Any:
    """A copy, since a transformer may work in place: a data frame if the features have names."""
    import pandas as pd

    x = bags.x.detach().cpu().numpy().copy()
    return pd.DataFrame(x, columns=schema.names) if schema.names else x
