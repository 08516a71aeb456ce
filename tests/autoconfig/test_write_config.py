import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import autorisk
from autorisk import InputError
from autorisk.config import load_config
from tests.fixtures.builders import TINY_OVERRIDES, make_random_events
from tests.fixtures.processes import run_cli

CONFIG_PATH = Path("c.yaml")
EVENT_COUNT = 2400
USER_IDS = [f"u{index}" for index in range(60)]


@pytest.fixture(autouse=True)
def change_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_inferred_config(files):
    config_text = autorisk.init(files)
    CONFIG_PATH.write_text(config_text)
    return config_text


def init_from_csv(**tables):
    """Write each DataFrame or CSV text to NAME.csv, and write and return the config that is inferred from them."""
    for name, table in tables.items():
        Path(f"{name}.csv").write_text(table if isinstance(table, str) else table.to_csv(index=False))
    return write_inferred_config([f"{name}.csv" for name in tables])


def make_loans(**columns):
    return pd.DataFrame({"user": USER_IDS, "default": np.arange(60) % 4 // 3, **columns})


def make_lookup():
    return pd.DataFrame({"kind": list("abcdefgh"), "group": list("xxxxyyyy")})


def load_field_kinds():
    return {name: spec.kind for name, spec in load_config(CONFIG_PATH).sources["events"].fields.items()}


def find_marked_lines(config_text):
    return [line for line in config_text.splitlines() if "COULD NOT GUESS" in line]


def read_first_event():
    event = next(iter(autorisk.read_events(CONFIG_PATH)))
    return event["user"], event["time"], event["fields"]


@pytest.mark.integration
def test_init_synthetic_config_trains_unedited(synthetic_config_path):
    filenames = ("transactions.parquet", "sms.parquet", "apps.parquet", "loans.csv")
    CONFIG_PATH.write_text(run_cli("init", *map(synthetic_config_path.with_name, filenames), check=True).stdout)
    config = autorisk.train(CONFIG_PATH, "run", TINY_OVERRIDES).read_table_config()
    assert config.sources["transactions"].time == "booked_at"
    assert config.sources["transactions"].known_at == "loaded_at"
    assert config.sources["apps"].snapshot
    assert config.sources["sms"].fields["body"].kind == "text"
    samples = config.samples
    assert (samples.id, samples.as_of, samples.protected, samples.features) == ("loan_id", "applied_at", ["gender"], [])
    assert [target.name for target in samples.targets] == ["default"]


def test_init_joins_lookup_excluding_row_ids_and_labels():
    events = make_random_events().assign(trans_id=np.arange(EVENT_COUNT), is_fraud=np.arange(EVENT_COUNT) % 2)
    config_text = init_from_csv(events=events, kinds=make_lookup())
    assert "# trans_id: category    # left out: a row id" in config_text
    assert load_field_kinds() == {"kind": "category", "amount": "amount", "note": "category", "group": "category"}
    assert autorisk.check(CONFIG_PATH).sources[0].unmatched_row_count == 0


def test_init_handles_title_row_and_special_column_names():
    events = make_random_events().rename(columns={"user": "Customer No", "kind": 'x": z #', "note": "null"})
    init_from_csv(events="Statement;;;;\n\n" + events.to_csv(index=False, sep=";", decimal=","))
    assert load_field_kinds() == {'x": z #': "category", "amount": "amount", "null": "category"}
    assert autorisk.check(CONFIG_PATH).sources[0].event_count == EVENT_COUNT


@pytest.mark.parametrize(
    ("csv_text", "expected_prefix", "expected_error"),
    [
        ("user,date,kind\n1,03/04/2024,a\n1,05/04/2024,a\n", "# time_format:", "set `time_format`"),
        ("a,b\n1,x\n1,x\n", "user:", "user: found None"),
        ("user;amount\n1;2.000\n1;3.000\n", "# decimal:", "set `decimal"),
    ],
)
def test_init_marks_and_logs_unresolved_line(caplog, csv_text, expected_prefix, expected_error):
    config_text = init_from_csv(events=csv_text)
    [marked_line] = find_marked_lines(config_text)
    assert marked_line.strip().startswith(expected_prefix)
    assert f"line {config_text.splitlines().index(marked_line) + 1}: " in caplog.text
    with pytest.raises(InputError, match=expected_error):
        autorisk.check(CONFIG_PATH)


def test_init_leaves_ambiguous_cutoff_and_snapshot_unset():
    loans = pd.DataFrame({"user": USER_IDS, "paid": "2025-01-01", "start": "2024-06-01", "default": np.arange(60) % 2})
    config_text = init_from_csv(events=make_random_events().assign(basket="[1, 2]"), loans=loans)
    assert "as_of: CHOOSE_ONE    # COULD NOT GUESS" in config_text
    assert "[paid, start]" in config_text
    assert "# snapshot: true" in config_text
    with pytest.raises(InputError, match="CHOOSE_ONE"):
        autorisk.check(CONFIG_PATH)


@pytest.mark.parametrize(
    ("columns", "expected_as_of", "is_marked"),
    [
        ({"applied_at": ["2024-06-01"] * 59 + [None], "maturity_date": "2025-06-01"}, "applied_at", True),
        ({"applied_at": ["2024-06-01"] * 59 + ["pending"], "booked": "2024-07-01"}, "applied_at", True),
        ({"start": ["2024-06-01"] * 59 + [None], "booked": "2024-07-01"}, "CHOOSE_ONE", True),
        ({"maturity_date": "2025-06-01"}, "CHOOSE_ONE", True),
        ({"application_month": 202406}, "application_month", True),
        ({"birth_date": "1980-02-03"}, None, True),
        ({"granted": 20240701, "applied": 20240601, "default_date": "2025-01-01"}, "applied", False),
    ],
)
def test_init_marks_uncertain_cutoff(columns, expected_as_of, is_marked):
    config_text = init_from_csv(events=make_random_events(), loans=make_loans(**columns))
    assert load_config(CONFIG_PATH).samples.as_of == expected_as_of
    assert bool(find_marked_lines(config_text)) == is_marked


def test_init_selects_time_columns_despite_nulls():
    events = make_random_events().assign(loaded_at="2024-09-01", updated_at="2024-10-01")
    events.loc[3, ["time", "loaded_at"]] = None
    assert len(find_marked_lines(init_from_csv(events=events))) == 2
    source = load_config(CONFIG_PATH).sources["events"]
    assert (source.time, source.known_at) == ("time", "loaded_at")


def test_init_excludes_columns_constant_per_user():
    rng = np.random.default_rng(0)
    events = make_random_events()
    is_default = events.index // 40 % 4 == 3
    events["account_status"] = np.where(is_default, "written_off", "active")
    events["c9"] = np.where(is_default, 812.5, np.nan)
    events["status"] = rng.choice(["booked", "declined"], EVENT_COUNT)
    events["refund"] = rng.random(EVENT_COUNT) < 0.005
    loans = make_loans(applied_at="2024-06-01", loss_amount=np.arange(60) * 1.5, income=range(0, 600, 10))
    config_text = init_from_csv(events=events, loans=loans)
    assert set(load_field_kinds()) == {"kind", "amount", "note", "status", "refund"}
    assert config_text.count("written after the outcome") == 2
    assert "[loss_amount]: they may tell the outcome" in config_text


def test_init_distinguishes_numeric_dates_ids_and_amounts():
    numbers = np.random.default_rng(0).integers(1, 29, EVENT_COUNT)
    events = make_random_events().assign(
        c1=20240300 + numbers,
        c7=45300 + numbers,
        c2=4111111100000000 + numbers,
        c3=np.arange(EVENT_COUNT),
        c4=[f"{number}.50 {'CR' if number % 2 else 'DR'}" for number in numbers],
        c5=np.where(numbers > 3, "-", numbers * 1.25),
        c6=np.where(numbers > 3, 9.99, 4.99),
        payee_phone=2025550100 + numbers,
        txn_type=numbers,
        quantity=numbers,
    )
    init_from_csv(events=events)
    expected_categories = dict.fromkeys(["kind", "note", "c2", "payee_phone", "txn_type"], "category")
    expected_amounts = dict.fromkeys(["amount", "c4", "c5", "c6", "quantity"], "amount")
    assert load_field_kinds() == expected_categories | expected_amounts


@pytest.mark.parametrize(
    ("csv_text", "expected_time", "expected_fields"),
    [
        ("用户,交易日期,交易时间,金额\nu1,20240301,191009,6.5\n", "2024-03-01T19:10:09Z", {"金额": 6.5}),
        ("user,Date,Time,TimeZone,Gross\nu1,03/21/2024,19:10:09,PDT,6.5\n", "2024-03-22T02:10:09Z", {"Gross": 6.5}),
        ("CustomerID,date,price\n,2024-03-01,1.5\nu1,2024-03-02,6.5\n", "2024-03-02T00:00:00Z", {"price": 6.5}),
        ('user,date,paid\nu1,2024-03-02,"{""sum"": 6.5}"\n', "2024-03-02T00:00:00Z", {"paid.sum": 6.5}),
    ],
)
def test_init_reads_bank_export_layouts(csv_text, expected_time, expected_fields):
    assert not find_marked_lines(init_from_csv(events=csv_text))
    assert read_first_event() == ("u1", expected_time, expected_fields)


def test_init_sets_unique_only_for_duplicate_rows():
    events = make_random_events().assign(order_id=np.arange(EVENT_COUNT).clip(max=EVENT_COUNT - 2))
    assert "unique:" not in init_from_csv(events=events)
    assert "unique: [order_id]" in init_from_csv(events=pd.concat([events[:-1], events[:1]]))


def test_init_omits_values_of_headerless_file():
    config_text = init_from_csv(events="AT01;Anna Novak;14.05.2024;-7,00\nAT01;Anna Novak;15.05.2024;2,00\n")
    assert "header: [column_1" in find_marked_lines(config_text)[0]
    assert "time: column_3" in config_text
    assert "Anna" not in config_text


def test_init_omits_unparsable_values():
    events = make_random_events().astype({"amount": str, "time": str})
    events.loc[5, ["amount", "time"]] = "Anna's 4111"
    config_text = init_from_csv(events=events)
    assert len(find_marked_lines(config_text)) == 2
    assert "4111" not in config_text


def test_init_merges_files_with_user_in_filename():
    statements = {f"stmt_u{index}": f"date,amount\n2024-03-01,{index}.5\n2024-03-02,2.5\n" for index in range(3)}
    assert not find_marked_lines(init_from_csv(**statements, loans=make_loans(applied_at="2024-06-01")))
    assert read_first_event() == ("u0", "2024-03-01T00:00:00Z", {"amount": 0.5})


def test_init_assigns_roles_to_database_tables():
    tables = {
        "tx": make_random_events(),
        "loans": make_loans(applied_at="2024-06-01"),
        "log": pd.DataFrame({"line": []}),
        "kinds": make_lookup(),
    }
    with closing(sqlite3.connect("bank.sqlite")) as connection:
        for name, table in tables.items():
            table.to_sql(name, connection, index=False)
    assert "# Not used: log" in write_inferred_config("bank.sqlite")
    assert load_config(CONFIG_PATH).samples.table == "loans"
    _, _, fields = read_first_event()
    assert set(fields) == {"kind", "amount", "note", "group"}


def test_init_rejects_url_with_password():
    # The URL is rejected while it is parsed, before any connection.
    with pytest.raises(InputError, match="holds a password") as error_info:
        autorisk.init("postgresql://me:hunter2@127.0.0.1/bank")
    assert "hunter2" not in str(error_info.value)


def test_init_infers_target_from_values():
    events = make_random_events()
    loans = make_loans(applied_at="2024-06-01").drop(columns="default")
    loans = loans.assign(term=loans.index % 3 * 12, gender=np.where(loans.index % 2, "F", "M"))
    init_from_csv(events=events, loans=loans.assign(outcome=np.where(loans.index % 5, "Good", "Bad")))
    samples = load_config(CONFIG_PATH).samples
    assert [target.name for target in samples.targets] == ["outcome"]
    assert samples.protected == ["gender"]
    assert "COULD NOT GUESS: keep the outcome" in init_from_csv(events=events, loans=loans)


@pytest.mark.integration
def test_init_workbook_run_accepts_renamed_worksheet():
    loans = make_loans(applied_at="2024-06-01")
    with pd.ExcelWriter("book.xlsx") as writer:
        make_random_events().to_excel(writer, sheet_name="tx.2024", index=False)
        loans.to_excel(writer, sheet_name="Loans", index=False)
    loans[:7].to_excel("new.xlsx", index=False)
    write_inferred_config("book.xlsx")
    run = autorisk.train(CONFIG_PATH, "run", [*TINY_OVERRIDES, "sources.tx_2024.lookback=10y"])
    assert len(run.embed(samples="new.xlsx")) == 7
    assert len(run.embed(samples="book.xlsx")) == len(loans)


def make_app_uploads(rng, repeats_items):
    rows = []
    for user in USER_IDS:
        for upload_time in ("2024-03-01 09:13", "2024-05-02 17:41"):
            if not repeats_items or upload_time < "2024-04":
                apps = rng.choice(100, 8, replace=False)
            rows += [(user, upload_time, f"com.vendor.p{app}x") for app in [*apps, 100 + rng.integers(50)]]
    return pd.DataFrame(rows, columns=["user", "time", "item"])


@pytest.mark.parametrize("repeats_items", [True, False])
def test_snapshot_inferred_from_repeated_items(repeats_items):
    init_from_csv(events=make_app_uploads(np.random.default_rng(0), repeats_items))
    source = load_config(CONFIG_PATH).sources["events"]
    assert (source.snapshot, source.ordered) == (repeats_items, not repeats_items)


def test_repeated_measurements_are_no_snapshots():
    rng = np.random.default_rng(0)
    events = make_app_uploads(rng, repeats_items=True)
    init_from_csv(events=events.assign(value=rng.integers(50, size=len(events)) / 4))
    assert not load_config(CONFIG_PATH).sources["events"].snapshot


@pytest.mark.parametrize("has_lists", [False, True])
def test_install_time_is_field_of_snapshot(has_lists):
    rng = np.random.default_rng(0)
    apps = make_app_uploads(rng, repeats_items=False).rename(columns={"time": "uploaded_at", "item": "package"})
    apps.insert(1, "firstInstallTime", 1_600_000_000_000 + rng.integers(10**11, size=len(apps)))
    apps.loc[0, "firstInstallTime"] = 0
    if has_lists:
        apps = apps.groupby(["user", "uploaded_at"], as_index=False).agg(list)
    apps.to_parquet("apps.parquet")
    write_inferred_config("apps.parquet")
    source = load_config(CONFIG_PATH, ["sources.apps.timezone=UTC"]).sources["apps"]
    assert (source.time, source.snapshot, source.fields["firstInstallTime"].kind) == ("uploaded_at", True, "time")
