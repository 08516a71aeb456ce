# The published Auto Risk model: an encoder that sees both ways, a mean over its states, and MLM with Quick Thought.
# The default model is causal instead, is read at the cut-off, and also learns to forecast.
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
  sms:
    path: ../data/synthetic/sms.parquet
    user: account_id
    time: received_at
    fields:
      sender: category
      body: text    # the balance and the days overdue in it are read as amounts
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
model: {pooling: mean}    # add `sketch: false` for the encoder's mean alone, without the exact counts beside it
tasks: {mlm: 1.0, quick_thought: 1.0}
