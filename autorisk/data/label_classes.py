"""Inference of a target's classes, and of which one is positive, from the strings in its column."""

import re
from enum import IntEnum

import pyarrow as pa
import pyarrow.compute as pc

from autorisk.config import TargetConfig
from autorisk.data.samples import FALSE_STRINGS, TRUE_STRINGS
from autorisk.errors import InputError
from autorisk.io.parsing.casting import normalize_array, to_lowercase_category

_MAX_CLASS_COUNT = 100
_BOOLEAN_STRINGS = frozenset(TRUE_STRINGS + FALSE_STRINGS)
_MISSING_LABEL_STRINGS = ("nan", "na", "<na>", "n/a", "#n/a", "n.a.", "null", ".", "-", "--", "?")
_SEX_CLASSES = ({"female", "male"}, {"f", "m"})
_NUMBER_PATTERN = re.compile(r"[-+(]?[$€£]?[.,]?\d[\d.,]*(e[-+]?\d+)?[)%]?( ?[a-z]{3}| ?[$€£])?")
_NEGATION_PATTERN = re.compile(r"(?:not|non|no|un) ?(.+)")
_BAD_OUTCOME_PATTERN = re.compile(
    r"bad|default(ed|er)?|fraud(ulent)?|delinquent|(charged?|written|write) ?off|churn(ed)?|overdue|late"
)
_GOOD_OUTCOME_PATTERN = re.compile(
    r"good|(fully |re)?paid( off)?|current|performing|ok|legit(imate)?|genuine|retained|on ?time"
)


class _Polarity(IntEnum):
    """The outcome that a class name denotes. Negating the value negates the name."""

    GOOD = -1
    UNKNOWN = 0
    BAD = 1


def normalize_labels(values: pa.Array) -> pa.Array:
    """Convert values to lowercase strings, without the trailing zeros of a database's decimal type."""
    if pa.types.is_decimal(values.type):
        values = values.cast(pa.float64())
    return pc.replace_substring_regex(to_lowercase_category(values), r"^(-?\d+)\.0+$|^(0)e-\d+$", r"\1\2")


def list_missing_labels(target: TargetConfig) -> pa.Array:
    """Return the normalized strings that mean unlabeled: `target.missing`, and the defaults that are not `positive`."""
    positive_labels = _normalize_config_labels(target.positive).to_pylist()
    defaults = [label for label in _MISSING_LABEL_STRINGS if label not in positive_labels]
    return _normalize_config_labels([*target.missing, *defaults])


def is_boolean_column(labels: pa.Array) -> bool:
    """Return whether every non-null normalized label is a spelling of true or false."""
    return _get_unique_labels(labels) <= _BOOLEAN_STRINGS


def normalize_booleans(labels: pa.Array) -> pa.Array:
    """Replace each spelling of true with "1" and of false with "0", since merged files mix them."""
    is_true = pc.is_in(labels, pa.array(TRUE_STRINGS))
    is_false = pc.is_in(labels, pa.array(FALSE_STRINGS))
    return pc.if_else(is_true, "1", pc.if_else(is_false, "0", labels))


def check_unambiguous_kind(labels: pa.Array, target: TargetConfig) -> None:
    """Without `target.kind`, raise `InputError` if an amount or a placeholder such as "pending" would be a class."""
    if target.kind:
        return
    unique_labels = _get_unique_labels(labels)
    positive_labels = set(_normalize_config_labels(target.positive).to_pylist())
    numeric_labels = {label for label in unique_labels if _NUMBER_PATTERN.fullmatch(label)}
    boolean_labels = unique_labels & _BOOLEAN_STRINGS
    other_labels = sorted(unique_labels - numeric_labels - positive_labels - _BOOLEAN_STRINGS)
    has_true_and_false = boolean_labels.intersection(TRUE_STRINGS) and boolean_labels.intersection(FALSE_STRINGS)
    if has_true_and_false and 0 < len(other_labels) <= len(boolean_labels) and numeric_labels <= boolean_labels:
        raise InputError(
            f"target {target.name!r}: has {other_labels[0]!r} beside yes and no; if it means unlabelled, list it under "
            "`missing`, and if it is an outcome, set `kind: classes`"
        )
    if not positive_labels and len(numeric_labels) > max(2, len(other_labels)):
        raise InputError(
            f"target {target.name!r}: has {len(numeric_labels):,} different numbers; set `kind: number` for "
            "regression, `kind: classes` if they are class names, or list the `positive` and `missing` ones"
        )


