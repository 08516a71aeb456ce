"""Sample tables and reading helpers for the tests of `autorisk.io`."""

import json

import pyarrow as pa

from autorisk.config import load_config
from autorisk.data.external_sort import order_events
from autorisk.data.schema import create_fields
from autorisk.io.event_reader import EventReader, InferredFormats
from tests.fixtures.builders import make_source_config, read_source_events

FIELDS = {"kind": "category", "amount": "amount"}
AMOUNT_FIELDS = {"amount": "amount"}

# Values that type inference would corrupt: a leading zero, "NA", and non-ASCII text.
CLEAN_CSV = "user,time,kind,amount\n007,2024-03-04 09:05:00,NA,1234.5\n7,2024-04-25 10:00:00,café,-12.5\n"
CLEAN_EVENTS = [
    {"source": "s", "user": "007", "time": "2024-03-04T09:05:00Z", "fields": {"kind": "NA", "amount": 1234.5}},
    {"source": "s", "user": "7", "time": "2024-04-25T10:00:00Z", "fields": {"kind": "café", "amount": -12.5}},
]

STATEMENT_CSV = "user,time,kind,amount\nu1,2024-03-04,pos,1.5\nu2,2024-03-05,atm,-20\nu2,2024-03-06,pos,3\n"
STATEMENT_COLUMNS = ["user", "time", "kind", "amount"]
STATEMENT_ROWS = [("u1", "2024-03-04", "pos", 1.5), ("u2", "2024-03-05", "atm", -20), ("u2", "2024-03-06", "pos", 3)]
STATEMENT_RECORDS = [dict(zip(STATEMENT_COLUMNS, row, strict=True)) for row in STATEMENT_ROWS]


def get_field_values(events, name):
    return [event["fields"][name] for event in events]


def read_rows(path, fields=FIELDS, **source_keys):
    """Return each event as a tuple of its user, its time (only the date at midnight) and its fields."""
    events = read_source_events(path, fields, **{"time": "time", **source_keys})
    return [(event["user"], event["time"].removesuffix("T00:00:00Z"), *event["fields"].values()) for event in events]


def read_array_values(values, field_type, **source_keys):
    """Read `values` from an in-memory table as a field of `field_type`."""
    table = pa.table({"user": ["u"] * len(values), "x": values})
    return get_field_values(read_source_events(table, {"x": field_type}, **source_keys), "x")


def read_csv_values(write_file, strings, field_type, **source_keys):
    """Read `strings` from a CSV file as a field of `field_type`."""
    path = write_file(format_csv_column(strings))
    return get_field_values(read_source_events(path, {"x": field_type}, **source_keys), "x")


def read_csv_times(write_file, strings, **source_keys):
    """Read `strings` from a CSV file as event times."""
    path = write_file(format_csv_column(strings))
    return [event["time"] for event in read_source_events(path, {"user": "category"}, time="x", **source_keys)]


def format_csv_column(strings):
    return "user,x\n" + "".join(f'{index},"{string}"\n' for index, string in enumerate(strings))


def read_with_formats(columns, fields=AMOUNT_FIELDS, trained_formats=None, **source_keys):
    """Return the sorted events of an in-memory table and its formats. With `trained_formats`, it is new data."""
    source = load_config(make_source_config(pa.table(columns), fields, time="time", **source_keys)).sources["s"]
    reader = EventReader("s", source, [str(field.reads) for field in create_fields("s", source)], None)
    if trained_formats:
        reader.set_default_formats(InferredFormats.from_state(json.loads(json.dumps(trained_formats.to_state()))))
    events = order_events(pa.Table.from_batches(list(reader)), source)
    return events.table, reader.inferred_formats
