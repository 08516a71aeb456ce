# Profiling from text: a user's vector is the TF-IDF-weighted sum of the contextual word vectors of their messages.
# Needs `pip install '.[text]'` in a clone. The published classifier is the method `vectors_forest`.
# The data is synthetic: `autorisk synth data/synthetic` writes it.
sources:
  sms:
    path: ../data/synthetic/sms.parquet
    user: account_id
    time: received_at
    fields:
      body:
        kind: text
        pretrained: google-bert/bert-base-multilingual-cased    # for Chinese alone: google-bert/bert-base-chinese
        adapt: {max_minutes: 5}    # MLM on the training text first; without this line the encoder stays frozen
samples:
  path: ../data/synthetic/loans.csv
  user: account_id
  id: loan_id
  as_of: applied_at
  targets: [gender, default]    # age and education too, where you have them: a target may have many classes
split: {oot_from: 2024-09-01}
model: {encoder: none}    # `autorisk` feeds the same vectors to the sequence encoder
