# SMS alone.
# The data is synthetic: `autorisk synth data/synthetic` writes it.
sources:
  sms:
    path: ../data/synthetic/sms.parquet
    user: account_id
    time: received_at
    fields:
      sender: category
      body: text    # the balance and the days overdue in it are read as amounts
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
