# AppList BERT: one row for each user, with the apps that they launched, in order.
# The data is synthetic: `autorisk synth data/synthetic` writes it.
sources:
  launches:
    path: ../data/synthetic/launches.parquet
    user: account_id
    static: true            # the list was complete by its row's date; as `time`, that date would hide it
    fields:
      app: {kind: category, column: app_name_encoded, min_count: 5, max_values: 100000}    # or app_name, with `personal: false`
samples:
  path: ../data/synthetic/launches.parquet
  user: account_id
  as_of: applied_at
  targets: [default]
split: {oot_from: 2024-09-01}    # or {column: is_oot}
model:
  encoder: bert
  embedding: 128            # of words and positions, which are then projected to `hidden`
  hidden: 256               # the feed-forward width is four times this
  blocks: 4
  heads: 4
  dropout: 0.1
  max_events: 512
  mlm_head: bert            # the whole tied table, plus a bias
  pooling: cls
  sketch: false
  start: random
tasks: {mlm: 1.0}
train:
  batch_users: 64
  accumulate: 8
  gradient_checkpointing: true
  precision: auto           # mixed, wherever the hardware has it
  lr: 5e-4
