"""Rounding to significant digits. Stored statistics are rounded so that none equals one user's exact value."""

import numpy as np


def round_significant(value: float, digits: int) -> float:
    """Round `value` to `digits` significant decimal digits."""
    return float(f"{value:.{digits}g}")


def round_array_significant(values: np.ndarray, digits: int) -> np.ndarray:
    """Return a float64 array of `values`, each rounded to `digits` significant decimal digits."""
    return np.array([round_significant(value, digits) for value in values.ravel().tolist()]).reshape(values.shape)


def format_significant(value: float, digits: int) -> str:
    """Format `value` with at most `digits` significant digits, without an exponent or trailing decimal zeros."""
    return np.format_float_positional(value, digits, fractional=False, trim="-")
