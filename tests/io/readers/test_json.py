import json

import pytest

from autorisk import InputError
from tests.fixtures.builders import read_source_events
from tests.io.helpers import STATEMENT_RECORDS, STATEMENT_ROWS, get_field_values, read_rows


def test_read_json_reports_invalid_line(write_file):
    line = '{"user": 1, "kind": "a"}'
    for text, message in [(f"{line}\n[1]\n {line}\n", "line 2 is not one JSON object"), (f"[{line},\n{{]", "line 2")]:
        with pytest.raises(InputError, match=message):
            read_source_events(write_file(text, "e.json"))


def test_read_json_unwraps_envelope(write_file):
    # The suffix does not indicate JSON, so the format is detected from the content.
    assert read_rows(write_file(json.dumps({"count": 3, "data": STATEMENT_RECORDS}), "response.txt")) == STATEMENT_ROWS
    path = write_file(json.dumps({"data": STATEMENT_RECORDS}), "e.json")
    with pytest.raises(InputError, match="holds list"):
        read_source_events(path, {"data.kind": "category"}, user="data.user")


def test_read_json_replaces_lone_surrogate(write_file):
    path = write_file(r'{"user": 1, "body": "a \ud83d \ud83d\ude00 \\ud83d"}', "e.jsonl")
    assert get_field_values(read_source_events(path, {"body": "text"}), "body") == ["a \ufffd 😀 \\ud83d"]
