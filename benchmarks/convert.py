"""Convert a dataset's published files into those that the benchmarks read. docs/datasets.md lists the sources."""

import argparse
import ast
import gzip
import tarfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import pandas as pd
import yaml

from autorisk.utils.atomic_io import atomic_write

_SECOND = pd.Timedelta(seconds=1)
_DAY = pd.Timedelta(days=1)
_BERKA_TRANSLATIONS = {
    "type": {"PRIJEM": "credit", "VYDAJ": "withdrawal", "VYBER": "withdrawal in cash"},
    "operation": {
        "VKLAD": "credit in cash",
        "VYBER": "withdrawal in cash",
        "VYBER KARTOU": "credit card withdrawal",
        "PREVOD Z UCTU": "collection from another bank",
        "PREVOD NA UCET": "remittance to another bank",
    },
    "k_symbol": {
        "UROK": "interest credited",
        "SIPO": "household",
        "POJISTNE": "insurrance payment",  # The spelling of the English copy that was benchmarked.
        "SLUZBY": "payment for statement",
        "SANKC. UROK": "sanction interest if negative balance",
    },
}


class OutcomeTables(NamedTuple):
    """The tables of a dataset whose label is a future outcome."""

    events: pd.DataFrame  # Has `user`, `at`, then the fields. Float columns are amounts, and others are categories.
    samples: pd.DataFrame  # Indexed by user, with `as_of` and `bad`.


def read_taiwan(directory: Path) -> OutcomeTables:
    """Convert each of the six monthly statements to an event. The published columns count months backwards."""
    workbook_path = directory / "default of credit card clients.xls"
    if workbook_path.exists():
        clients = pd.read_excel(workbook_path, header=1, engine="calamine")
    else:
        clients = pd.read_csv(directory / "UCI_Credit_Card.csv")
    clients = clients.rename(columns={"PAY_0": "PAY_1"})
    as_of = pd.Timestamp("2005-10-01")
    statements = (
        {
            "user": clients.ID,
            "at": as_of - pd.DateOffset(months=lag),
            "type": "status_" + clients[f"PAY_{lag}"].astype(str),
            "bill": clients[f"BILL_AMT{lag}"].astype(float),
            "paid": clients[f"PAY_AMT{lag}"].astype(float),
            "credit_limit": clients.LIMIT_BAL.astype(float),
        }
        for lag in range(1, 7)
    )
    labels = clients.set_index("ID").iloc[:, -1]  # The name of this column differs between copies.
    return OutcomeTables(pd.concat(map(pd.DataFrame, statements)), pd.DataFrame({"as_of": as_of, "bad": labels}))


def read_paygo(directory: Path) -> OutcomeTables:
    """Observe each account six months before its last payment. It is bad if a month in between has no payment."""
    list_columns = ["TransactionDates", "PaymentsHistory"]
    accounts = pd.read_csv(directory / "Test.csv", converters=dict.fromkeys(list_columns, ast.literal_eval))
    payments = accounts.explode(list_columns)
    events = pd.DataFrame(
        {
            "user": payments.ID,
            "at": pd.to_datetime(payments.TransactionDates, format="%m-%Y"),
            "type": payments.ID.duplicated().map({False: "first_payment", True: "payment"}),
            "amount": payments.PaymentsHistory.astype(float),
        }
    )
    as_of = events.groupby("user")["at"].max() - pd.DateOffset(months=6) + _DAY
    is_future = events["at"] >= events.user.map(as_of)
    samples = pd.DataFrame({"as_of": as_of, "bad": is_future.groupby(events.user).sum() < 6})
    return OutcomeTables(events, samples[(~is_future).groupby(events.user).sum() >= 3])


def read_bpic2012(directory: Path) -> OutcomeTables:
    """Observe each application that is open after five days. It is bad if it ends declined or cancelled.

    Applications of the log's last 30 days, and those without a decision, get no sample.
    """
    rows = []
    with gzip.open(directory / "BPI_Challenge_2012.xes.gz") as log:
        for _, element in ElementTree.iterparse(log):
            if element.tag.endswith("trace"):
                trace = _parse_xes_attributes(element)
                application = {"user": int(trace["concept:name"]), "amount_requested": float(trace["AMOUNT_REQ"])}
                rows += [application | _parse_xes_attributes(event) for event in element.iterfind("{*}event")]
                element.clear()
    renames = {"concept:name": "type", "lifecycle:transition": "lifecycle", "org:resource": "resource"}
    events = pd.DataFrame(rows).rename(columns=renames)
    events["at"] = pd.to_datetime(events["time:timestamp"], format="ISO8601", utc=True).dt.tz_localize(None)
    events = events[["user", "at", *renames.values(), "amount_requested"]]

    decisions = events[events.type.isin(["A_APPROVED", "A_DECLINED", "A_CANCELLED"])].groupby("user").first()
    start_times = events.groupby("user")["at"].min()[decisions.index]
    samples = pd.DataFrame({"as_of": start_times + 5 * _DAY + _SECOND, "bad": decisions.type != "A_APPROVED"})
    is_open = decisions["at"] >= samples.as_of
    is_mature = start_times <= events["at"].max() - 30 * _DAY
    return OutcomeTables(events, samples[is_open & is_mature])


