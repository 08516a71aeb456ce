"""Measure methods on test rows, and search the embeddings. Nothing here produces an artifact for scoring."""
