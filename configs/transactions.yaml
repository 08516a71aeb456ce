# Transactions alone.
# The data is synthetic: `autorisk synth data/synthetic` writes it.
sources:
  transactions:
    path: ../data/synthetic/transactions.parquet
    user: account_id
    time: booked_at
    known_at: loaded_at
    fields:
      type: category
      channel: category
      amount: amount
      item: {kind: text, column: item_name, pool: conv}
samples:
  path: ../data/synthetic/loans.csv
  user: account_id
  id: loan_id
  as_of: applied_at
  targets: [default]
  features: [income, "bureau_*"]
  baseline: current_score
  protected: [gender]
split: {oot_from: 2024-09-01}
