"""Warm starts: a plain Python command is forked from an interpreter that has already imported its libraries."""
