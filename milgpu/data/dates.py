"""Dates as people spell them, each brought to one spelling: `2024-01-31`, or `2024-01-31 08:30:00`."""

import re
from collections.abc import Sequence
from datetime import date, timedelta

from dateutil import parser

ORDERS = ("day_first", "month_first")
_TIME = r"(,?[ T]\d\d?:\d\d.*)?"
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAY = r"\d\d?(st|nd|rd|th|\.)?"
_YEAR_LAST = re.compile(rf"(?P<first>\d\d?)(?P<mark>[-./])(?P<second>\d\d?)(?P=mark)(\d{{4}}|(?<=/)\d\d){_TIME}")
_PLAIN = re.compile(
    rf"(\d{{4}}[-./]\d\d?[-./]\d\d?|{_DAY}[- ]?{_MONTH},?[- ]?\d\d(\d\d)?|{_MONTH} {_DAY},? \d{{4}}){_TIME}",
    re.IGNORECASE,
)


def spelled(moment: date) -> str:
    """A date, with its time unless that is midnight."""
    return str(moment).removesuffix(" 00:00:00")


def are_dates(texts: Sequence[str]) -> bool:
    """Whether there are texts, and each has the form of a day, a month and a year."""
    return bool(texts) and all(_PLAIN.fullmatch(text) or _YEAR_LAST.fullmatch(text) for text in texts)


def is_date_name(name: str) -> bool:
    """Whether a column's name, such as `assay_date`, says that it holds dates."""
    return "date" in re.split(r"[\W_]+", name.casefold())


def from_serials(texts: Sequence[str]) -> list[str] | None:
    """A spreadsheet's counts of days as dates; None unless all are such, from 1954 to 2064."""
    if not all(re.fullmatch(r"[2-5]\d{4}", text) for text in texts):
        return None
    return [spelled(date(1899, 12, 30) + timedelta(int(text))) for text in texts]


def find_order(texts: Sequence[str]) -> str | None:
    """The one of `ORDERS` that some dates show, by a number above 12 or by their full stops; else None."""
    matches = list(filter(None, map(_YEAR_LAST.fullmatch, texts)))
    if any(int(match["second"]) > 12 for match in matches):
        return "month_first"
    if any(int(match["first"]) > 12 or match["mark"] == "." for match in matches):
        return "day_first"
    return None


def contradicts(text: str, order: str) -> bool:
    """Whether a date has a number above 12 where the order has its month."""
    match = _YEAR_LAST.fullmatch(text)
    return match is not None and int(match["second" if order == "day_first" else "first"]) > 12


def in_doubt(text: str) -> bool:
    """Whether a date's day and month could change places."""
    match = _YEAR_LAST.fullmatch(text)
    return match is not None and int(match["first"]) != int(match["second"])


def respelled(text: str, order: str | None) -> str:
    """A date in the one spelling. One that is in doubt without an `order`, or that no calendar has, stays as it is."""
    if order is None and in_doubt(text):
        return text
    day_first = order == "day_first" and bool(_YEAR_LAST.fullmatch(text))
    try:
        return spelled(parser.parse(text, dayfirst=day_first))
    except parser.ParserError:
        return text
