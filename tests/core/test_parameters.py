import inspect

import pytest

import milgpu
from milgpu import InputError
from milgpu.core.parameters import declared_space, parameter, with_parameters
from milgpu.core.rules import POSITIVE, at_least
from milgpu.core.spaces import Range
from milgpu.learners import Learner


@with_parameters
class Parent(Learner):
    """The parent.

    Attributes
    ----------
    old_ : int
    """

    k: int = parameter(default=3, kw_only=False, allowed=at_least(1), search=[1, 3], help="Neighbours.")
    rate: float = parameter(default=0.1, allowed=POSITIVE, search=Range(0.01, 1.0, log=True), help="A rate.")


@with_parameters
class Child(Parent):
    """The child.

    Attributes
    ----------
    new_ : int

    References
    ----------
    A paper.
    """

    rate: float = parameter(default=0.5)
    plain: bool = True


@with_parameters
class Other(Learner):
    """A second parent."""

    depth: int = parameter(default=1, allowed=at_least(1), help="A depth.")


def test_a_class_has_the_declarations_of_all_its_bases():
    both = with_parameters(type("Both", (Parent, Other), {}))
    assert "A depth." in both.__doc__
    assert "Neighbours." in both.__doc__
    with pytest.raises(InputError, match="depth must be"):
        both(depth=0)._check_params()


def test_one_declaration_gives_the_constructor_the_checks_and_the_space():
    assert Child(5).get_params() == {"k": 5, "rate": 0.5, "plain": True} | Learner().get_params()
    with pytest.raises(InputError, match="rate must be a positive number; got 0"):
        Child(rate=0).fit([[[0.0]], [[1.0]]], [0, 1])
    assert declared_space(Child) == {"k": [1, 3], "rate": {"low": 0.01, "high": 1.0, "log": True}}
    assert inspect.signature(Parent).parameters["rate"].default == 0.1


def test_the_docstring_has_inherited_parameters_and_attributes():
    assert Child.__doc__.startswith(
        "The child.\n\nParameters\n----------\n"
        "k : int, default=3\n    Neighbours. Must be a whole number from 1. Searched over [1, 3].\n"
        "plain : bool, default=True\n"
        "rate : float, default=0.5\n    A rate. Must be a positive number. Searched from 0.01 to 1 on a log scale.\n"
        "scale : str | None, default='auto'\n"
    )
    assert "Attributes\n----------\nnew_ : int\nold_ : int\nclasses_ :" in Child.__doc__
    assert Child.__doc__.endswith("References\n----------\nA paper.")


def test_a_docstring_lists_the_attributes_of_every_base_once():
    for name in ("objectives_", "expansion_", "classes_"):
        assert milgpu.learners.MISVMBag.__doc__.count(f"\n{name} :") == 1
