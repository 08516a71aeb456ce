"""Conversion of raw column values to ids, categories, amounts, timestamps and lists."""
