"""Which modules the fork server may import, and a script's leading imports of those."""

import ast
import sys

# Importing these starts nothing that a forked child would lack. Using them might, so the server only imports them.
# polars is not among them, because its import starts the thread that deletes its temporary files.
_LIBRARIES = {
    "cloudpickle", "dateutil", "formulaic", "joblib", "lightgbm", "narwhals", "numpy", "pandas", "patsy", "pyarrow",
    "pytz", "scipy", "sklearn", "statsmodels", "threadpoolctl", "xgboost",
}  # fmt: skip
# These act when they are imported, or reach a terminal, a screen or the network.
_UNSAFE = (
    "antigravity", "idlelib", "readline", "rlcompleter", "this", "tkinter", "_tkinter", "turtle",
    "lightgbm.dask", "xgboost.dask", "xgboost.spark",
    *(f"pyarrow.{part}" for part in ("fs", "flight", "dataset")),
    *(f"pyarrow._{part}" for part in ("fs", "flight", "dataset", "s3fs", "gcsfs", "azurefs", "hdfs")),
)  # fmt: skip
_PROGRAMS = {"__main__", "conftest", "examples", "setup", "tests"}


def is_safe(module: str) -> bool:
    parts = module.split(".")
    is_listed = parts[0] in _LIBRARIES or parts[0] in sys.stdlib_module_names
    is_name = all(map(str.isidentifier, parts))
    return is_listed and is_name and not module.startswith(_UNSAFE) and _PROGRAMS.isdisjoint(parts)


def preload(script: ast.Module) -> None:
    """Runs only the script's leading imports, since any other statement may change what an import does."""
    for statement in script.body:
        match statement:
            case ast.Expr(ast.Constant(str())):
                pass
            case ast.Import(names) if all(is_safe(alias.name) for alias in names):
                _run(statement)
            case ast.ImportFrom(str(module), names, 0) if all(
                is_safe(f"{module}.{alias.name}".removesuffix(".*")) for alias in names
            ):
                _run(statement)
            # A DataFrame function's script lists the modules that the function may need.
            case ast.Assign([ast.Name("__preload__")], listed):
                for module in filter(is_safe, ast.literal_eval(listed)):
                    _import_if_there(module)
            case _:
                break


def _run(statement: ast.stmt) -> None:
    # Python shows a deprecation warning only if it concerns __main__.
    exec(
        compile(ast.Module([statement], []), "<script>", "exec", dont_inherit=True), {"__name__": "__main__"}
    )


def _import_if_there(module: str) -> None:
    try:  # noqa: SIM105
        __import__(module)
    except ImportError:
        pass
