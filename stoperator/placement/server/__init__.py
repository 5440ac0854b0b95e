"""Server placement: a resident engine on the database's host, which COPY ... PROGRAM reaches through a relay."""
