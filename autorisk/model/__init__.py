"""The embedding model: its network, the construction of its inputs, and batched inference."""
