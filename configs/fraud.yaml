# Transaction fraud: each payment is scored on its own fields and on its account's earlier payments.
# The data is synthetic: `autorisk synth data/synthetic` writes it.
sources:
  payments:
    path: ../data/synthetic/payments.parquet
    user: account_id
    time: paid_at
    include_as_of: true
    lookback: 180d
    fields:
      amount: amount
      channel: category
      device: category
samples:
  path: ../data/synthetic/payments.parquet
  user: account_id
  id: payment_id
  as_of: paid_at
  targets: [{name: is_fraud, horizon: 30d}]
split: {oot_from: 2024-09-01}
