"""The HTTP server for embeddings and scores."""
