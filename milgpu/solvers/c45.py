"""C4.5 for numeric features (Quinlan 1993, with the 1996 charge for cuts), and a decision stump. On the host.

A tree is arrays over its nodes, the root first. A leaf's `feature` is -1, and `x <= threshold` goes to `children[0]`.
"""

import math

import numpy as np
from scipy.special import ndtri

from milgpu.runtime.compiling import compiled

Arrays = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]  # feature, threshold, children, class weights
SAME_GAIN = 1e-6
SAME_VALUE = 1e-5  # no cut between values this near, as a share of the feature's range if that is below 1


def c45(x: np.ndarray, y: np.ndarray, w: np.ndarray, classes: int, least: float, confidence: float | None) -> Arrays:
    """`least` is the least weight on either side of a cut. Without a `confidence` the tree is not pruned."""
    columns = np.ascontiguousarray(x.T)
    order, gaps = np.argsort(columns, 1, kind="stable"), SAME_VALUE * np.minimum(np.ptp(x, axis=0), 1.0)
    ordered = np.take_along_axis(columns, order, 1)
    feature, threshold, children, counts = _grow(columns, order, gaps, y, w, classes, float(least))
    for node in np.flatnonzero(feature >= 0):  # a threshold is a value that was seen
        values = ordered[feature[node]]
        threshold[node] = values[np.searchsorted(values, threshold[node], "right") - 1]
    if confidence is not None:
        _prune(x, y, w, feature, threshold, children, counts, confidence, float(ndtri(1 - confidence)))
    return _compacted(feature, threshold, children, counts)


def stump(x: np.ndarray, y: np.ndarray, w: np.ndarray, classes: int) -> Arrays:
    """The one cut, midway between two values, that leaves the least entropy."""
    total, best = np.bincount(y, w, classes), (-1.0, -1, 0.0)
    for f, column in enumerate(np.ascontiguousarray(x.T)):
        gain, cut, _, candidates = _best_cut(column, np.argsort(column), 0.0, y, w, total, 0.0, 1e-12)
        if candidates and gain > best[0] + 1e-12:
            best = (gain, f, cut)
    left = np.bincount(y, w * (x[:, best[1]] <= best[2]), classes)
    counts, children = np.stack([total, left, total - left]), np.array([[1, 2], [0, 0], [0, 0]])
    return _compacted(np.array([best[1], -1, -1]), np.array([best[2], 0.0, 0.0]), children, counts)


def leaves(x: np.ndarray, feature: np.ndarray, threshold: np.ndarray, children: np.ndarray) -> np.ndarray:
    """Each row's leaf. NumPy checks every index, as it must for a tree from a file."""
    node, rows = np.zeros(len(x), np.int64), np.arange(len(x))
    for _ in range(len(feature)):
        if not len(rows := rows[feature[node[rows]] >= 0]):
            break
        at = node[rows]
        node[rows] = children[at, (x[rows, feature[at]] > threshold[at]).astype(np.intp)]
    return node


def _compacted(feature: np.ndarray, threshold: np.ndarray, children: np.ndarray, counts: np.ndarray) -> Arrays:
    """Only the nodes that can be reached. One that no row reaches answers as its parent does."""
    kept = [0]
    for node in kept:
        for child in children[node].tolist() if feature[node] >= 0 else ():
            kept.append(child)
            if counts[child].sum() <= 0:
                counts[child] = counts[node]
    place = np.zeros(len(feature), np.int64)
    place[kept] = np.arange(len(kept))
    return feature[kept], threshold[kept], place[children[kept]], counts[kept]


@compiled(reorder=False, inline=True)
def _xlog(value: float) -> float:
    return value * math.log2(value) if value > 1e-12 else 0.0


@compiled(reorder=False)
def _best_cut(
    column: np.ndarray,
    rows: np.ndarray,
    gap: float,
    y: np.ndarray,
    w: np.ndarray,
    total: np.ndarray,
    least: float,
    same: float,
) -> tuple[float, float, float, int]:
    """For `rows` sorted by `column`: the best gain, its cut, the weight on its left, and the number of cuts tried."""
    weight, left, before = total.sum(), np.zeros(len(total)), 0.0
    entropy = _xlog(weight)
    for k in range(len(total)):
        entropy -= _xlog(total[k])
    best, cut, best_left, candidates = -1.0, 0.0, 0.0, 0
    for place in range(len(rows) - 1):
        row = rows[place]
        left[y[row]] += w[row]
        before += w[row]
        low, high = column[row], column[rows[place + 1]]
        if low + gap < high and min(before, weight - before) >= least - SAME_GAIN:
            after = _xlog(before) + _xlog(weight - before)
            for k in range(len(total)):
                after -= _xlog(left[k]) + _xlog(total[k] - left[k])
            candidates += 1
            if (entropy - after) / weight > best + same:
                best, best_left = (entropy - after) / weight, before
                cut = (low + high) / 2 if (low + high) / 2 < high else low
    return best, cut, best_left, candidates


@compiled(reorder=False)
def _split(column: np.ndarray, cut: float, rows: np.ndarray, spare: np.ndarray) -> int:
    """Move the rows that go left to the front, keeping the order on both sides, and give their number."""
    left = right = 0
    for place in range(len(rows)):
        if column[rows[place]] <= cut:
            rows[left] = rows[place]
            left += 1
        else:
            spare[right] = rows[place]
            right += 1
    for place in range(right):
        rows[left + place] = spare[place]
    return left


