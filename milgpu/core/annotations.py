"""Annotations: labels of single instances that the user offers for training.

They are the attribute "annotation" of the bags: 1, 0 or NaN for each instance. So they follow their bags into every
fold, and a fit has only those of its own training bags.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from milgpu.core.alignment import by_source_row
from milgpu.core.arrays import as_array, on_host
from milgpu.core.bags import Bags
from milgpu.core.labels import as_flags, as_number, is_unknown
from milgpu.core.targets import Target
from milgpu.runtime.errors import InputError, listed

ANNOTATION = "annotation"
STANDS_ALONE = "stands_alone"  # the attribute that marks an annotated instance which a fit has as a bag of one


def with_annotations(bags: Bags, values: Any) -> Bags:
    """The same bags, with these annotations in place of any that they have. With None they stay as they are.

    Parameters
    ----------
    bags : Bags
    values : array of shape (instances,), a list of one array for each bag, or a column of the bags' data frame
        1 or True for a positive instance, 0 or False for a negative one, and NaN or None for the rest.

    Returns
    -------
    Bags
    """
    if values is None:
        return bags
    if isinstance(values, list | tuple) and values and np.ndim(on_host(values[0])) >= 1:
        values = np.concatenate(list(map(as_array, values)))
    given = as_array(by_source_row(values, bags))
    if given.shape != (bags.n_instances,):
        raise InputError(
            f"annotations need 1, 0 or NaN for each of the {bags.n_instances:,} instances; got the shape {given.shape}"
        )
    known = ~is_unknown(given)
    if not known.any():
        return without_annotations(bags)
    if odd := set(given[known].tolist()) - {0, 1}:
        raise InputError(f"an annotation is 1, 0, or NaN for none; got {listed(sorted(odd, key=str))}")
    return bags.with_instance_attrs(**{ANNOTATION: as_flags(given, "the annotations").astype(np.float32)})


def without_annotations(bags: Bags) -> Bags:
    """The same bags, whose instances have no annotations."""
    return bags.with_instance_attrs(**{ANNOTATION: None}) if bags.has_instance_attr(ANNOTATION) else bags


def annotations_of(bags: Bags) -> np.ndarray | None:
    """1, 0 or NaN for each instance; None if no instance of these bags is annotated."""
    if not bags.has_instance_attr(ANNOTATION):
        return None
    annotations = as_array(bags.stored_instance_attrs[ANNOTATION])
    return None if np.isnan(annotations).all() else annotations


def is_annotated(bags: Bags) -> np.ndarray:
    """A mask of shape (instances,)."""
    annotations = annotations_of(bags)
    return np.zeros(bags.n_instances, bool) if annotations is None else ~np.isnan(annotations)


def check_target(target: Target, option: str) -> None:
    """Raise `InputError` unless the labels are two classes. `option` is what the user should then leave out."""
    if not takes_annotations(target):
        raise InputError(
            f"annotations say yes or no of an instance, so they need two classes, and the labels have "
            f"{target.in_words()}; leave out {option}"
        )


def takes_annotations(target: Target) -> bool:
    """Whether a yes or a no is an instance's label under this target."""
    return target.has_classes and target.n_outputs == 1


def answer_words(classes: Sequence[Any]) -> tuple[str, str]:
    """The no and the yes that a user is asked to write. Beside classes such as 1 and 2, a 1 would be ambiguous."""
    numbers = [as_number(str(name)) for name in classes]
    return ("no", "yes") if 1 in numbers[:1] or 0 in numbers[1:] else ("0", "1")


def stands_alone(bags: Bags) -> np.ndarray:
    """A mask of the bags of a fit that are annotated instances."""
    if not bags.has_instance_attr(STANDS_ALONE):
        return np.zeros(len(bags), bool)
    return as_array(bags.stored_instance_attrs[STANDS_ALONE])[bags.starts]


def true_bags(bags: Bags, among: np.ndarray) -> np.ndarray:
    """Those of some bags of a fit that are not annotated instances. Only they show how large a bag is."""
    return among[~stands_alone(bags)[among]]
