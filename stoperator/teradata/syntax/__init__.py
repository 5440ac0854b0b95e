"""Teradata's grammar, as a sqlglot dialect. Each parser here extends the one before it."""
