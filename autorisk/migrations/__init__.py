"""All knowledge of older stored formats.

Each `migrate_*` function converts stored content to the current format in memory. A loader calls it once, where it
reads the file. Nothing on disk is rewritten, so stored fingerprints stay valid.
"""
