"""Runs a plan over rows. Knows no database."""
