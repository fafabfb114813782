"""The compiled search for a small axis-parallel box that holds an instance of every bag."""

import numpy as np

from milgpu.runtime.compiling import compiled

TIE = 1e-9  # an instance replaces another only if it shortens the sides by more than this share


@compiled()
def _growth(row: np.ndarray, low: np.ndarray, high: np.ndarray) -> float:
    """How much a box's sides must grow, in sum, to hold a row."""
    total = 0.0
    for feature in range(len(row)):
        total += max(low[feature] - row[feature], 0.0) + max(row[feature] - high[feature], 0.0)
    return total


@compiled()
def _bounds(x: np.ndarray, chosen: np.ndarray, left_out: int) -> tuple[np.ndarray, np.ndarray]:
    """The box around the `chosen` rows, but for the one at the place `left_out`."""
    low = x[chosen[1 if left_out == 0 else 0]].copy()
    high = low.copy()
    for place, row in enumerate(chosen):
        if place != left_out:
            for feature in range(len(low)):
                low[feature] = min(low[feature], x[row, feature])
                high[feature] = max(high[feature], x[row, feature])
    return low, high


@compiled()
def _is_on_a_side(row: np.ndarray, low: np.ndarray, high: np.ndarray) -> bool:
    for feature in range(len(row)):
        if low[feature] < high[feature] and (row[feature] == low[feature] or row[feature] == high[feature]):
            return True
    return False


@compiled()
def _backfit(x: np.ndarray, bag: np.ndarray, offsets: np.ndarray, chosen: np.ndarray, n_fixed: int) -> None:
    """Replace `chosen` rows after the first `n_fixed` by others of their bags, in place, while that shrinks the box."""
    low, high = _bounds(x, chosen, -1)
    has_changed = True
    while has_changed:
        has_changed = False
        for place in range(n_fixed, len(chosen)):
            current = chosen[place]
            if not _is_on_a_side(x[current], low, high):
                continue
            others_low, others_high = _bounds(x, chosen, place)
            least = _growth(x[current], others_low, others_high) * (1 - TIE)
            for row in range(offsets[bag[current]], offsets[bag[current] + 1]):
                growth = _growth(x[row], others_low, others_high)
                if growth < least:
                    least = growth
                    chosen[place] = row
            if chosen[place] != current:
                has_changed = True
                low, high = _bounds(x, chosen, -1)


@compiled()
def grow_box(x: np.ndarray, bag: np.ndarray, offsets: np.ndarray, seed: int, keeps_seed: bool) -> np.ndarray:
    """Choose an instance of each bag, so that the box around them has a small sum of sides.

    From one row, it adds the row of another bag that grows the box least, and then revisits all its choices.

    Parameters
    ----------
    x : ndarray of shape (instances, features)
    bag : ndarray of shape (instances,)
    offsets : ndarray of shape (bags + 1,)
    seed : int
        The first row.
    keeps_seed : bool
        Whether that choice is never revisited.

    Returns
    -------
    ndarray of shape (bags,)
        The rows, in the order in which their bags came in.
    """
    chosen = np.full(len(offsets) - 1, seed)
    is_covered = np.zeros(len(chosen), np.bool_)
    is_covered[bag[seed]] = True
    low, high = _bounds(x, chosen[:1], -1)
    for count in range(1, len(chosen)):
        least = -1.0
        for row in range(len(x)):
            if not is_covered[bag[row]]:
                growth = _growth(x[row], low, high)
                if least < 0 or growth < least:
                    least = growth
                    chosen[count] = row
                    if least == 0:
                        break
        is_covered[bag[chosen[count]]] = True
        if least > 0:
            _backfit(x, bag, offsets, chosen[: count + 1], int(keeps_seed))
            low, high = _bounds(x, chosen[: count + 1], -1)
    return chosen
