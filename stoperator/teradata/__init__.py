"""Teradata SQL, translated to PostgreSQL. What has no equal there is refused, never guessed."""
