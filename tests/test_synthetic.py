import pandas as pd

import autorisk


def test_synth_deterministic_per_seed(tmp_path):
    def generate_files(name, seed):
        return [path.read_bytes() for path in sorted(autorisk.synth(tmp_path / name, 30, seed).parent.iterdir())]

    assert generate_files("a", 1) == generate_files("b", 1) != generate_files("c", 2)


def test_synth_label_depends_on_event_order(tmp_path):
    directory = autorisk.synth(tmp_path / "lender", 1500).parent
    default = pd.read_csv(directory / "loans.csv", index_col="account_id").default
    transactions = pd.read_parquet(directory / "transactions.parquet").rename(columns={"booked_at": "at"})
    notices = (
        pd.read_parquet(directory / "sms.parquet").rename(columns={"received_at": "at"}).query("sender == 'lender'")
    )

    def compute_follow_rates(events, event_type):
        """By account, the fraction of `events` that a transaction of `event_type` follows within four hours."""
        following_events = transactions[transactions.type == event_type][["account_id", "at"]].assign(is_followed=1.0)
        pairs = pd.merge_asof(
            events, following_events, on="at", by="account_id", direction="forward", tolerance=pd.Timedelta("4h")
        )
        return pairs.is_followed.fillna(0).groupby(pairs.account_id).mean()

    assert default.corr(compute_follow_rates(transactions[transactions.type == "salary"], "cash")) > 0.15
    assert default.corr(compute_follow_rates(notices, "repayment")) < -0.15
    assert abs(default.corr(transactions[transactions.type == "repayment"].groupby("account_id").size())) < 0.08
