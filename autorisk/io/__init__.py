"""Reading of files and databases into typed Arrow batches, and writing of result tables."""
