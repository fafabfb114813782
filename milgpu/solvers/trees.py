"""The compiled loops of the tree and rule learners: searches for one threshold on one feature, and prediction.

The searches all take

    columns    (features, instances), the features' values
    order      (features, rows), some of the instances, sorted by each feature
    bag        (instances,), each instance's bag
    labels     (bags,), 0 or 1
    weights    (bags,)

A threshold lies midway between two neighbouring values. Of equally good ones, the first feature's lowest is taken.
"""

import math

import numpy as np

from milgpu.runtime.compiling import compiled

TIE = 1e-12  # merits that differ by less are equal

BLOCK_ROWS = 256  # that go down one tree while it is in the cache


@compiled(reorder=False)
def rows_where(order: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The `order` of those rows that a mask of shape (instances,) has."""
    kept = np.empty((len(order), np.count_nonzero(wanted[order[0]]) + 1), order.dtype)
    for feature in range(len(order)):
        count = 0
        for row in order[feature]:
            kept[feature, count] = row
            count += wanted[row]
    return kept[:, :-1].copy()


@compiled(reorder=False, inline=True)
def _between(low: float, high: float) -> float:
    middle = low / 2 + high / 2
    return middle if middle < high else low


@compiled(reorder=False)
def purest_split(
    columns: np.ndarray, order: np.ndarray, bag: np.ndarray, labels: np.ndarray, weights: np.ndarray, k: float
) -> tuple[int, float]:
    """MITI's feature and threshold: those with the highest `positives / (instances + k)` on either side; or -1.

    Ties are common. With weights such as a third, the rounding of the running sums breaks them, as it does in Weka.
    """
    total = 0.0
    positives = 0.0
    for row in order[0]:
        total += weights[bag[row]]
        positives += weights[bag[row]] * labels[bag[row]]
    best = (-1, 0.0)
    highest = -1.0
    for feature in range(len(order)):
        rows = order[feature]
        values = columns[feature]
        left = 0.0
        left_positives = 0.0
        right = total
        right_positives = positives
        for place in range(len(rows) - 1):
            owner = bag[rows[place]]
            left += weights[owner]
            left_positives += weights[owner] * labels[owner]
            right -= weights[owner]
            right_positives -= weights[owner] * labels[owner]
            if values[rows[place]] < values[rows[place + 1]]:
                merit = max(left_positives / (left + k), right_positives / (right + k))
                if merit > highest:
                    highest = merit
                    best = (feature, _between(values[rows[place]], values[rows[place + 1]]))
    return best


@compiled(reorder=False, inline=True)
def _information(negatives: float, positives: float) -> float:
    """The entropy of two counts, times their sum."""
    if negatives <= TIE or positives <= TIE:
        return 0.0
    total = negatives + positives
    return negatives * math.log(total / negatives) + positives * math.log(total / positives)


@compiled(reorder=False)
def least_entropy_split(
    columns: np.ndarray, order: np.ndarray, bag: np.ndarray, labels: np.ndarray, weights: np.ndarray
) -> tuple[int, float]:
    """ID3-MI's feature and threshold: those with the least mean entropy of the bags on the two sides; or -1."""
    sizes = np.zeros(len(labels), np.int64)
    totals = np.zeros(2)
    for row in order[0]:
        if sizes[bag[row]] == 0:
            totals[labels[bag[row]]] += weights[bag[row]]
        sizes[bag[row]] += 1
    passed = np.zeros(len(labels), np.int64)
    best = (-1, 0.0)
    lowest = 1.0  # above any entropy of two classes, in nats
    for feature in range(len(order)):
        rows = order[feature]
        values = columns[feature]
        left = np.zeros(2)
        right = totals.copy()
        has_changed = False
        for place in range(len(rows) - 1):
            owner = bag[rows[place]]
            passed[owner] += 1
            if passed[owner] == 1:
                left[labels[owner]] += weights[owner]
                has_changed = True
            if passed[owner] == sizes[owner]:
                right[labels[owner]] -= weights[owner]
                has_changed = True
            if has_changed and values[rows[place]] < values[rows[place + 1]]:
                has_changed = False
                information = _information(left[0], left[1]) + _information(right[0], right[1])
                entropy = information / (left[0] + left[1] + right[0] + right[1])
                if entropy < lowest - TIE:
                    lowest = entropy
                    best = (feature, _between(values[rows[place]], values[rows[place + 1]]))
        for row in rows:
            passed[bag[row]] = 0
    return best


@compiled(reorder=False)
def best_condition(
    columns: np.ndarray, order: np.ndarray, bag: np.ndarray, labels: np.ndarray, weights: np.ndarray
) -> tuple[int, float, bool]:
    """RIPPER-MI's feature, threshold, and whether rows must lie above it; the feature is -1 if none gains.

    It has the highest of FOIL's gains, counted in bags. Where the next rows would add no bag, the threshold lies
    midway along them.
    """
    seen_in = np.full(len(labels), -1)
    totals = np.zeros(2)
    for row in order[0]:
        if seen_in[bag[row]] < 0:
            totals[labels[bag[row]]] += weights[bag[row]]
        seen_in[bag[row]] = 0
    before = math.log(totals[1] / (totals[0] + totals[1]))
    best = (-1, 0.0, False)
    highest = 0.0
    for sweep in range(2 * len(order)):
        feature = sweep // 2
        is_above = sweep % 2 == 1
        rows = order[feature, ::-1] if is_above else order[feature, ::1]
        values = columns[feature]
        covered = np.zeros(2)
        last = values[rows[0]]  # the value at which the latest bag came in
        for row in rows:
            owner = bag[row]
            if seen_in[owner] == sweep + 1:
                continue
            if values[row] != last and covered[1] > 0:
                gain = covered[1] * (math.log(covered[1] / (covered[0] + covered[1])) - before)
                if gain > highest + TIE:
                    highest = gain
                    best = (feature, _between(min(last, values[row]), max(last, values[row])), is_above)
            seen_in[owner] = sweep + 1
            covered[labels[owner]] += weights[owner]
            last = values[row]
    return best


@compiled(reorder=False, finite=False)
def sum_leaves(
    x: np.ndarray,
    roots: np.ndarray,
    left: np.ndarray,
    right: np.ndarray,
    feature: np.ndarray,
    value: np.ndarray,
    gap_goes_left: np.ndarray,
) -> np.ndarray:
    """For each row of `x`, the sum of its leaves' values. The other arguments are the fields of a `Forest`."""
    sums = np.zeros(len(x))
    for first in range(0, len(x), BLOCK_ROWS):
        for root in roots:
            for row in range(first, min(first + BLOCK_ROWS, len(x))):
                node = root
                while feature[node] >= 0:
                    own = x[row, feature[node]]
                    goes_left = gap_goes_left[node] if np.isnan(own) else own <= value[node]
                    node = left[node] if goes_left else right[node]
                sums[row] += value[node]
    return sums


@compiled(reorder=False, finite=False)
def sweep_leaves(
    x: np.ndarray,
    roots: np.ndarray,
    left: np.ndarray,
    right: np.ndarray,
    feature: np.ndarray,
    value: np.ndarray,
    gap_goes_left: np.ndarray,
) -> np.ndarray:
    """`sum_leaves` for float32 rows and small trees, each of whose nodes lie between its root and the next.

    Every split is tested on a whole block of rows. That is more tests, but none is a branch that the CPU must guess.
    """
    sums = np.zeros(len(x))
    columns = np.zeros((x.shape[1], BLOCK_ROWS), np.float32)
    reached = np.zeros(BLOCK_ROWS, np.int32)
    ends = np.append(roots[1:], len(value))
    for first in range(0, len(x), BLOCK_ROWS):
        count = min(BLOCK_ROWS, len(x) - first)
        for row in range(count):
            columns[:, row] = x[first + row]
        for tree in range(len(roots)):
            reached[:count] = roots[tree]
            for node in range(roots[tree], ends[tree]):
                if feature[node] < 0:
                    continue
                limit = np.float32(value[node])
                limit = limit if limit <= value[node] else np.nextafter(limit, np.float32(-np.inf))
                here, low, high = np.int32(node), left[node], right[node]
                of_gap = low if gap_goes_left[node] else high
                own = feature[node]
                for row in range(count):
                    child = low if columns[own, row] <= limit else (high if columns[own, row] > limit else of_gap)
                    reached[row] = child if reached[row] == here else reached[row]
            for row in range(count):
                sums[first + row] += value[reached[row]]
    return sums


@compiled(reorder=False)
def sum_sparse_leaves(
    data: np.ndarray,
    indices: np.ndarray,
    indptr: np.ndarray,
    width: int,
    roots: np.ndarray,
    left: np.ndarray,
    right: np.ndarray,
    feature: np.ndarray,
    value: np.ndarray,
) -> np.ndarray:
    """`sum_leaves` for compressed rows of this width, which have no gaps. One row at a time is made dense."""
    sums = np.zeros(len(indptr) - 1)
    x = np.zeros(width, data.dtype)
    for row in range(len(sums)):
        own = indices[indptr[row] : indptr[row + 1]]
        x[own] = data[indptr[row] : indptr[row + 1]]
        for node in roots:
            while feature[node] >= 0:
                node = left[node] if x[feature[node]] <= value[node] else right[node]
            sums[row] += value[node]
        x[own] = 0
    return sums