def binarize_labels(labels: pa.Array, target: TargetConfig) -> tuple[pa.Array, list[str]]:
    """Map normalized labels to two classes, `target.positive` against the rest.

    Returns:
        The class name of each label, with nulls preserved, and the names of the negative and the positive class.
    """
    positive_labels = _normalize_config_labels(target.positive)
    if len(positive_labels) == 1 and positive_labels[0].as_py() in _BOOLEAN_STRINGS and is_boolean_column(labels):
        positive_labels = pa.array(TRUE_STRINGS if positive_labels[0].as_py() in TRUE_STRINGS else FALSE_STRINGS)
    positive_class = " or ".join(target.positive)
    negative_class = f"not {positive_class}"
    class_names = pc.if_else(pc.is_in(labels, positive_labels), positive_class, negative_class)
    return pc.if_else(labels.is_null(), None, class_names), [negative_class, positive_class]


def infer_classes(training_labels: pa.Array, target: TargetConfig) -> list[str]:
    """Return the classes of the normalized training labels. Of two classes, the second is the positive one.

    Raises:
        InputError: There are too many classes, or it is ambiguous which of two is the bad outcome.
    """
    counts = {entry["values"]: entry["counts"] for entry in pc.value_counts(training_labels).to_pylist()}
    if len(counts) > _MAX_CLASS_COUNT:
        raise InputError(
            f"target {target.name!r}: has {len(counts):,} different values, and the limit is {_MAX_CLASS_COUNT} "
            "classes; group its values, list the `positive` ones, or set `kind: number`"
        )
    if len(counts) != 2:
        return sorted(counts)
    if counts.keys() == {"0", "1"}:
        if not target.kind and _infer_polarity(target.column.lower().removeprefix("is")) == _Polarity.GOOD:
            raise InputError(
                f"target {target.name!r}: by its name, 1 is the good outcome, and points fall as the probability of "
                "the positive class rises; set `positive: 0` to predict the bad outcome, or `positive: 1`"
            )
        return ["0", "1"]
    first, second = sorted(counts, key=_infer_polarity)
    if _infer_polarity(first) == _Polarity.GOOD and _infer_polarity(second) == _Polarity.BAD:
        return [first, second]
    if target.kind == "classes" or counts.keys() in _SEX_CLASSES:  # neither class is a risk, so the rarer is positive
        return sorted(counts, key=lambda label: (-counts[label], label))
    raise InputError(
        f"target {target.name!r}: has the classes {first!r} and {second!r}, and it is ambiguous which is the bad "
        f"outcome; name it, as in `{{name: {target.name}, positive: ...}}`"
    )


def _normalize_config_labels(labels: list[str]) -> pa.Array:
    return normalize_labels(normalize_array(pa.array(labels, pa.string())))


def _get_unique_labels(labels: pa.Array) -> set[str]:
    return set(pc.unique(labels).drop_null().to_pylist())


def _infer_polarity(name: str) -> _Polarity:
    name = re.sub(r"[\W_]+", " ", name).strip()
    if negation := _NEGATION_PATTERN.fullmatch(name):
        return _Polarity(-_infer_polarity(negation[1]))
    if _BAD_OUTCOME_PATTERN.fullmatch(name):
        return _Polarity.BAD
    return _Polarity.GOOD if _GOOD_OUTCOME_PATTERN.fullmatch(name) else _Polarity.UNKNOWN
