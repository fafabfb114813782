"""A table's column of dates or times as numbers: the hour, the weekday and the age."""

import re
import warnings
from datetime import date

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.tseries.api import guess_datetime_format

from milgpu.core.schema import find_name
from milgpu.data import dates
from milgpu.data.numbers import MISSING, as_text
from milgpu.data.options import Options
from milgpu.runtime.errors import DataWarning, InputError

JUDGED_CELLS = 40  # at even steps, of which one must be a date
YEARS_AHEAD = 10  # the most, for a year of two digits
NO_DATES = ("NaT", "0000-00-00", "0000-00-00 00:00:00")
_ZONE = r"(:\d\d(?:\.\d+)?(?: ?[AP]M)?) ?(?:Z|[A-Z]{3,4}|(?:UTC|GMT)?[-+]\d\d?(?::?\d\d)?)$"  # after a time of day
_CLOCK = r"([01]?\d|2[0-3]):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?"
_EPOCH = np.datetime64("1970-01-01", "s")
_EPOCH_WEEKDAY = 3  # a Thursday


def as_stamps(cells: pd.Series, name: str, options: Options) -> tuple[np.ndarray, str | None] | None:
    """A column's times on the local clock, if it holds dates whose days and months are not in doubt.

    Returns
    -------
    times : datetime64 ndarray of shape (rows,)
        NaT where a cell is empty.
    order : one of `dates.ORDERS`, or None
        The one that the column's texts show.
    """
    if cells.dtype.kind == "M":
        stored = pd.DatetimeIndex(cells.astype(object) if isinstance(cells.dtype, pd.ArrowDtype) else cells)
        return stored.tz_localize(None).to_numpy("datetime64[s]"), None
    were_stamps = options.like is not None and find_name(name, options.like.stamps) is not None
    if not were_stamps and not any(dates.are_dates([text]) for text in _some_texts(cells)):
        return None

    codes, values = pd.factorize(cells)
    texts = pd.Series([as_text(value) for value in values], dtype=str)
    texts = texts.str.replace(_ZONE, r"\1", regex=True).mask(texts.isin([*MISSING, *NO_DATES, *options.missing]))
    if were_stamps and (from_counts := dates.from_serials(texts.dropna().tolist())):
        texts[texts.notna()] = from_counts
    times = _parsed(texts.where(texts.str.match(r"\d{4}-\d\d?-\d", na=False)), "ISO8601")
    others = texts[times.isna()].dropna()
    spelt = others[np.array([dates.are_dates([text]) for text in others], bool)]
    order = _order(spelt.tolist(), name, options)
    if order is None and (doubtful := next(filter(dates.in_doubt, spelt), None)):
        fault = f"column {name!r}: day and month are in doubt in {doubtful!r}"
        fix = "say dates=day_first or dates=month_first"
        if were_stamps:
            raise InputError(f"{fault}; {fix}")
        warnings.warn(f"{fault}, so it is read as text; {fix}", DataWarning, stacklevel=2)
        return None
    if len(spelt):
        times = times.fillna(_in_any_spelling(spelt, order))

    is_wrong = (times.isna() & texts.notna()).to_numpy()
    if not were_stamps and is_wrong.sum() > times.count():
        return None
    if is_wrong.any():
        row = cells.index[(codes == is_wrong.argmax()).argmax()]
        otherwise = "" if were_stamps else ", or name the column under categorical= or ignore="
        raise InputError(
            f"row {row}, column {name!r}: {texts[is_wrong.argmax()]!r} is not a date; correct it, or name it under "
            f"missing={otherwise}"
        )
    return np.append(times.to_numpy("datetime64[s]"), np.datetime64("NaT", "s"))[codes], order


def as_hours(cells: pd.Series) -> pa.ChunkedArray | None:
    """A column of times of day, such as `13:40`, in hours; None if it holds anything else."""
    if not any(re.fullmatch(_CLOCK, text) for text in _some_texts(cells)):
        return None
    codes, values = pd.factorize(cells)
    texts = pd.Series([as_text(value) for value in values], dtype=str)
    hours, minutes, seconds = texts.str.extract(f"^{_CLOCK}$").astype(float).to_numpy().T
    if (np.isnan(hours) & ~texts.isin(MISSING)).any():
        return None
    return pa.chunked_array([np.append(hours + minutes / 60 + np.nan_to_num(seconds) / 3600, np.nan)[codes]])


def stamp_features(times: np.ndarray) -> list[pa.ChunkedArray]:
    """The hour, the weekday from 0 for Monday, and the days since 1970, from which each fit takes the age."""
    days, seconds = np.divmod((times - _EPOCH) / np.timedelta64(1, "s"), 86400)
    features = (seconds / 3600, (days + _EPOCH_WEEKDAY) % 7, days + seconds / 86400)
    return [pa.chunked_array([values]) for values in features]


def _some_texts(cells: pd.Series) -> list[str]:
    known = cells[:0] if cells.dtype.kind in "biuf" else cells.dropna()
    return [as_text(cell) for cell in known.iloc[:: max(1, len(known) // JUDGED_CELLS)]]


def _order(texts: list[str], name: str, options: Options) -> str | None:
    """Of day and month: as the user says, or as the texts show, or as it was in training."""
    in_training = options.remembered("date_orders", {})
    order = options.dates or dates.find_order(texts) or in_training.get(find_name(name, in_training))
    order = order or options.remembered("dates")
    odd = next((text for text in texts if dates.contradicts(text, order)), None) if order else None
    if odd and options.dates:
        raise InputError(f"column {name!r}: {odd!r} is not {order}; correct it, or leave out dates=")
    if odd:
        other = next(text for text in texts if dates.contradicts(text, "day_first"))
        raise InputError(f"column {name!r} has both {odd!r} and {other!r}; write its days and months in one order")
    return order


def _parsed(texts: pd.Series, form: str) -> pd.Series:
    """NaT for the texts of another form."""
    return pd.to_datetime(texts, format=form, errors="coerce", utc=True).dt.tz_localize(None).dt.as_unit("s")


def _in_any_spelling(texts: pd.Series, order: str | None) -> pd.Series:
    """Those that are spelt as the first is are parsed all at once, and only the others one by one."""
    first = texts.iloc[0]
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # that the order does not apply to it
        form = guess_datetime_format(first, dayfirst=order == "day_first" and not first[:4].isdigit())
    times = _parsed(texts, form or "ISO8601")
    rest = texts[times.isna()]
    times = times.fillna(_parsed(rest.map(lambda text: dates.respelled(text, order)).astype(str), "ISO8601"))
    has_short_year = ~texts.str.match(r"[^:]*\d{4}")
    is_last_century = has_short_year & (times.dt.year > date.today().year + YEARS_AHEAD)
    return times.mask(is_last_century, times - pd.DateOffset(years=100))