@compiled(reorder=False)
def _grow(
    columns: np.ndarray, order: np.ndarray, gaps: np.ndarray, y: np.ndarray, w: np.ndarray, classes: int, least: float
) -> Arrays:
    """Each row of `order` has the rows sorted by one feature; a node owns the same span of every one."""
    width, n = columns.shape
    feature, threshold = np.full(2 * n, -1), np.zeros(2 * n)
    children, counts, spans = np.zeros((2 * n, 2), np.int64), np.zeros((2 * n, classes)), np.zeros((2 * n, 2), np.int64)
    gains, ratios, cuts, spare = np.zeros(width), np.zeros(width), np.zeros(width), np.zeros(n, np.int64)
    spans[0, 1], nodes, node = n, 1, -1
    while node + 1 < nodes:
        node += 1
        low, high = spans[node]
        for row in order[0, low:high]:
            counts[node, y[row]] += w[row]
        weight = counts[node].sum()
        if weight < 2 * least - SAME_GAIN or counts[node].max() > weight - SAME_GAIN:
            continue
        side, useful, summed = max(least, min(25.0, 0.1 * weight / classes)), 0, 0.0
        for f in range(width):
            gain, cuts[f], left, tried = _best_cut(
                columns[f], order[f, low:high], gaps[f], y, w, counts[node], side, SAME_GAIN
            )
            gains[f], ratios[f] = gain - math.log2(max(tried, 1)) / weight, 0.0
            if gains[f] > SAME_GAIN:
                ratios[f] = gains[f] * weight / (_xlog(weight) - _xlog(left) - _xlog(weight - left))
                useful, summed = useful + 1, summed + gains[f]
        best = 0.0
        for f in range(width if useful else 0):
            if gains[f] >= summed / useful - 1e-3 and ratios[f] > best + SAME_GAIN:
                best, feature[node], threshold[node] = ratios[f], f, cuts[f]
        if feature[node] >= 0:
            for f in range(width):
                middle = low + _split(columns[feature[node]], threshold[node], order[f, low:high], spare)
            children[node, 0], children[node, 1] = nodes, nodes + 1
            spans[nodes, 0], spans[nodes, 1], spans[nodes + 1, 0], spans[nodes + 1, 1] = low, middle, middle, high
            nodes += 2
    errors = np.zeros(nodes)
    for node in range(nodes - 1, -1, -1):  # a subtree that makes no fewer training errors than a leaf becomes one
        errors[node] = counts[node].sum() - counts[node].max()
        if feature[node] >= 0:
            below = errors[children[node, 0]] + errors[children[node, 1]]
            if below >= errors[node] - 1e-3:
                feature[node] = -1
            errors[node] = below
    return feature[:nodes], threshold[:nodes], children[:nodes], counts[:nodes]


@compiled(reorder=False)
def _expected_errors(counts: np.ndarray, confidence: float, z: float) -> float:
    """A leaf's weight times the upper confidence limit of its error rate."""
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
    faultless = n * (1 - confidence ** (1 / n))  # exact, where the normal approximation fails
    return limit if errors >= 1 else faultless + errors * (limit - faultless)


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
    """From the bottom up, a node gives way to a leaf, or to its larger branch, if that expects no more errors."""
    rows, spare, expected = np.arange(len(x)), np.zeros(len(x), np.int64), np.zeros(len(feature))
    raised, stack = np.zeros_like(counts), [(0, 0, len(x), False)]
    while stack:
        node, low, high, children_done = stack.pop()
        if not children_done:
            counts[node] = 0.0
            for row in rows[low:high]:
                counts[node, y[row]] += w[row]
            expected[node] = _expected_errors(counts[node], confidence, z)
            if feature[node] >= 0:
                middle = low + _split(x[:, feature[node]], threshold[node], rows[low:high], spare)
                stack.append((node, low, high, True))
                stack.append((children[node, 0], low, middle, False))
                stack.append((children[node, 1], middle, high, False))
            continue
        left, right = children[node]
        larger = right if counts[right].sum() >= counts[left].sum() - SAME_GAIN else left
        for place in range(low, high):
            leaf, row = larger, rows[place]
            while feature[leaf] >= 0:
                leaf = children[leaf, int(x[row, feature[leaf]] > threshold[leaf])]
            raised[leaf, y[row]] += w[row]
            spare[place] = leaf
        as_branch, as_tree = 0.0, expected[left] + expected[right]
        for leaf in spare[low:high]:  # a leaf is emptied once it is counted
            as_branch += _expected_errors(raised[leaf], confidence, z)
            raised[leaf] = 0.0
        if expected[node] <= min(as_tree, as_branch) + 0.1 + SAME_GAIN:
            feature[node] = -1
        elif as_branch <= as_tree + 0.1 + SAME_GAIN:
            feature[node], threshold[node] = feature[larger], threshold[larger]
            children[node, 0], children[node, 1] = children[larger, 0], children[larger, 1]
            stack.append((node, low, high, False))
        else:
            expected[node] = as_tree
