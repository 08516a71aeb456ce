"""Convert evaluation and monitoring results to HTML, JSON and Markdown."""
