"""The half-space `w.x > b` that holds no `outside` point and most `inside` points. On the host."""

import numpy as np
from scipy.optimize import minimize
from scipy.spatial import ConvexHull, QhullError
from scipy.special import expit, log_expit

MARGIN = 1e-9  # a point must clear the boundary by this share of the spread, or this angle, to count
RIDGE = 0.01
MOST_ANGLES = 2**22


def covered(inside: np.ndarray, outside: np.ndarray) -> tuple[int, float]:
    """On a line: how many inside values lie above every outside one, and the threshold midway below those."""
    top = outside.max()
    above = inside[inside > top + MARGIN * max(np.ptp(inside), np.ptp(outside), abs(top))]
    return len(above), float((top + above.min()) / 2 if len(above) else top + MARGIN * (1 + abs(top)))


def best_direction_in_plane(inside: np.ndarray, outside: np.ndarray) -> np.ndarray | None:
    """Exact, for `(points, 2)` arrays. None if no inside point can be cut off.

    The directions that cut one point off from the outside points' hull form an arc; a sweep finds where most overlap.
    """
    hull = _hull(outside)
    arcs = np.concatenate(
        [_arcs(part, hull) for part in np.array_split(inside, 1 + len(inside) * len(hull) // MOST_ANGLES)]
    )
    if not len(arcs):
        return None
    starts = arcs[:, 0] % (2 * np.pi)
    ends = starts + arcs[:, 1]
    events = np.concatenate([ends, ends + 2 * np.pi, starts, starts + 2 * np.pi])  # twice round, for arcs across 0
    order = np.argsort(events, kind="stable")
    depth, events = np.cumsum(np.where(order < 2 * len(arcs), -1, 1))[:-1], events[order]
    widest = np.argmax(np.where(depth == depth.max(), np.diff(events), -1))
    angle = (events[widest] + events[widest + 1]) / 2
    return np.array([np.cos(angle), np.sin(angle)])


def _hull(points: np.ndarray) -> np.ndarray:
    try:
        return points[ConvexHull(points).vertices]
    except QhullError:  # they lie on a line, so its ends are extreme in x or in y
        return points[np.concatenate([points.argmin(0), points.argmax(0)])]


def _arcs(points: np.ndarray, hull: np.ndarray) -> np.ndarray:
    """(start, length) of each point that has an arc: the angles within a right angle of every `point - vertex`."""
    z, vertices = points @ [1, 1j], hull @ [1, 1j]
    away, offsets = z - vertices.mean(), z[:, None] - vertices
    turns = np.angle(offsets * away.conj()[:, None])
    length = np.pi - np.ptp(turns, axis=1) - 2 * MARGIN
    free = (length > 0) & (np.abs(offsets).min(1) > 0) & (away != 0)
    return np.column_stack([np.angle(away) + turns.max(1) - np.pi / 2 + MARGIN, length])[free]


def best_half_space(
    inside: np.ndarray, outside: np.ndarray, planes: int, rng: np.random.Generator
) -> tuple[np.ndarray, float]:
    """w and b; exact in one or two dimensions.

    In more the problem is NP-hard. w then starts from a likelihood fit, and is turned, exactly, in one plane
    after another: toward a feature's axis or a random direction, by turns. No turn loses a point.
    """
    width = inside.shape[1]

    def worth(w: np.ndarray) -> int:
        return covered(inside @ w, outside @ w)[0]

    w = inside.mean(0) - outside.mean(0)
    w = w / np.linalg.norm(w) if w.any() else np.eye(width)[0]
    if width == 1:
        w = max(w, -w, key=worth)
    elif width == 2:
        w = w if (found := best_direction_in_plane(inside, outside)) is None else found
    else:
        w = max(_likeliest(inside, outside, w), w, key=worth)
    for turn in range(planes if width > 2 else 0):
        other = rng.standard_normal(width) if turn % 2 else 1.0 * (np.arange(width) == rng.integers(width))
        if (norm := np.linalg.norm(other := other - (other @ w) * w)) > 1e-6:
            plane = np.column_stack([w, other / norm])
            found = best_direction_in_plane(inside @ plane, outside @ plane)
            w = w if found is None else max(plane @ found, w, key=worth)
    return w, covered(inside @ w, outside @ w)[1]


def _likeliest(inside: np.ndarray, outside: np.ndarray, start: np.ndarray) -> np.ndarray:
    """The direction of logistic regression under one-sided noise: x is outside with chance `gamma sigmoid(b - w.x)`."""
    x = np.vstack([inside, outside])
    spread = np.where(x.std(0) > 0, x.std(0), 1.0)
    x, count = np.column_stack([(x - x.mean(0)) / spread, np.ones(len(x))]), len(inside)

    def loss(theta: np.ndarray) -> tuple[float, np.ndarray]:
        z, w = x @ theta[:-1], theta[:-2]
        log_out = log_expit(theta[-1]) + log_expit(-z)
        rest = -np.expm1(log_out[:count]) + 1e-12
        slope = np.append(np.exp(log_out[:count]) / rest, np.full(len(outside), -1.0))  # by log_out
        gradient = np.append(-(slope * expit(z)) @ x + np.append(RIDGE * w, 0), slope.sum() * expit(-theta[-1]))
        return -np.log(rest).sum() - log_out[count:].sum() + RIDGE * w @ w / 2, gradient

    first = np.append(start * spread / np.linalg.norm(start * spread), [0, 0])
    w = minimize(loss, first, jac=True, method="L-BFGS-B").x[:-2] / spread
    return w / np.linalg.norm(w) if w.any() else start
