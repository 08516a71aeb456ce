"""General-purpose helpers. Importing them does not import torch."""
