"""The half-space `w.x > b` that holds no `outside` point and as many `inside` points as it can. CPU only."""

import numpy as np
from scipy.optimize import minimize
from scipy.spatial import ConvexHull, QhullError
from scipy.special import expit, log_expit

from milgpu.runtime import monitor
from milgpu.runtime.threads import single_threaded_blas

MARGIN = 1e-9  # to count, a point must clear the boundary by this fraction of the spread, or by this angle
RIDGE = 0.01  # the L2 penalty of the logistic fit that gives the first direction
MOST_ANGLES = 2**22  # pairs of a point and a hull vertex in memory at once


def covered(inside: np.ndarray, outside: np.ndarray) -> tuple[int, float]:
    """Solve the problem on a line.

    Parameters
    ----------
    inside, outside : ndarray of shape (points,)

    Returns
    -------
    count : int
        How many inside values lie above every outside one.
    threshold : float
        Midway between those and the highest outside value.
    """
    top = outside.max()
    spread = max(np.ptp(inside), np.ptp(outside), abs(top))
    above = inside[inside > top + MARGIN * spread]
    if not len(above):
        return 0, float(top + MARGIN * (1 + abs(top)))
    return len(above), float((top + above.min()) / 2)


def best_direction_in_plane(inside: np.ndarray, outside: np.ndarray) -> np.ndarray | None:
    """Solve the problem exactly in two dimensions.

    The directions that separate one inside point from the convex hull of the outside points form an arc. An angular
    sweep finds where most arcs overlap.

    Parameters
    ----------
    inside, outside : ndarray of shape (points, 2)

    Returns
    -------
    ndarray of shape (2,) or None
        A unit vector w. None if no inside point can be separated.
    """
    hull = _hull(outside)
    chunks = np.array_split(inside, 1 + len(inside) * len(hull) // MOST_ANGLES)
    arcs = np.concatenate([_arcs(chunk, hull) for chunk in chunks])
    if not len(arcs):
        return None
    starts = arcs[:, 0] % (2 * np.pi)
    ends = starts + arcs[:, 1]
    events = np.concatenate([ends, ends + 2 * np.pi, starts, starts + 2 * np.pi])  # two turns, for arcs across 0
    order = np.argsort(events, kind="stable")
    is_end = order < 2 * len(arcs)
    overlap = np.cumsum(np.where(is_end, -1, 1))[:-1]  # between each event and the next
    events = events[order]
    widest = np.argmax(np.where(overlap == overlap.max(), np.diff(events), -1))
    angle = (events[widest] + events[widest + 1]) / 2
    return np.array([np.cos(angle), np.sin(angle)])


def _hull(points: np.ndarray) -> np.ndarray:
    try:
        return points[ConvexHull(points).vertices]
    except QhullError:  # they lie on a line, so its ends are extreme in x or in y
        return points[np.concatenate([points.argmin(0), points.argmax(0)])]


def _arcs(points: np.ndarray, hull: np.ndarray) -> np.ndarray:
    """(start, length) of each separable point's arc: the angles within a right angle of every `point - vertex`."""
    z = points @ [1, 1j]  # as complex numbers
    vertices = hull @ [1, 1j]
    outward = z - vertices.mean()
    offsets = z[:, None] - vertices
    angles = np.angle(offsets * outward.conj()[:, None])  # measured from `outward`
    start = np.angle(outward) + angles.max(1) - np.pi / 2 + MARGIN
    length = np.pi - np.ptp(angles, axis=1) - 2 * MARGIN
    separable = (length > 0) & (np.abs(offsets).min(1) > 0) & (outward != 0)
    return np.column_stack([start, length])[separable]


def best_half_space(
    inside: np.ndarray, outside: np.ndarray, planes: int, rng: np.random.Generator
) -> tuple[np.ndarray, float]:
    """Find the half-space `w.x > b`: exactly in one or two dimensions, and by local search in more.

    In more dimensions the problem is NP-hard. w then starts from a likelihood fit, and is rotated to the exact optimum
    in one plane after another: alternately toward a feature's axis and a random direction. No rotation lowers the
    number of points covered.

    Parameters
    ----------
    inside, outside : ndarray of shape (points, features)
    planes : int
        The number of rotations to try.
    rng : Generator

    Returns
    -------
    w : ndarray of shape (features,)
        A unit vector.
    b : float
    """
    n_features = inside.shape[1]

    def coverage(w: np.ndarray) -> int:
        return covered(inside @ w, outside @ w)[0]

    w = inside.mean(0) - outside.mean(0)
    w = w / np.linalg.norm(w) if w.any() else np.eye(n_features)[0]
    if n_features == 1:
        w = max(w, -w, key=coverage)
    elif n_features == 2:
        direction = best_direction_in_plane(inside, outside)
        if direction is not None:
            w = direction
    else:
        w = max(_logistic_direction(inside, outside, w), w, key=coverage)
        for rotation in monitor.counted("planes", range(planes)):
            plane = _random_plane(w, rng, through_axis=rotation % 2 == 0)
            if plane is None:
                continue
            direction = best_direction_in_plane(inside @ plane, outside @ plane)
            if direction is not None:
                w = max(plane @ direction, w, key=coverage)
    _, b = covered(inside @ w, outside @ w)
    return w, b


def _random_plane(w: np.ndarray, rng: np.random.Generator, through_axis: bool) -> np.ndarray | None:
    """An orthonormal `(features, 2)` basis of w and a random direction or axis. None if the two are parallel."""
    if through_axis:
        other = np.zeros(len(w))
        other[rng.integers(len(w))] = 1.0
    else:
        other = rng.standard_normal(len(w))
    other = other - (other @ w) * w
    norm = np.linalg.norm(other)
    return np.column_stack([w, other / norm]) if norm > 1e-6 else None


def _logistic_direction(inside: np.ndarray, outside: np.ndarray, start: np.ndarray) -> np.ndarray:
    """The w of logistic regression under one-sided noise: x is outside with probability `gamma sigmoid(b - w.x)`."""
    n_inside = len(inside)
    x = np.vstack([inside, outside])
    spread = np.where(x.std(0) > 0, x.std(0), 1.0)
    x = np.column_stack([(x - x.mean(0)) / spread, np.ones(len(x))])

    def loss(theta: np.ndarray) -> tuple[float, np.ndarray]:
        """The penalised negative log-likelihood and its gradient, for `theta = [w, -b, logit(gamma)]`."""
        w = theta[:-2]
        z = x @ theta[:-1]
        log_p_outside = log_expit(theta[-1]) + log_expit(-z)
        p_inside = -np.expm1(log_p_outside[:n_inside]) + 1e-12
        value = -np.log(p_inside).sum() - log_p_outside[n_inside:].sum() + RIDGE * w @ w / 2
        # The derivative of the loss with respect to each `log_p_outside`.
        slope = np.append(np.exp(log_p_outside[:n_inside]) / p_inside, np.full(len(outside), -1.0))
        linear_gradient = -(slope * expit(z)) @ x + np.append(RIDGE * w, 0)
        gamma_gradient = slope.sum() * expit(-theta[-1])
        return value, np.append(linear_gradient, gamma_gradient)

    initial = np.append(start * spread / np.linalg.norm(start * spread), [0, 0])
    with single_threaded_blas():  # NumPy and SciPy each have their own, whose threads would wait for one another
        w = minimize(loss, initial, jac=True, method="L-BFGS-B").x[:-2] / spread
    return w / np.linalg.norm(w) if w.any() else start
