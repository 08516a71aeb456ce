# Installed apps alone.
# The data is synthetic: `autorisk synth data/synthetic` writes it.
sources:
  applist:
    path: ../data/synthetic/apps.parquet
    user: account_id
    time: collected_at
    snapshot: true    # only the latest list before the cut-off counts
    ordered: false    # installed apps; launches would be ordered
    fields:
      app_name_encoded: {kind: category, min_count: 5}
      app_category: category
      installed_at: time    # gives counts of recent installs, overall and by category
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