def read_stepik(directory: Path) -> OutcomeTables:
    """Observe each learner after a week. A learner is bad if fewer than 40 tasks are solved by day 180.

    Learners who solve 40 in that week, or who start in the log's last 180 days, get no sample.
    """
    rows = pd.read_csv(directory / "submissions_data_train.zip", dtype={"step_id": str})
    times = pd.to_datetime(rows.timestamp, unit="s")
    events = pd.DataFrame({"user": rows.user_id, "at": times, "type": rows.submission_status, "step": rows.step_id})
    start_times = events.groupby("user")["at"].min()
    observation_window = 7 * _DAY + _SECOND
    horizon = 180 * _DAY

    def count_solved_tasks(window: pd.Timedelta) -> pd.Series:
        solutions = events[(events.type == "correct") & (times < events.user.map(start_times) + window)]
        return solutions.groupby("user").step.nunique().reindex(start_times.index, fill_value=0)

    samples = pd.DataFrame({"as_of": start_times + observation_window, "bad": count_solved_tasks(horizon) < 40})
    is_open = count_solved_tasks(observation_window) < 40
    is_mature = start_times <= times.max() - horizon
    return OutcomeTables(events, samples[is_open & is_mature])


def read_physionet2012(directory: Path) -> OutcomeTables:
    """Convert each measurement of the first 48 hours to an event. Times are offsets from an arbitrary date."""
    measurements_by_patient = {}
    for subset in "abc":
        with tarfile.open(directory / f"set-{subset}.tar.gz") as archive:
            for member in archive:
                patient_id = Path(member.name).stem
                if patient_id.isdigit():
                    file = archive.extractfile(member)
                    measurements_by_patient[int(patient_id)] = pd.read_csv(file, dtype={"Value": float})
    rows = pd.concat(measurements_by_patient, names=["user"]).reset_index("user").dropna()
    is_unknown = rows.Parameter.isin(["Age", "Gender", "Height", "Weight", "ICUType"]) & (rows.Value == -1)
    rows = rows[(rows.Parameter != "RecordID") & ~is_unknown]
    admission_time = pd.Timestamp("2000-01-01")
    times = admission_time + pd.to_timedelta(rows.Time + ":00")
    events = pd.DataFrame({"user": rows.user, "at": times, "type": rows.Parameter, "value": rows.Value})
    outcomes = pd.concat(pd.read_csv(directory / f"Outcomes-{subset}.txt", index_col="RecordID") for subset in "abc")
    samples = pd.DataFrame({"as_of": admission_time + 2 * _DAY + _SECOND, "bad": outcomes["In-hospital_death"]})
    return OutcomeTables(events, samples)


def read_jd_logins(directory: Path) -> OutcomeTables:
    """Observe each trade at its own time. It is bad if it is marked risky. Trades are also events, without labels."""
    renames = {"id": "user", "time": "at", "log_from": "channel", "is_scan": "scan", "timelong": "duration"}
    logins = pd.read_csv(directory / "t_login.csv", parse_dates=["time"]).rename(columns=renames)
    trades = pd.read_csv(directory / "t_trade.csv", parse_dates=["time"]).rename(columns=renames)
    dtypes = dict.fromkeys(["result", "channel", "scan", "device", "ip", "city"], "Int64") | {"duration": float}
    logins = logins.assign(type="login_" + logins.type.astype(str))[["user", "at", "type", *dtypes]].astype(dtypes)
    events = pd.concat([logins, trades[["user", "at"]].assign(type="trade")], ignore_index=True)
    samples = trades.rename(columns={"at": "as_of", "is_risk": "bad"}).set_index("user")
    return OutcomeTables(events, samples[["as_of", "bad"]])


