"""Why an instance scored as it did: each feature's share in its score.

The shares are Shapley's values. They divide the difference between the instance's score and that of a *typical*
instance, which has each feature's median in training, and each text column's commonest level.

References
----------
Štrumbelj and Kononenko, "Explaining prediction models and individual predictions with feature contributions",
Knowledge and Information Systems 41, 2014.
"""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import scipy.sparse
import torch

from milgpu.core.arrays import as_array
from milgpu.core.bags import Bags, BagsLike, SparseBags, as_bags
from milgpu.core.covariates import Covariates
from milgpu.core.deferred import blocks_of_bags
from milgpu.core.departures import Departures, departures
from milgpu.core.labels import find_labels
from milgpu.core.rules import at_least
from milgpu.core.schema import Schema
from milgpu.core.sparse import SparseMatrix
from milgpu.evaluation.importance import features_of
from milgpu.learners.base import BagClassifier, Learner
from milgpu.learners.base.classifier import check_classifier
from milgpu.learners.meta.wrapper import scores_at
from milgpu.preprocessing.outliers import sample_rows
from milgpu.preprocessing.scaling import Scaler, SparseScaler
from milgpu.runtime import monitor
from milgpu.runtime.caller import isolated
from milgpu.runtime.errors import DataWarning, InputError, listed
from milgpu.runtime.limits import check_fits

if TYPE_CHECKING:
    import pandas as pd

CONTEXT = "(rest of the bag)"
MOST_FEATURES = 500  # that are tried one by one in an instance
TRIALS = 64  # scores for an instance, up to which more orders of its features are tried
TRIED_VALUES = 2**23  # at a time
SAMPLED_VALUES = 2**22  # from which the typical instance is found, for a model that does not know it
ROUNDING = 1e-6  # of the scores' size, within which exact shares add up
SINGLE_ROUNDING = 1e-3  # and within which a network's two scores of one instance agree


@isolated()
def reasons(model: BagClassifier, bags: BagsLike, of: Any = None, most_features: int = MOST_FEATURES) -> "pd.DataFrame":
    """Each feature's share in each instance's score, for any fitted learner.

    A row adds up to the instance's score less `frame.attrs["baseline"]`, which is the score of a typical instance: one
    with each feature's median in training. A positive share raises the score.

    The shares are exact for linear models and for boosted trees. For any other model they are estimated, by changing
    the typical instance into this one a feature at a time, in some random orders and in their reverses. That takes 64
    scores for each instance, or two for each feature if that is more. `frame.attrs["is_exact"]` says which it was.

    Parameters
    ----------
    model : BagClassifier
    bags : Bags, or a list of arrays of shape (size, features)
    of : label, optional
        With more than two classes, or several labels, the one whose score is explained. By default it is each
        instance's highest, and the baseline is a dict with that of each class or label.
    most_features : int
        An estimate changes this many features one by one: those in which the instance is least typical. The others
        are changed together, and divide what that does by how untypical each is.

    Returns
    -------
    DataFrame
        A row for each instance, in the order of `instance_scores`, and a column for each column of your table,
        covariates included. It is sparse if the bags are. Where an instance's score depends on the other instances, as
        under `Smoothed` or `SmMIL`, the column "(rest of the bag)" has their share.

    Examples
    --------
    >>> import milgpu
    >>> data = milgpu.fetch("digits")
    >>> model = milgpu.learners.MILR().fit(data.bags, data.labels)
    >>> shares = reasons(model, data.bags[:3])
    >>> np.allclose(shares.sum(axis=1) + shares.attrs["baseline"], model.instance_scores(data.bags[:3]))
    True
    """
    import pandas as pd

    at_least(1).check("most_features", most_features)
    check_classifier(model)._check_fitted()
    bags = matched(model, as_bags(bags), compare=True)
    explainer = Explainer(model, bags, most_features)
    names = explainer.names
    is_sparse = isinstance(bags, SparseBags)
    if not is_sparse:
        check_fits("the reasons", (bags.n_instances, len(names)), 8, "ask for those of fewer bags")
    scores = explainer.scores(bags)
    columns = scores.argmax(1) if of is None else np.full(len(scores), _column_of(model, of, scores.shape[1]))
    parts = []
    with monitor.progress("reasons", len(bags)) as advance:
        for place, block in [(slice(0, len(bags)), bags)] if is_sparse else blocks_of_bags(bags):
            own = explainer.shares(block.singletons(), columns[bags.rows_of(place)])
            parts.append(own if is_sparse else own.toarray())
            advance(len(block))
    shares = parts[0] if is_sparse else np.concatenate(parts)
    frame = _sparse_frame(shares, names) if is_sparse else pd.DataFrame(shares, columns=names)

    context = scores[np.arange(len(scores)), columns] - explainer.baselines[columns] - shares.sum(1)
    if np.abs(context).max() > SINGLE_ROUNDING * np.ptp(np.append(scores, explainer.baselines)) + ROUNDING:
        frame = pd.concat([frame, pd.Series(context, name=CONTEXT)], axis=1)
    if of is None and scores.shape[1] > 1:
        frame.attrs["baseline"] = dict(zip(model.target_.output_names, explainer.baselines.tolist(), strict=True))
    else:
        frame.attrs["baseline"] = float(explainer.baselines[columns[0]])
    frame.attrs["is_exact"] = explainer.is_exact
    return frame


