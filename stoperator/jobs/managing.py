"""Creating and dropping a job: in the catalog, and what this machine keeps of it."""

from stoperator.errors import SetupError
from stoperator.jobs import catalog, folders, machine
from stoperator.jobs.definition import Definition
from stoperator.placement.call import Connection


def create(connection: Connection, job: Definition, replacing: bool, to_run: bool = False) -> Definition:
    """Its tables need not exist yet. `to_run` spares another role's job, which could be replaced but not run."""
    with connection.transaction():
        for task in job.tasks:
            connection.execute("SELECT sto._check_requirements(%s)", [task.get("requirements")])
        stored = catalog.store(connection, job, replacing)
        if to_run:
            catalog.require_owner(connection, stored)
        asked = machine.asked_by_job(connection, stored)
        assert stored.id
        try:
            machine.remember(stored.id, asked)
        except OSError as error:
            raise SetupError(
                f"cannot record what this machine grants the job: {error}",
                hint="Set STOPERATOR_HOME to a folder that you can write.",
            ) from None
    return stored


def drop(connection: Connection, name: str, if_exists: bool) -> bool:
    [(job_id,)] = connection.execute("SELECT sto._drop_job(sto._ticket(), %s, %s)::text", [name, if_exists])
    if job_id:
        folders.remove(machine.job_folder(job_id))
    return bool(job_id)
