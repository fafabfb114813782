"""A parameter is declared once. The constructor, the checks, the docstring and the search space come from that.

For example:

    @with_parameters
    class Mine(Learner):
        k: int = parameter(default=3, allowed=at_least(1), help="The number of neighbours.", search=[1, 3, 5])
"""

import inspect
import re
import textwrap
from collections.abc import Mapping
from dataclasses import MISSING, Field, dataclass, field
from functools import cache
from typing import Any, TypeVar, dataclass_transform

import torch

from milgpu.core.rules import Rule
from milgpu.core.spaces import Range
from milgpu.runtime.errors import InputError

Kind = TypeVar("Kind")
_SECTION = re.compile(r"^(\w[\w ]*)\n-{3,}\n", re.MULTILINE)  # a heading of numpydoc
_DOC_WIDTH = 100
# From a learner's parameter and its default, to what stored work means where it does not name that parameter. When a
# default changes, or a new parameter's default changes results, the value that gives the earlier results goes here.
UNSTATED = {("threshold", "auto"): None, ("scale", "auto"): "standard", ("scale", "auto_minmax"): "minmax"}


@dataclass(frozen=True)
class Declaration:
    """What `parameter` was told, besides the default."""

    help: str = ""
    allowed: Rule | None = None
    search: list[Any] | Range | Mapping[str, list[Any] | Range] | None = None

    def over(self, inherited: "Declaration") -> "Declaration":
        """This declaration, completed by the one that a base class has for the same parameter."""
        return Declaration(
            self.help or inherited.help, self.allowed or inherited.allowed, self.search or inherited.search
        )

    def space(self, name: str) -> dict[str, Any]:
        """The parameter's entries in a search space, in the form that a YAML file has."""
        if isinstance(self.search, Mapping):
            entries = {f"{name}__{inner}": values for inner, values in self.search.items()}
        else:
            entries = {name: self.search} if self.search else {}
        return {key: values.as_dict() if isinstance(values, Range) else list(values) for key, values in entries.items()}


def parameter(
    *,
    default: Any = MISSING,
    allowed: Rule | None = None,
    help: str = "",
    search: list[Any] | Range | Mapping[str, list[Any] | Range] | None = None,
    kw_only: bool = True,
) -> Any:
    """Declare a parameter of a class that is under `with_parameters`. Its annotation is its type.

    A subclass that declares an inherited parameter again gives its default, and inherits whatever else it leaves out.

    Parameters
    ----------
    default : optional
        Without one, the parameter is required.
    allowed : Rule, optional
        What `fit` accepts.
    help : str
        A sentence or two, for the docstring.
    search : list, Range or dict, optional
        The values that a default search tries. For a parameter that is an estimator, a dict gives them for that
        estimator's own parameters. A random search draws the parameters in the order of their declarations.
    kw_only : bool
        With False, the parameter may also be given by position.

    Returns
    -------
    dataclasses.Field
    """
    return field(default=default, kw_only=kw_only, metadata={"declaration": Declaration(help, allowed, search)})


@dataclass_transform(kw_only_default=True, eq_default=False, field_specifiers=(parameter, field))
def with_parameters(kind: type[Kind]) -> type[Kind]:
    """Class decorator: write the constructor, the checks and the docstring's list from the declared parameters.

    The constructor only stores its arguments, as scikit-learn wants. Inherited parameters are included, and so are
    the `Attributes` of the base classes' docstrings. An annotated attribute with a plain default is a parameter too.
    """
    declarations = dict(getattr(kind, "_declarations", {}))
    rules = dict(getattr(kind, "_rules", {}))
    for base in kind.__bases__[1:]:  # `getattr` has found those of the first base only
        for name, declaration in getattr(base, "_declarations", {}).items():
            declarations.setdefault(name, declaration)
        rules = getattr(base, "_rules", {}) | rules
    for name, value in vars(kind).items():
        if isinstance(value, Field) and "declaration" in value.metadata:
            own = value.metadata["declaration"]
            declarations[name] = own.over(declarations.get(name, Declaration()))
            if own.allowed:
                rules[name] = own.allowed
    written = kind.__doc__
    built: Any = dataclass(kw_only=True, eq=False, repr=False)(kind)
    # scikit-learn inspects the constructor three times for each candidate of a search.
    built.__init__.__signature__ = inspect.signature(built.__init__)
    built._declarations = declarations
    built._rules = rules
    built.__doc__ = _docstring(built, written)
    return built