def matched(model: BagClassifier, bags: Bags, compare: bool = False) -> Bags:
    """Some bags in a model's layout. With `compare`, it warns if they are far unlike its training bags."""
    return bags if model.capabilities.through_fit else model._matched(bags, compare)


def _column_of(model: BagClassifier, of: Any, n_columns: int) -> int:
    if n_columns == 1:
        raise InputError("this model has one score for an instance; leave out of=")
    names = model.target_.output_names
    (column,) = find_labels([of], names)
    if column < 0:
        raise InputError(f"of={of!r} is none of the model's {listed(names, 12)}")
    return column


def _sparse_frame(shares: scipy.sparse.csr_array, names: list[str]) -> "pd.DataFrame":
    """In `DataFrame.sparse.from_spmatrix`, what a matrix of floats leaves out would be NaN."""
    import pandas as pd

    by_column = scipy.sparse.csc_matrix(shares)
    columns = [pd.arrays.SparseArray.from_spmatrix(by_column[:, number]) for number in range(len(names))]
    return pd.DataFrame(dict(zip(names, columns, strict=True)), copy=False)


class _Term(NamedTuple):
    """One of the learners whose weighted scores add up to a model's, and the column of its scores that counts."""

    weight: float
    learner: Any
    column: int


def _terms(model: BagClassifier, column: int, weight: float = 1.0) -> Iterator[_Term]:
    parts = [] if model.capabilities.through_fit else model._parts(column)
    if parts is None or model.capabilities.through_fit:
        yield _Term(weight, model, column)
    for part_weight, part, part_column in parts or ():
        yield from _terms(part, part_column, weight * part_weight)


