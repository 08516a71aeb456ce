# `make demo`: which households will stop or halve their spending in the next two months?
# The Complete Journey, public retail data by 84.51°. benchmarks/demo.py builds the samples from the purchases.
sources:
  purchases:
    path: ../data/complete_journey/transactions.parquet
    user: household_id
    time: transaction_timestamp
    join: {path: ../data/complete_journey/products.parquet, key: product_id}
    fields:
      department: category
      product_category: category
      sales_value: amount
      retail_disc: amount
samples:
  path: ../data/demo/samples.csv    # each active household on the first of each month, April to November
  user: household_id
  as_of: as_of
  targets: [{name: halves, horizon: 2mo}]
  features: [days_since_visit, "visits_*", "spend_*"]    # today's model: recency, frequency and spend
split: {oot_from: 2017-09-01}
train: {max_minutes: 0.5, tune_minutes: 0.5}
