"""Dask placement: the run stays with the caller, and each of its AMPs is one task on a worker.

On the caller's side are placement, cluster, dispatch, task and share; on the worker's are worker, station and deputy.
"""
