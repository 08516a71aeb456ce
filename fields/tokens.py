"""The token ids that are reserved in every vocabulary."""

MISSING_TOKEN = 0
UNKNOWN_TOKEN = 1
RESERVED_TOKEN_COUNT = 2
