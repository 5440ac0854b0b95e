"""The delimited text that scripts read and write, to and from PostgreSQL's COPY text."""
