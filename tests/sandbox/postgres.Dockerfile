# PostgreSQL from Debian's package, so that the tests need no image but their base.
ARG BASE=python:3.12-slim-bookworm
FROM ${BASE}

RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends postgresql \
    && ln -s /usr/lib/postgresql/*/bin/initdb /usr/lib/postgresql/*/bin/postgres /usr/local/bin/
USER postgres
ENTRYPOINT ["bash", "-c", "initdb --no-sync --encoding UTF8 --auth scram-sha-256 --pwfile <(echo $PASSWORD) /tmp/data \
    && echo 'host all all all scram-sha-256' >>/tmp/data/pg_hba.conf && exec postgres -D /tmp/data \"$@\"", "-"]
