"""Teradata's SCRIPT table operator, on PostgreSQL."""
