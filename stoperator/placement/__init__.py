"""Carries rows between PostgreSQL and the engine, and stores run records."""