def declared_space(kind: type) -> dict[str, Any]:
    """A class's default search space: for each searched parameter a list of values, or `{low, high, log}`."""
    space: dict[str, Any] = {}
    for name, declaration in getattr(kind, "_declarations", {}).items():
        space |= declaration.space(name)
    return space


def default_values(kind: type) -> dict[str, Any]:
    """The default of each of a class's parameters that has one."""
    arguments = inspect.signature(kind).parameters.values()
    return {argument.name: argument.default for argument in arguments if argument.default is not argument.empty}


def unstated_values(kind: type) -> dict[str, Any]:
    """For each parameter that has a default, its value in a model file or a fingerprint that leaves it out."""
    values = default_values(kind)
    declared = getattr(kind, "_declarations", {})
    for (name, default), unstated in UNSTATED.items():
        if name in declared and isinstance(values.get(name), str) and values[name] == default:
            values[name] = unstated
    return values


def constructor_arguments(kind: type) -> list[inspect.Parameter]:
    """A class's parameters in the order for readers: the positional ones, then its own, then those of its bases."""

    def generality(argument: inspect.Parameter) -> tuple[bool, int]:
        if argument.kind is not argument.KEYWORD_ONLY:
            return False, 0
        return True, sum(argument.name in getattr(base, "__dataclass_fields__", {}) for base in kind.__mro__)

    return sorted(inspect.signature(kind).parameters.values(), key=generality)


def _docstring(kind: type, written: str | None) -> str:
    summary, sections = _split(written)
    attributes = _entries(sections.pop("Attributes", ""))
    for base in kind.__bases__:
        if hasattr(base, "_declarations"):
            attributes += _entries(_split(base.__doc__)[1].get("Attributes", ""))
    generated = {
        "Parameters": sections.pop("Parameters", None) or _parameters_section(kind),
        "Attributes": "\n".join(dict.fromkeys(attributes)),
    }
    parts = [f"{title}\n{'-' * len(title)}\n{body}" for title, body in (generated | sections).items() if body]
    return "\n\n".join([summary, *parts]).strip()


def _entries(section: str) -> list[str]:
    """The entries of a section: each is a line that is not indented, and the indented ones below it."""
    return re.findall(r"^\S.*(?:\n+ .*)*", section, re.MULTILINE)


def _split(docstring: str | None) -> tuple[str, dict[str, str]]:
    """The text before the first heading, and the text under each heading."""
    summary, *rest = _SECTION.split(inspect.cleandoc(docstring or ""))
    return summary.strip(), {title: body.strip() for title, body in zip(rest[::2], rest[1::2], strict=True)}


def _parameters_section(kind: Any) -> str:
    lines = []
    for argument in constructor_arguments(kind):
        name = argument.name
        default = "" if argument.default is argument.empty else f", default={argument.default!r}"
        lines.append(f"{name} : {_type_name(argument.annotation)}{default}")
        declaration = kind._declarations.get(name, Declaration())
        sentences = [declaration.help]
        if name in kind._rules and argument.annotation is not bool:
            sentences.append(f"Must be {kind._rules[name].wanted}.")
        for key, values in declaration.space(name).items():
            which = "Searched" if key == name else f"`{key}` is searched"
            sentences.append(f"{which} {Range(**values) if isinstance(values, dict) else f'over {values}'}.")
        lines += _indented(" ".join(sentences).strip())
    return "\n".join(lines)


@cache  # dozens of learners inherit the same parameters
def _indented(text: str) -> tuple[str, ...]:
    return tuple(textwrap.wrap(text, _DOC_WIDTH, initial_indent="    ", subsequent_indent="    "))


def _type_name(annotation: Any) -> str:
    """An annotation without its modules' names."""
    return re.sub(r"\b(\w+\.)+", "", inspect.formatannotation(annotation))


def module_arguments(module: torch.nn.Module) -> dict[str, Any]:
    """The arguments that would build a torch module again: its attributes of the same names.

    A module that lacks one raises an `InputError`. An argument that became a scalar weight has that weight's value.
    """
    if type(module).__init__ is torch.nn.Module.__init__:
        return {}
    kept = getattr(module, "_arguments", {})  # milgpu's scorers keep theirs apart from their layers
    arguments = {}
    for name in inspect.signature(type(module)).parameters:
        if name not in kept and not hasattr(module, name):
            raise InputError(
                f"a {type(module).__name__} cannot be built again, since it does not keep its argument {name!r} as an "
                "attribute of that name"
            )
        value = kept[name] if name in kept else getattr(module, name)
        is_scalar_weight = isinstance(value, torch.Tensor) and value.ndim == 0
        arguments[name] = value.item() if is_scalar_weight else value
    return arguments
