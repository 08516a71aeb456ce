import json

import numpy as np
import pyarrow as pa
import pytest

import autorisk
from autorisk import InputError
from autorisk.config import load_config
from autorisk.io.event_reader import EventReader, InferredFormats
from autorisk.serving.handler import RequestHandler
from autorisk.serving.request import ScoringRequest
from tests.fixtures.builders import TINY_OVERRIDES, make_source_config, read_source_events, stack_vectors
from tests.io.helpers import AMOUNT_FIELDS, get_field_values, read_rows


def read_signed_amounts(table, **field_keys):
    fields = {"amount": {"kind": "amount", "column": "in", **field_keys}}
    return get_field_values(read_source_events(table, fields), "amount")


def test_read_amounts_applies_debit_settings():
    table = pa.table({"user": [1] * 3, "in": ["5", "-", None], "out": ["-", "7", None], "side": ["DR", "CR", "DR"]})
    assert read_signed_amounts(table, minus="out") == [5, -7, None]
    assert read_signed_amounts(table, negative_if={"side": "DR"}) == [-5, None, None]
    signed_table = table.set_column(2, "out", [[None, -7, None]])
    assert read_signed_amounts(signed_table, plus="out") == [5, -7, None]
    with pytest.raises(InputError, match="name it as `plus`"):
        read_signed_amounts(signed_table, minus="out")
    with pytest.raises(InputError, match="matches no row"):
        read_signed_amounts(table, negative_if={"side": "debit"})


def test_unique_treats_null_ids_as_distinct():
    table = pa.table({"user": [1] * 5, "id": ["t", "t", None, None, None], "amount": [1, 1, 2, 2, 3]})
    table = table.append_column("time", [["2024-03-04"] * 5])
    for unique in (["id"], ["time", "id"]):
        assert [row[2] for row in read_rows(table, AMOUNT_FIELDS, unique=unique)] == [1, 2, 2, 3]
    rows = read_rows(table, {**AMOUNT_FIELDS, "id": "category"}, unique=["time", "id"])
    assert [row[2] for row in rows] == [1, 2, 3]


def test_inferred_formats_state_round_trip():
    table = pa.table({"user": [1, 1], "time": ["25/03/2024", "04/03/2024"], "amount": ["[1]", "[2, 3]"]})
    source = load_config(make_source_config(table, AMOUNT_FIELDS, time="time", decimal=",")).sources["s"]
    reader = EventReader("s", source, ["number"], None)
    list(reader)
    state = reader.inferred_formats.to_state()
    assert state == {"formats": {"f0": ",", "time": True, "newest_first": True}, "list_columns": ["f0"]}
    assert InferredFormats.from_state(json.loads(json.dumps(state))) == reader.inferred_formats


@pytest.mark.integration
def test_embed_request_uses_training_formats(write_file, tmp_path):
    records = [
        {"Date": f"{day}/03/2024", "Time": "09:00", "sum": {"in": "-", "out": f"{day},50"}, "state": state}
        for day, state in [(25, "done"), (14, "pending"), (13, "done"), (4, "done")]
    ]
    for user in "abc":
        write_file(json.dumps(records), f"all/{user}.json")
    fields = {"amount": {"kind": "amount", "column": "sum.in", "minus": "sum.out"}}
    config = make_source_config(
        tmp_path / "all", fields, user="filename", time=["Date", "Time"], skip={"state": "pending"}
    )
    run = autorisk.train(config, tmp_path / "run", TINY_OVERRIDES)
    handler = RequestHandler(autorisk.load(run.model_directory), allow_drift=True)
    response = handler.embed(ScoringRequest(events={"s": records}))
    assert response["events"] == 3
    np.testing.assert_allclose(response["vector"], stack_vectors(run.embed())[0], atol=1e-5)
    # The date 4/03 alone does not determine that the day is first.
    assert handler.embed(ScoringRequest(events={"s": records[3:]}, as_of="2024-03-05"))["events"] == 1
