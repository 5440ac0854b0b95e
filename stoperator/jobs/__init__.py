"""Jobs: pipelines of SQL and whole-table scripts."""
