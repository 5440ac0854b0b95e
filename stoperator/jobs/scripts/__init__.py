"""Runs one script task, in the runner's own process."""
