"""The built-in field kinds, and the embedding modules that they share."""
