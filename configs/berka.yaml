# Loans of a Czech bank and the transactions before them.
# PKDD'99 Discovery Challenge, by Petr Berka and Marta Sochorova. docs/benchmarks.md gives the two files' columns.
sources:
  transactions:
    path: ../data/berka/transactions.csv
    user: account_id
    time: date
    fields:
      type: category
      operation: category
      k_symbol: category
      amount: amount
      balance: amount
samples:
  path: ../data/berka/loans.csv
  user: account_id
  id: loan_id
  as_of: granted
  # No `known_at` or `horizon`: most loans from before 1997 ended after it, and too few labels would remain.
  # So the out-of-time model learns from outcomes that the bank did not yet know in 1997.
  targets: [default]
  features: [amount, duration, payments]
  protected: [female]
split: {oot_from: 1997-01-01}
