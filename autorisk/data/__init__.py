"""The event store with its point-in-time lookup, and the samples, labels and splits that are defined over it."""
