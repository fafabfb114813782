"""A metric's value as text."""

IN_USERS_UNITS = ("rmse", "mae")
SMALL = 0.1


def as_figure(value: float, metric: str, digits: int = 3, signed: bool = False) -> str:
    """With so many decimals; or significant digits, for a small error in the labels' own units, such as mol/l."""
    is_small = metric.partition("_")[2] in IN_USERS_UNITS and 0 < abs(value) < SMALL
    return f"{value:{'+' if signed else ''}.{digits}{'g' if is_small else 'f'}}"
