"""A Dask scheduler and its workers, as real processes on loopback."""

import json
import os
import subprocess
import sys
from pathlib import Path

from distributed import Client
from support import unique, wait_until

LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
WORKERS, THREADS = 3, 2
# An idle cluster should leave the cores to the other tests.
QUIET = {
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
    "DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL": "1s",
}


class Cluster:
    def __init__(self, folder, **scheduler_variables):
        self.folder = folder
        self._processes = {}
        self._file = folder / "scheduler.json"
        options = ["--port", "0", "--scheduler-file", self._file]
        self.scheduler = self._start("scheduler", "scheduler", options, variables=scheduler_variables)
        self.client = None

    def _start(self, name, command, options, python=(), variables=None):
        words = [sys.executable, *python, "-m", "dask", command, *LOOPBACK, *map(str, options)]
        variables = os.environ | QUIET | {"STOPERATOR_HOME": str(self.folder / name)} | (variables or {})
        with (self.folder / f"{name}.log").open("w") as log:
            self._processes[name] = subprocess.Popen(
                words, stdout=log, stderr=log, env=variables, cwd=self.folder
            )
        return self._processes[name]

    def start_worker(self, threads=THREADS, **how):
        name = unique("worker")
        options = ["--scheduler-file", self._file, "--no-nanny", "--name", name, "--nthreads", threads]
        self._start(
            name, "worker", [*options, "--memory-limit", "4GiB", "--local-directory", self.folder], **how
        )
        return name

    def connect(self):
        if self.client is None:
            wait_until(lambda: self._file.exists() and self._file.read_text().endswith("}"), 60)
            self.client = Client(json.loads(self._file.read_text())["address"], set_as_default=False)
            self.url = self.client.scheduler.address.replace("tcp://", "dask://")
        return self

    def fill(self, count=WORKERS):
        """Replaces those that have died."""
        for _ in range(count - len(self._alive())):
            self.start_worker()
        return self.settle()

    def _alive(self):
        return {name for name, process in self._processes.items() if process.poll() is None} - {"scheduler"}

    def settle(self):
        self.connect()
        wait_until(lambda: {worker["name"] for worker in self.workers().values()} == self._alive(), 60)
        return self

    def set_worker_ttl(self, seconds):
        self.client.run_on_scheduler(lambda dask_scheduler: setattr(dask_scheduler, "worker_ttl", seconds))

    def workers(self):
        return self.client.scheduler_info(n_workers=-1)["workers"]

    def process(self, address):
        return self._processes[self.workers()[address]["name"]]

    def stations(self):
        return [Path(worker["local_directory"], "stoperator") for worker in self.workers().values()]

    def leftovers(self):
        """Tasks, and runs' folders."""
        tasks = self.client.run_on_scheduler(lambda dask_scheduler: list(dask_scheduler.tasks))
        return tasks + [folder for station in self.stations() for folder in station.glob("run-*")]

    def close(self):
        if self.client:
            self.client.close(timeout=5)
        for process in self._processes.values():
            process.kill()
            process.wait()
