"""C4.5 for numeric features (Quinlan 1993, with the 1996 MDL penalty for cuts), and a decision stump. CPU only.

A tree is four arrays over its nodes, the root first:

    feature     (nodes,)          the feature that a node tests; -1 at a leaf
    threshold   (nodes,)          `x[feature] <= threshold` goes to the first child
    children    (nodes, 2)        the indices of the two children
    counts      (nodes, classes)  the training weight of each class that reaches the node
"""

import math

import numpy as np
from scipy.special import ndtri

from milgpu.runtime.compiling import compiled

Arrays = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]  # feature, threshold, children, counts
SAME_GAIN = 1e-6  # gains, and weights, that differ by less count as equal
SAME_VALUE = 1e-5  # no cut between values this close, as a fraction of the feature's range if that is below 1


def c45(x: np.ndarray, y: np.ndarray, w: np.ndarray, classes: int, least: float, confidence: float | None) -> Arrays:
    """Grow a C4.5 tree by gain ratio, and prune it.

    Parameters
    ----------
    x : ndarray of shape (rows, features)
    y : int ndarray of shape (rows,)
        Classes, counted from 0.
    w : ndarray of shape (rows,)
        The weight of each row.
    classes : int
        The number of classes.
    least : float
        The minimum weight on either side of a cut.
    confidence : float or None
        The confidence factor of pessimistic pruning; a lower one prunes more. With None the tree is not pruned.

    Returns
    -------
    feature, threshold : ndarray of shape (nodes,)
        `x[feature] <= threshold` goes to the first child. The feature of a leaf is -1.
    children : ndarray of shape (nodes, 2)
    counts : ndarray of shape (nodes, classes)
        The weight of each class at each node.
    """
    columns = np.ascontiguousarray(x.T)
    order = np.argsort(columns, 1, kind="stable")
    min_gaps = SAME_VALUE * np.minimum(np.ptp(x, axis=0), 1.0)
    sorted_columns = np.take_along_axis(columns, order, 1)
    feature, threshold, children, counts = _grow(columns, order, min_gaps, y, w, classes, float(least))
    for node in np.flatnonzero(feature >= 0):  # lower each threshold to a value that occurs in the data
        values = sorted_columns[feature[node]]
        threshold[node] = values[np.searchsorted(values, threshold[node], "right") - 1]
    if confidence is not None:
        z = float(ndtri(1 - confidence))
        _prune(x, y, w, feature, threshold, children, counts, confidence, z)
    return _compacted(feature, threshold, children, counts)


def stump(x: np.ndarray, y: np.ndarray, w: np.ndarray, classes: int) -> Arrays:
    """Find the one cut, midway between two values, that leaves the lowest entropy.

    Parameters
    ----------
    x : ndarray of shape (rows, features)
    y : int ndarray of shape (rows,)
        Classes, counted from 0.
    w : ndarray of shape (rows,)
        The weight of each row.
    classes : int
        The number of classes.

    Returns
    -------
    feature, threshold, children, counts : ndarray
        A tree as `c45` returns it: three nodes, or one leaf if every feature is constant.
    """
    total = np.bincount(y, w, classes)
    best_gain = -1.0
    best_feature = -1
    best_cut = 0.0
    for f, column in enumerate(np.ascontiguousarray(x.T)):
        gain, cut, _, candidates = _best_cut(column, np.argsort(column), 0.0, y, w, total, 0.0, 1e-12)
        if candidates and gain > best_gain + 1e-12:
            best_gain = gain
            best_feature = f
            best_cut = cut
    left = np.bincount(y, w * (x[:, best_feature] <= best_cut), classes)
    return _compacted(
        feature=np.array([best_feature, -1, -1]),
        threshold=np.array([best_cut, 0.0, 0.0]),
        children=np.array([[1, 2], [0, 0], [0, 0]]),
        counts=np.stack([total, left, total - left]),
    )


def _compacted(feature: np.ndarray, threshold: np.ndarray, children: np.ndarray, counts: np.ndarray) -> Arrays:
    """Drop the nodes that pruning cut off. A node that no training row reaches gets its parent's counts."""
    kept = [0]
    for node in kept:  # breadth first: the list grows as it is read
        if feature[node] < 0:
            continue
        for child in children[node].tolist():
            kept.append(child)
            if counts[child].sum() <= 0:
                counts[child] = counts[node]
    new_index = np.zeros(len(feature), np.int64)
    new_index[kept] = np.arange(len(kept))
    return feature[kept], threshold[kept], new_index[children[kept]], counts[kept]


@compiled(reorder=False, inline=True)
def _xlog(value: float) -> float:
    return value * math.log2(value) if value > 1e-12 else 0.0


