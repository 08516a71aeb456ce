"""The rules that derive samples and labels from the published files."""

import gzip

import pandas as pd

import autorisk
from benchmarks.convert import convert_dataset
from benchmarks.datasets import load_dataset


def convert_to_samples(name, directory):
    samples = pd.read_parquet(convert_dataset(name, directory, directory / "data") / "samples.parquet")
    return {row.user: (str(row.as_of), row.bad) for row in samples.itertuples()}


def test_convert_paygo_missed_month(tmp_path):
    payment_months = {
        "good": range(1, 10),
        "late": [1, 2, 3, 4, 6, 7, 8, 9],
        "was late": [1, *range(3, 11)],
        "new": range(2, 10),
    }
    rows = [
        (user, [f"{month:02}-2020" for month in months], [9.0] * len(months)) for user, months in payment_months.items()
    ]
    pd.DataFrame(rows, columns=["ID", "TransactionDates", "PaymentsHistory"]).to_csv(tmp_path / "Test.csv")
    march = "2020-03-02 00:00:00"
    april = "2020-04-02 00:00:00"
    assert convert_to_samples("paygo", tmp_path) == {"good": (march, 0), "late": (march, 1), "was late": (april, 0)}
    assert len(list(autorisk.read_samples(tmp_path / "data/outcomes/paygo/config.yaml"))) == 3


def test_convert_stepik_outcome_window(tmp_path):
    first_and_last_day = {1: (0, 179), 2: (0, 181), 3: (0, 6), 4: (400, 500)}
    rows = [
        (step, 86400 * (last if step else first), "correct", user)
        for user, (first, last) in first_and_last_day.items()
        for step in range(40)
    ]
    columns = ["step_id", "timestamp", "submission_status", "user_id"]
    pd.DataFrame(rows, columns=columns).to_csv(tmp_path / "submissions_data_train.zip")
    assert convert_to_samples("stepik", tmp_path) == {1: ("1970-01-08 00:00:01", 0), 2: ("1970-01-08 00:00:01", 1)}


def test_convert_bpic2012_open_applications(tmp_path):
    def format_attributes(**by_key):
        return "".join(f'<string key="{key.replace("_of_", ":")}" value="{value}"/>' for key, value in by_key.items())

    def format_event(name, day):
        other_attributes = {"lifecycle_of_transition": "COMPLETE", "org_of_resource": 1}
        attributes = format_attributes(concept_of_name=name, time_of_timestamp=f"2012-{day}T01:00+01:00")
        return f"<event>{attributes}{format_attributes(**other_attributes)}</event>"

    cases = [
        ("01-01", "A_APPROVED", "01-09"),
        ("01-01", "A_CANCELLED", "01-09"),
        ("01-01", "A_DECLINED", "01-05"),
        ("03-01", "A_DECLINED", "03-09"),
    ]
    traces = (
        f"<trace>{format_attributes(concept_of_name=case, AMOUNT_REQ=5)}"
        f"{format_event('A_SUBMITTED', start)}{format_event(*end)}</trace>"
        for case, (start, *end) in enumerate(cases)
    )
    log = f'<log xmlns="http://www.xes-standard.org/">{"".join(traces)}</log>'
    (tmp_path / "BPI_Challenge_2012.xes.gz").write_bytes(gzip.compress(log.encode()))
    assert convert_to_samples("bpic2012", tmp_path) == {0: ("2012-01-06 00:00:01", 0), 1: ("2012-01-06 00:00:01", 1)}


def test_convert_jd_logins_sample_per_trade(tmp_path):
    (tmp_path / "t_login.csv").write_text(
        "timelong,device,log_from,ip,city,result,type,id,is_scan,time\n5,7,1,9,2,1,3,1,true,2015-01-01 10:00:00\n"
    )
    (tmp_path / "t_trade.csv").write_text("time,id,is_risk\n2015-01-03 00:00:00.0,1,1\n2015-01-02 00:00:00.0,1,0\n")
    directory = convert_dataset("jd_logins", tmp_path, tmp_path / "data")
    samples = pd.read_parquet(directory / "samples.parquet")
    assert list(zip(samples.as_of.dt.day, samples.bad, strict=True)) == [(2, 0), (3, 1)]
    assert pd.read_parquet(directory / "events.parquet").type.tolist() == ["login_3", "trade", "trade"]
    categories = dict.fromkeys(["type", "result", "channel", "scan", "device", "ip", "city"], "category")
    assert load_dataset("jd_logins", tmp_path / "data").fields == categories | {"duration": "amount"}


def test_convert_amazon_books_churn_window(tmp_path):
    day_offsets = {
        "retained": [-400, -300, -200, -100, -91, 90],
        "churned": [-400, -300, -200, -100, -1, 91],
        "inactive": [-400, -300, -200, -100, -92, 0],
        "new": [-4, -3, -2, -1, 0],
    }
    as_of_seconds = int(pd.Timestamp("2014-01-01").timestamp())
    lines = [f"{user}\t01\t5.0\t{as_of_seconds + 86400 * day}\n" for user, days in day_offsets.items() for day in days]
    (tmp_path / "reviews-info").write_text("".join(lines))
    (tmp_path / "item-info").write_text("01\tBooks\n")
    as_of = "2014-01-01 00:00:00"
    assert convert_to_samples("amazon_books", tmp_path) == {1: (as_of, 1), 4: (as_of, 0)}  # Ids are alphabetical ranks.