def read_amazon_books(directory: Path) -> OutcomeTables:
    """Observe each reviewer of the 91 days before 2014. A reviewer is bad if the next 91 days have no review.

    A sample requires five earlier reviews: for any other user, the publisher's 5-core filter guarantees later ones.
    """
    reviews = pd.read_csv(directory / "reviews-info", sep="\t", names=["user", "item", "rating", "seconds"], dtype=str)
    items = pd.read_csv(directory / "item-info", sep="\t", names=["item", "category"], dtype=str)
    events = pd.DataFrame(
        {
            "user": pd.factorize(reviews.user, sort=True)[0] + 1,
            "at": pd.to_datetime(reviews.seconds.astype("int64"), unit="s"),
            "type": reviews.rating.map({f"{stars}.0": f"stars_{stars}" for stars in range(1, 6)}),
            "item": pd.factorize(reviews.item, sort=True)[0] + 1,
            "category": reviews.item.map(items.drop_duplicates("item").set_index("item").category),
        }
    )
    as_of = pd.Timestamp("2014-01-01")
    window = 91 * _DAY

    def count_reviews(start: pd.Timestamp, end: pd.Timestamp) -> pd.Series:
        return events["at"].between(start, end, inclusive="left").groupby(events.user).sum()

    samples = pd.DataFrame({"as_of": as_of, "bad": count_reviews(as_of, as_of + window) == 0})
    is_active = count_reviews(as_of - window, as_of) > 0
    has_history = count_reviews(events["at"].min(), as_of) >= 5
    return OutcomeTables(events, samples[is_active & has_history])


OUTCOME_READERS: dict[str, Callable[[Path], OutcomeTables]] = {
    "taiwan": read_taiwan,
    "paygo": read_paygo,
    "bpic2012": read_bpic2012,
    "stepik": read_stepik,
    "physionet2012": read_physionet2012,
    "jd_logins": read_jd_logins,
    "amazon_books": read_amazon_books,
}


def write_outcome_dataset(tables: OutcomeTables, output_directory: Path) -> None:
    """Write both tables and a config. 30% of the users are held out, by a hash of their id."""
    events = tables.events.astype({"at": "datetime64[us]"}).sort_values(["user", "at"], kind="stable")
    samples = tables.samples.astype({"as_of": "datetime64[us]", "bad": "int8"}).reset_index(names="user")
    samples = samples.sort_values(["user", "as_of"], kind="stable")
    samples["test"] = [zlib.crc32(str(user).encode()) % 10 < 3 for user in samples.user]
    fields = {name: "amount" if events[name].dtype == float else "category" for name in events.columns[2:]}
    config = {
        "sources": {"events": {"path": "events.parquet", "user": "user", "time": "at", "fields": fields}},
        "samples": {"path": "samples.parquet", "user": "user", "as_of": "as_of", "targets": ["bad"]},
        "split": {"column": "test"},
    }
    events.to_parquet(output_directory / "events.parquet", index=False)
    samples.to_parquet(output_directory / "samples.parquet", index=False)
    (output_directory / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False), encoding="utf-8")


def convert_berka(input_directory: Path, output_directory: Path) -> None:
    """Write the loans, and the transactions of their accounts before each loan was granted."""

    def read_table(name: str) -> pd.DataFrame:
        table = pd.read_csv(input_directory / f"{name}.asc", sep=";", low_memory=False)
        if "date" in table:
            table["date"] = pd.to_datetime(table.date.astype(str), format="%y%m%d")
        return table

    owners = read_table("disp").query("type == 'OWNER'").merge(read_table("client"), on="client_id")
    loans = read_table("loan").rename(columns={"date": "granted"})
    birth_numbers = loans.account_id.map(owners.set_index("account_id").birth_number)
    loans["female"] = (birth_numbers // 100 % 100 > 50).astype(int)  # YYMMDD, with 50 added to a woman's month.
    loans["default"] = loans.pop("status").isin(["B", "D"]).astype(int)  # Finished unpaid, or running and in arrears.
    loans.to_csv(output_directory / "loans.csv", index=False)

    transactions = read_table("trans").drop(columns="account").replace(_BERKA_TRANSLATIONS)
    is_before_loan = transactions.date < transactions.account_id.map(loans.set_index("account_id").granted)
    transactions[is_before_loan].to_csv(output_directory / "transactions.csv", index=False)


def convert_dataset(name: str, input_directory: Path, data_directory: Path) -> Path:
    """Convert the files in `input_directory`, and return the dataset's directory under `data_directory`."""
    output_directory = data_directory / name if name == "berka" else data_directory / "outcomes" / name
    with atomic_write(output_directory) as temporary_directory:
        temporary_directory.mkdir()
        if name == "berka":
            convert_berka(input_directory, temporary_directory)
        else:
            write_outcome_dataset(OUTCOME_READERS[name](input_directory), temporary_directory)
    return output_directory


def _parse_xes_attributes(element: ElementTree.Element) -> dict[str, str]:
    """Return the attributes of an XES trace or event, by key."""
    return {child.attrib["key"]: child.attrib["value"] for child in element if "key" in child.attrib}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=["berka", *OUTCOME_READERS])
    parser.add_argument("input_directory", type=Path, help="holds the downloaded files")
    parser.add_argument("--data", type=Path, default=Path("data"), help="the parent directory of all datasets")
    arguments = parser.parse_args()
    print("Wrote", convert_dataset(arguments.name, arguments.input_directory, arguments.data))