@compiled(reorder=False)
def _best_cut(
    column: np.ndarray,
    rows: np.ndarray,
    min_gap: float,
    y: np.ndarray,
    w: np.ndarray,
    total: np.ndarray,
    min_weight: float,
    tie: float,
) -> tuple[float, float, float, int]:
    """Scan the cuts of one feature. `rows` are sorted by `column`, and `total` is their weight in each class.

    Returns the best information gain, its cut, the weight on its left, and the number of cuts tried.
    """
    weight = total.sum()
    left = np.zeros(len(total))
    left_weight = 0.0
    entropy = _xlog(weight)  # both entropies are multiplied by `weight`
    for k in range(len(total)):
        entropy -= _xlog(total[k])
    best_gain = -1.0
    cut = 0.0
    best_left_weight = 0.0
    candidates = 0
    for i in range(len(rows) - 1):
        row = rows[i]
        left[y[row]] += w[row]
        left_weight += w[row]
        low = column[row]
        high = column[rows[i + 1]]
        if low + min_gap < high and min(left_weight, weight - left_weight) >= min_weight - SAME_GAIN:
            entropy_after = _xlog(left_weight) + _xlog(weight - left_weight)
            for k in range(len(total)):
                entropy_after -= _xlog(left[k]) + _xlog(total[k] - left[k])
            candidates += 1
            gain = (entropy - entropy_after) / weight
            if gain > best_gain + tie:
                best_gain = gain
                best_left_weight = left_weight
                midpoint = (low + high) / 2
                cut = midpoint if midpoint < high else low  # between adjacent floats it can round up
    return best_gain, cut, best_left_weight, candidates


@compiled(reorder=False)
def _best_split(
    columns: np.ndarray,
    order: np.ndarray,
    start: int,
    stop: int,
    min_gaps: np.ndarray,
    y: np.ndarray,
    w: np.ndarray,
    total: np.ndarray,
    least: float,
) -> tuple[int, float]:
    """The feature and cut for the node with rows `order[:, start:stop]`; feature -1 if no cut gains anything.

    C4.5 takes the highest gain ratio among the features whose gain is at least the average.
    """
    n_features = len(columns)
    weight = total.sum()
    min_weight = max(least, min(25.0, 0.1 * weight / len(total)))
    gains = np.zeros(n_features)
    ratios = np.zeros(n_features)
    cuts = np.zeros(n_features)
    useful = 0
    gain_sum = 0.0
    for f in range(n_features):
        rows = order[f, start:stop]
        gain, cut, left_weight, tried = _best_cut(columns[f], rows, min_gaps[f], y, w, total, min_weight, SAME_GAIN)
        cuts[f] = cut
        gains[f] = gain - math.log2(max(tried, 1)) / weight  # the MDL penalty
        if gains[f] > SAME_GAIN:
            split_information = _xlog(weight) - _xlog(left_weight) - _xlog(weight - left_weight)
            ratios[f] = gains[f] * weight / split_information
            useful += 1
            gain_sum += gains[f]
    best_feature = -1
    best_cut = 0.0
    best_ratio = 0.0
    if useful:
        for f in range(n_features):
            if gains[f] >= gain_sum / useful - 1e-3 and ratios[f] > best_ratio + SAME_GAIN:
                best_feature = f
                best_cut = cuts[f]
                best_ratio = ratios[f]
    return best_feature, best_cut


@compiled(reorder=False)
def _partition(column: np.ndarray, cut: float, rows: np.ndarray, scratch: np.ndarray) -> int:
    """Move the rows that go left to the front, keeping the order on both sides, and return their number."""
    left = right = 0
    for i in range(len(rows)):
        if column[rows[i]] <= cut:
            rows[left] = rows[i]
            left += 1
        else:
            scratch[right] = rows[i]
            right += 1
    for i in range(right):
        rows[left + i] = scratch[i]
    return left


@compiled(reorder=False)
def _grow(
    columns: np.ndarray,
    order: np.ndarray,
    min_gaps: np.ndarray,
    y: np.ndarray,
    w: np.ndarray,
    classes: int,
    least: float,
) -> Arrays:
    """Grow a tree breadth first. `order[f]` lists the rows sorted by feature f; a node owns one span of every list."""
    n_features, n = columns.shape
    feature = np.full(2 * n, -1)
    threshold = np.zeros(2 * n)
    children = np.zeros((2 * n, 2), np.int64)
    counts = np.zeros((2 * n, classes))
    spans = np.zeros((2 * n, 2), np.int64)
    scratch = np.zeros(n, np.int64)
    spans[0, 1] = n
    nodes = 1
    for node in range(2 * n):
        if node == nodes:
            break
        start, stop = spans[node]
        total = counts[node]
        for row in order[0, start:stop]:
            total[y[row]] += w[row]
        weight = total.sum()
        if weight < 2 * least - SAME_GAIN or total.max() > weight - SAME_GAIN:  # too light to split, or pure
            continue
        feature[node], threshold[node] = _best_split(columns, order, start, stop, min_gaps, y, w, total, least)
        if feature[node] < 0:
            continue
        for f in range(n_features):
            middle = start + _partition(columns[feature[node]], threshold[node], order[f, start:stop], scratch)
        left = nodes
        right = nodes + 1
        nodes += 2
        children[node, 0] = left
        children[node, 1] = right
        spans[left, 0] = start
        spans[left, 1] = middle
        spans[right, 0] = middle
        spans[right, 1] = stop
    _collapse(feature[:nodes], children, counts)
    return feature[:nodes], threshold[:nodes], children[:nodes], counts[:nodes]


