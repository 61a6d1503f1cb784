"""Validation of options and settings. Each error names the setting, the allowed values and the given value."""

from collections.abc import Collection
from numbers import Integral, Real

from mfc_np.errors import MfcError


def validate_integer(name: str, value: object, min_value: int, max_value: int, optional: bool = False) -> None:
    """Raise `MfcError` unless `value` is an integer in [`min_value`, `max_value`], or None if `optional`."""
    if value is None and optional:
        return
    if isinstance(value, bool) or not isinstance(value, Integral) or not min_value <= int(value) <= max_value:
        raise MfcError(f"{name} must be an integer in [{min_value}, {max_value}], got {value!r}")


def validate_float(name: str, value: object, min_value: float, max_value: float, optional: bool = False) -> None:
    """Raise `MfcError` unless `value` is a real number in [`min_value`, `max_value`], or None if `optional`."""
    if value is None and optional:
        return
    if isinstance(value, bool) or not isinstance(value, Real) or not min_value <= float(value) <= max_value:
        raise MfcError(f"{name} must be a number in [{min_value:g}, {max_value:g}], got {value!r}")


def validate_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Raise `MfcError` unless `value` is one of `choices`."""
    if not any(isinstance(value, type(choice)) and value == choice for choice in choices):
        raise MfcError(f"{name} must be {' or '.join(map(repr, choices))}, got {value!r}")
