"""The embedded server, installing into a database, and the doctor."""