class Explainer:
    """Finds the shares of one model's scores.

    Parameters
    ----------
    model : BagClassifier
    bags : Bags
        In the model's layout. They show what is typical, if the model does not know.
    most_features : int
        As in `reasons`.

    Attributes
    ----------
    names : list of str
        The user's columns, each of which gets a share.
    baselines : ndarray of shape (columns of scores,)
        The typical instance's scores.
    is_exact : bool
        Whether all the shares so far are.
    """

    def __init__(self, model: BagClassifier, bags: Bags, most_features: int) -> None:
        self.model = model
        self.most_features = most_features
        self.is_exact = True
        first = matched(model, bags.parts(np.zeros(1, np.int64), np.ones(1, np.int64)).loaded())
        n_columns = self.scores(first).shape[1]
        learners = (term.learner for column in range(n_columns) for term in _terms(model, column))
        learner = next(filter(_is_open, learners), None)
        self.typical, self.spreads = _typical_of_data(first, bags) if learner is None else _typical_of(learner, first)
        self.names = [feature.name for feature in features_of(self.typical)]
        self.baselines = self.scores(self.typical)[0]

    def scores(self, bags: Bags, learner: BagClassifier | None = None) -> np.ndarray:
        """The model's scores of some instances, or those of a learner inside it, of shape (instances, columns)."""
        with warnings.catch_warnings(action="ignore", category=DataWarning):  # that made-up instances are strange
            return scores_at(learner or self.model, bags, ["instance"])["instance"].reshape(bags.n_instances, -1)

    def shares(self, singles: Bags, columns: np.ndarray) -> scipy.sparse.csr_array:
        """The shares of some bags of one, of shape (instances, names), each in one of the `columns` of the scores."""
        parts = []
        for column in np.unique(columns).tolist():
            own = singles.take(np.flatnonzero(columns == column))
            total = scipy.sparse.csr_array((len(own), len(self.names)))
            for term in _terms(self.model, column):
                total = total + term.weight * self._of_term(term, own)
            parts.append(self._adding_up(total, self.scores(own)[:, column] - self.baselines[column]))
        return scipy.sparse.vstack(parts, "csr")[np.argsort(np.argsort(columns, kind="stable"))]

    def _adding_up(self, shares: scipy.sparse.csr_array, totals: np.ndarray) -> scipy.sparse.csr_array:
        """A calibration or a vote bends the sum of the terms. What that changes is divided by the shares' sizes."""
        rest = totals - shares.sum(1)
        self.is_exact &= self._is_rounding(rest, totals)
        sizes = abs(shares)
        return shares + scipy.sparse.diags_array(rest / np.maximum(sizes.sum(1), 1e-100)) @ sizes

    def _is_rounding(self, errors: np.ndarray, totals: np.ndarray) -> bool:
        return bool(np.abs(errors).max() <= ROUNDING * (np.abs(totals).max() + np.abs(self.baselines).max()))

    def _of_term(self, term: _Term, singles: Bags) -> scipy.sparse.csr_array:
        learner = term.learner
        typical = matched(learner, self.typical)
        singles = _in_layout_of(typical, matched(learner, singles))
        players = {name: number for number, name in enumerate(self.names)}
        player_of_feature = _player_of_feature(typical, players)
        baseline = self.scores(typical, learner)[0, term.column]

        if _is_open(learner) and learner._has_exact_shares():
            x, typical_x = (_host_matrix(learner._preprocessed(own)) for own in (singles, typical))
            blocks = departures(x, _first_row(typical_x), player_of_feature)
            shares = self._joined([(block, learner._exact_shares(block)) for _, block in blocks])
            totals = self.scores(singles, learner)[:, term.column] - baseline
            if self._is_rounding(totals - shares.sum(1), totals):  # a subclass may score in another way
                return shares

        self.is_exact = False
        x = _with_covariates(singles)
        trials = min(len(self.names), self.most_features) + 1
        most_rows = None if isinstance(x, SparseMatrix) else max(1, TRIED_VALUES // (trials * x.shape[1]))
        typical_x = _first_row(_with_covariates(typical))
        spreads = self.spreads if typical.schema.names == self.typical.schema.names else np.ones(len(typical_x))
        estimates = []
        for rows, block in departures(x, typical_x, player_of_feature, most_rows):
            trial = _Trial(self, term, singles[rows], block)
            estimates.append((block, trial.shares(block.differences / spreads[block.features], baseline)))
        return self._joined(estimates)

    def _joined(self, blocks: list[tuple[Departures, np.ndarray]]) -> scipy.sparse.csr_array:
        """From each block's shares, of shape (rows, its players), those of all."""
        parts = []
        for block, shares in blocks:
            own = scipy.sparse.csr_array(shares)
            shape = (len(shares), len(self.names))
            parts.append(scipy.sparse.csr_array((own.data, block.players[own.indices], own.indptr), shape))
        return scipy.sparse.vstack(parts, "csr")


class _Trial:
    """The estimate of one learner's shares in a block of instances, from its scores of mixtures with the typical."""

    def __init__(self, explainer: Explainer, term: _Term, singles: Bags, block: Departures) -> None:
        self.explainer = explainer
        self.term = term
        self.singles = singles
        self.block = block

    def shares(self, distances: np.ndarray, baseline: float) -> np.ndarray:
        """Of shape (rows, players). `distances` are those from the typical row, in each feature's spread."""
        n_players = len(self.explainer.names)
        sizes = self.block.by_player(np.nan_to_num(np.abs(distances), nan=1.0))  # a gap is somewhat untypical
        most = min(self.explainer.most_features, max(1, TRIED_VALUES // self.block.x.shape[1]))
        n_alone = min(most, max(1, int(np.count_nonzero(sizes, axis=1).max())))
        alone = np.argsort(-sizes, axis=1, kind="stable")[:, :n_alone]
        np.put_along_axis(sizes, alone, 0.0, axis=1)
        n_steps = n_alone + bool(sizes.any())  # the last one, if it is needed, takes all the other players
        of_last_step = sizes / np.maximum(sizes.sum(1, keepdims=True), 1e-100)
        step_of_player = np.full(sizes.shape, n_steps - 1)
        np.put_along_axis(step_of_player, alone, np.arange(n_alone), axis=1)

        # The orders belong to the players, so that an instance's shares do not depend on the instances beside it.
        times = np.random.default_rng(0).uniform(-1, 1, (max(1, TRIALS // (2 * n_players)), n_players))
        gains = np.zeros((len(sizes), n_steps))
        for of_players in (*times, *-times):
            of_steps = np.column_stack([of_players[self.block.players][alone], np.zeros(len(sizes))])[:, :n_steps]
            gains += self._gains(np.argsort(np.argsort(of_steps, axis=1), axis=1), step_of_player, baseline)
        gains /= 2 * len(times)
        shares = of_last_step * gains[:, -1:]
        np.put_along_axis(shares, alone, gains[:, :n_alone], axis=1)
        return shares

    def _gains(self, turn_of_step: np.ndarray, step_of_player: np.ndarray, baseline: float) -> np.ndarray:
        """What each step adds to the score when it comes in its turn. Both have the shape (rows, steps)."""
        block = self.block
        n_rows, n_steps = turn_of_step.shape
        turn_of_column = np.take_along_axis(turn_of_step, step_of_player, axis=1)[:, block.player_of_column]
        is_changed = turn_of_column[:, None] <= np.arange(n_steps)[:, None]  # (rows, turns, columns)
        mixtures = np.where(is_changed, block.x[:, None], block.typical[block.features].astype(block.x.dtype))
        bags = self._as_bags(mixtures.reshape(n_rows * n_steps, -1), np.arange(n_rows).repeat(n_steps))
        scores = self.explainer.scores(bags, self.term.learner)[:, self.term.column].reshape(n_rows, n_steps)
        return np.take_along_axis(np.diff(scores, prepend=baseline), turn_of_step, axis=1)

    def _as_bags(self, mixtures: np.ndarray, sources: np.ndarray) -> Bags:
        """Rows in the block's columns as bags of one, with all else that belongs to the instances `sources`."""
        singles = self.singles
        width = singles.n_features
        bags = singles.with_features(torch.empty((len(singles), 0)))[sources]
        x: Any = mixtures
        if isinstance(singles, SparseBags):
            own = scipy.sparse.csr_array(mixtures)
            shape = (len(mixtures), len(self.block.typical))
            x = scipy.sparse.csr_array((own.data, self.block.features[own.indices], own.indptr), shape)
        if singles.covariates is not None:
            values = x[:, width:].toarray() if isinstance(singles, SparseBags) else x[:, width:].astype(np.float64)
            bags.covariates = replace(singles.covariates, values=values)
        if isinstance(singles, SparseBags):
            return bags.with_features(SparseMatrix(x[:, :width]), singles.schema)
        return bags.with_features(torch.from_numpy(x[:, :width]).to(singles.x).contiguous(), singles.schema)


def _is_open(model: BagClassifier) -> bool:
    """Whether a model is a learner that scores the bags as it is given them, after its own preprocessing."""
    return isinstance(model, Learner) and not model.capabilities.through_fit


def _typical_of(learner: Learner, first: Bags) -> tuple[Bags, np.ndarray]:
    """A learner's typical instance as a bag of one, and the spread of each feature and covariate.

    `first` is any bag of one that it can score.
    """
    first = learner._matched(first, compare=False)
    values, spreads = _medians(learner.scaler_, learner.schema_)
    typical = first.with_features(torch.from_numpy(values[None]).to(first.x), first.schema)
    typical.covariates = None
    if (covariates := learner._covariate_scaler()) is not None:
        values, more_spreads = _medians(covariates.scaler, covariates.schema)
        typical.covariates = Covariates(values[None], covariates.schema)
        spreads = np.append(spreads, more_spreads)
    return typical, np.where(spreads > 0, spreads, 1.0)


def _medians(scaler: Scaler, schema: Schema) -> tuple[np.ndarray, np.ndarray]:
    """Each feature's typical value in training, and its spread. A scaler without ranges has its mean at best."""
    if isinstance(scaler, SparseScaler) and scaler.of_dense is not None:
        values, spreads = scaler.shift.copy(), scaler.scale.copy()
        values[scaler.dense], spreads[scaler.dense] = _medians(scaler.of_dense, Schema())
        return values, spreads
    if scaler.ranges is None:
        return scaler.shift, scaler.scale
    values = np.nan_to_num(scaler.ranges.median)
    features = schema.features()
    for column in schema.levels:
        own = np.array(list(features[column].values()))
        values[own] = own == own[scaler.ranges.zeros[own].argmin()]
    return values, scaler.ranges.spread


def _typical_of_data(first: Bags, bags: Bags) -> tuple[Bags, np.ndarray]:
    """`_typical_of` from the bags that are to be explained. Of sparse rows, the typical one is empty."""
    if isinstance(bags, SparseBags):
        x = np.zeros((1, bags.n_features))
    else:
        x = as_array(sample_rows(bags, max(1, SAMPLED_VALUES // bags.n_features)))
    parts = [x] if bags.covariates is None else [x, bags.covariates.values]
    medians = [np.ma.median(np.ma.masked_invalid(part), 0).filled(0.0)[None] for part in parts]
    spreads = np.concatenate([np.ma.masked_invalid(part).std(0).filled(0.0) for part in parts])
    typical = first.with_features(torch.from_numpy(medians[0]).to(first.x), first.schema)
    typical.covariates = bags.covariates and replace(bags.covariates, values=medians[-1])
    return typical, np.where(spreads > 0, spreads, 1.0)


def _in_layout_of(typical: Bags, singles: Bags) -> Bags:
    """Some bags with the covariates that the typical instance has."""
    singles = singles.with_features(singles.matrix, singles.schema)
    if typical.covariates is None or singles.covariates is None:
        singles.covariates = None
    else:
        values = singles.covariates.in_layout_of(typical.covariates.schema, typical.covariates.values.shape[1])
        singles.covariates = replace(typical.covariates, values=values)
    return singles


def _player_of_feature(bags: Bags, players: dict[str, int]) -> np.ndarray:
    """For each feature and then each covariate of some bags, the number of the user's column that it comes from."""
    features = features_of(bags)
    player_of_feature = np.empty(sum(len(feature.columns) for feature in features), np.int64)
    for feature in features:
        for column in feature.columns:
            player_of_feature[column + feature.is_covariate * bags.n_features] = players[feature.name]
    return player_of_feature


def _host_matrix(bags: Bags) -> np.ndarray | SparseMatrix:
    return bags.matrix if isinstance(bags, SparseBags) else as_array(bags.x)


def _with_covariates(singles: Bags) -> np.ndarray | SparseMatrix:
    """The rows of some bags of one, followed by any covariates."""
    x = _host_matrix(singles)
    if singles.covariates is None:
        return x
    values = singles.covariates.values
    return x.beside(torch.tensor(values)) if isinstance(x, SparseMatrix) else np.hstack([x, values])


def _first_row(x: np.ndarray | SparseMatrix) -> np.ndarray:
    return x.dense().numpy()[0] if isinstance(x, SparseMatrix) else x[0]