@compiled(reorder=False)
def _collapse(feature: np.ndarray, children: np.ndarray, counts: np.ndarray) -> None:
    """Turn into a leaf each subtree that makes no fewer training errors than a leaf would."""
    errors = np.zeros(len(feature))
    for node in range(len(feature) - 1, -1, -1):
        errors[node] = counts[node].sum() - counts[node].max()
        if feature[node] >= 0:
            subtree_errors = errors[children[node, 0]] + errors[children[node, 1]]
            if subtree_errors >= errors[node] - 1e-3:
                feature[node] = -1
            errors[node] = subtree_errors


@compiled(reorder=False)
def _expected_errors(counts: np.ndarray, confidence: float, z: float) -> float:
    """A leaf's weight times the upper confidence limit of its error rate (Wilson's, with continuity correction)."""
    n = counts.sum()
    if n <= SAME_GAIN:
        return 0.0
    errors = n - counts.max()
    counted = max(errors, 1.0)
    if counted + 0.5 >= n:
        limit = max(n, counted)
    else:
        f = (counted + 0.5) / n
        limit = n * (f + z * z / (2 * n) + z * math.sqrt(f * (1 - f) / n + z * z / (4 * n * n))) / (1 + z * z / n)
    # The normal approximation fails below one error, so interpolate from the exact limit for none.
    limit_for_none = n * (1 - confidence ** (1 / n))
    return limit if errors >= 1 else limit_for_none + errors * (limit - limit_for_none)


@compiled(reorder=False)
def _prune(
    x: np.ndarray,
    y: np.ndarray,
    w: np.ndarray,
    feature: np.ndarray,
    threshold: np.ndarray,
    children: np.ndarray,
    counts: np.ndarray,
    confidence: float,
    z: float,
) -> None:
    """Pessimistic pruning with subtree raising, in place.

    From the bottom up, a node is replaced by a leaf, or by its larger branch, if that expects no more errors.
    """
    rows = np.arange(len(x))  # a node owns `rows[start:stop]`
    scratch = np.zeros(len(x), np.int64)
    expected = np.zeros(len(feature))
    raised_counts = np.zeros_like(counts)
    stack = [(0, 0, len(x), False)]
    while stack:
        node, start, stop, children_done = stack.pop()
        if not children_done:  # on the way down: count again, since raising brings a node new rows
            counts[node] = 0.0
            for row in rows[start:stop]:
                counts[node, y[row]] += w[row]
            expected[node] = _expected_errors(counts[node], confidence, z)
            if feature[node] >= 0:
                middle = start + _partition(x[:, feature[node]], threshold[node], rows[start:stop], scratch)
                stack.append((node, start, stop, True))
                stack.append((children[node, 0], start, middle, False))
                stack.append((children[node, 1], middle, stop, False))
            continue

        # Send all the node's rows down its larger branch, to see what raising that branch would cost.
        left, right = children[node]
        larger = right if counts[right].sum() >= counts[left].sum() - SAME_GAIN else left
        for i in range(start, stop):
            leaf = larger
            row = rows[i]
            while feature[leaf] >= 0:
                leaf = children[leaf, int(x[row, feature[leaf]] > threshold[leaf])]
            raised_counts[leaf, y[row]] += w[row]
            scratch[i] = leaf
        errors_if_raised = 0.0
        for leaf in scratch[start:stop]:
            errors_if_raised += _expected_errors(raised_counts[leaf], confidence, z)
            raised_counts[leaf] = 0.0  # so that each leaf counts once

        errors_if_kept = expected[left] + expected[right]
        if expected[node] <= min(errors_if_kept, errors_if_raised) + 0.1 + SAME_GAIN:
            feature[node] = -1
        elif errors_if_raised <= errors_if_kept + 0.1 + SAME_GAIN:
            feature[node] = feature[larger]
            threshold[node] = threshold[larger]
            children[node, 0] = children[larger, 0]
            children[node, 1] = children[larger, 1]
            stack.append((node, start, stop, False))
        else:
            expected[node] = errors_if_kept
