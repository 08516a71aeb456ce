"""Readers for each file format and database, and their combination into the tables of a config."""
