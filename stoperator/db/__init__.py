"""Talking to PostgreSQL: names, settings, transfers, and putting rows into tables."""
