"""Every name that the manual documents can be imported."""

import pkgutil
import re
from functools import reduce
from pathlib import Path

import pytest

import autorisk

ROOT = Path(__file__).parents[2]
MANUAL = "\n".join(path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))])
ENTRY_POINT_GROUPS = {"autorisk.fields", "autorisk.encoders", "autorisk.readouts", "autorisk.tasks"}

# Names that the manual mentions without their module or class.
UNQUALIFIED_NAMES = {
    "autorisk:Run": "embed score summary saw_labels task_weights",
    "autorisk.registry": "FIELDS ENCODERS READOUTS TASKS",
    "autorisk.ranks": "mean",
    "autorisk.batch": "Codes.of Encoded Layout.owner_of Layout.tile FieldBatch.with_mask SourceBatch.with_fields",
    "autorisk.plugins:Field": (
        "Settings fit restore encode embedding count_unknown in_sequence check outside_digest show name_of"
    ),
    "autorisk.plugins:FieldEmbedding": "forward loss table_rows start_from use_full_softmax rhythm_rows ignore_cut_off",
    "autorisk.plugins:Encoder": "Settings adjust through_layers fixed_shape normalised readouts",
    "autorisk.plugins:Readout": "Settings any_encoder causal start_from learned",
    "autorisk.plugins:Task": (
        "Settings create for_model prepare start_from saved reader paired labelled causal cut_offs"
    ),
}


def list_qualified_names():
    names = set(re.findall(r"(?<![\w./-])autorisk(?:\.[A-Za-z_]\w*)+", MANUAL)) - ENTRY_POINT_GROUPS
    for module, imported_names in re.findall(r"(?m)^from (autorisk[\w.]*) import (.+)", MANUAL):
        names.update(f"{module}.{name.strip()}" for name in imported_names.split(","))
    return sorted(names)


@pytest.mark.parametrize("name", list_qualified_names())
def test_qualified_name_resolves(name):
    pkgutil.resolve_name(name)


@pytest.mark.parametrize("namespace", UNQUALIFIED_NAMES)
def test_unqualified_names_resolve(namespace):
    for name in UNQUALIFIED_NAMES[namespace].split():
        reduce(getattr, name.split("."), pkgutil.resolve_name(namespace))


@pytest.mark.parametrize("name", sorted(set(autorisk.__all__) - {"__version__"}))
def test_exported_name_callable(name):
    assert callable(getattr(autorisk, name))
