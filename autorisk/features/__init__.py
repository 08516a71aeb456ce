"""Tabular features of each sample: event aggregates, TF-IDF and the columns that the user supplies."""
