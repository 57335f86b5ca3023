"""The kinds of entry in the table of verl's keys."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from megarlhf.errors import UserError

Given = Mapping[str, Any]  # all that the user gave, by dotted key


class Translated(NamedTuple):
    key: str
    value: Any
    note: str = ""


class Unneeded(NamedTuple):
    reason: str


class Refused(NamedTuple):
    reason: str


Fate = Translated | Unneeded | Refused
# From a key's value, with all the others at hand.
Rule = Callable[[Any, Given], Fate]


def to(key: str, convert: Callable[[Any, Given], Any] = lambda value, given: value) -> Rule:
    """In verl null means that a key is not set."""
    return lambda value, given: Unneeded("it is null") if value is None else Translated(key, convert(value, given))


def renamed(key: str, **names: str) -> Rule:
    return to(key, lambda value, given: names.get(value, value))


def unneeded(reason: str) -> Rule:
    return lambda value, given: Unneeded(reason)


def only(*neutral: Any, otherwise: str) -> Rule:
    """For what we lack: null and the values that turn it off pass."""
    return lambda value, given: (
        Unneeded("that is how it works here") if value is None or value in neutral else Refused(otherwise)
    )


def when(condition: Callable[[Given], Any], rule: Rule, otherwise: str) -> Rule:
    return lambda value, given: rule(value, given) if condition(given) else Unneeded(otherwise)


def switch(given: Given, key: str) -> bool | None:
    """None if it is left out."""
    value = given.get(key)
    if isinstance(value, bool | None):
        return value
    if value not in (0, 1):
        raise UserError(f"{key}={value} is not valid. Write true or false.")
    return bool(value)
