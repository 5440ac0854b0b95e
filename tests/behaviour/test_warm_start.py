"""A cold start defines what is correct. Each script here must do the same when it is forked."""

import sys
from functools import partial

import psycopg
import pytest
from behaviour.ways import ONCE
from support import unique

from stoperator import ScriptFailed, errors
from stoperator.engine.launch.plain import PlainLauncher
from stoperator.placement.client import ClientPlacement

# The placement makes no difference to how a process starts.
pytestmark = ONCE

PREFIX = "import sys, os\n"
DEPRECATED = "profile" if sys.version_info >= (3, 15) else "sre_compile"
CORPUS = {
    "hello": "print('hello', __name__, sys.argv, sys.flags.optimize)",
    "main_module": "print(sorted(globals()), __file__, __package__, __spec__, type(__loader__).__name__, __builtins__)",
    "paths": "print(sys.path[0], sys.path[1:], os.getcwd(), sorted(os.listdir()))",
    "variables": "print(sorted(set(os.environ) - {'_', 'SHLVL'}), os.environ['STO_AMP'], os.environ['OMP_NUM_THREADS'])",
    "streams": """for s in sys.stdin, sys.stdout, sys.stderr:
    print(s.encoding, s.errors, s.seekable(), s.line_buffering, s.isatty(), s.name)
print(sys.stdin is sys.__stdin__, sys.stdin.read().split())""",
    "descriptors": "print(sorted(os.listdir('/proc/self/fd')), open(__file__).fileno())",
    "signals": """import signal
print([signal.getsignal(n) for n in (signal.SIGINT, signal.SIGPIPE, signal.SIGCHLD, signal.SIGTERM)])
print(signal.pthread_sigmask(signal.SIG_BLOCK, []), signal.set_wakeup_fd(-1))""",
    "subprocess_status": "import subprocess\nprint(subprocess.run('exit 4', shell=True).returncode)",
    "exception": "def f():\n    raise ValueError('é')\nprint('before')\nf()",
    "syntax_error": "def f(:\n    pass",
    "syntax_warning": "print(1 is 1)",
    "missing_import": "import json.nothing",
    "deprecated_import": f"import {DEPRECATED}",
    "hidden_submodule": "import xml\nprint(hasattr(xml, 'etree'))",
    "prints_at_import": "import __hello__\nimport __phello__\nimport this",
    "bare_exit": "sys.exit()",
    "exit_text": "sys.exit('gave up')",
    "exit_256": "sys.exit(256)",
    "exit_3": "print('partial')\nsys.exit(3)",
    "hard_exit": "print('lost')\nos._exit(0)",
    "keyboard_interrupt": "raise KeyboardInterrupt",
    "killed": "os.kill(os.getpid(), 15)",
    "atexit_pickles": """import atexit, pickle
class Model: pass
atexit.register(lambda: print(len(pickle.dumps(Model()))))""",
    "thread_outlives_main": "import threading\nthreading.Timer(0.1, print, ['late']).start()",
    "unclosed_file": "out = open(os.dup(1), 'w')\nout.write('buffered\\n')",
    "unclosed_file_and_exit": "out = open(os.dup(1), 'w')\nout.write('buffered\\n')\nsys.exit()",
    "unclosed_file_in_a_function": """def main():
    out = open(os.dup(1), 'w')
    out.write('buffered\\n')
    sys.exit()
main()""",
    "unclosed_file_and_exception": "out = open(os.dup(2), 'w')\nout.write('buffered\\n')\n1 / 0",
    "globals_that_a_library_holds": """import typing
class A:
    def __del__(self): print('gone')
typing.kept, a, out = A, A(), open(os.dup(2), 'w')
out.write('buffered')""",
    "file_that_a_library_holds": "import json\njson.out = open(os.dup(1), 'w')\njson.out.write('buffered\\n')",
    "finalizer": "class A:\n    def __del__(self): print('gone')\na = A()",
    "finalizer_that_uses_globals": """import typing
class Batch:
    def __del__(self): sys.stdout.write('last rows\\n')
def fill(batch: typing.Optional[Batch]): pass
batch = Batch()""",
    "own_modules": "print([name for name in sys.modules if 'fork' in name])\nimport forking",
    "short_exit": """import ctypes
out = open(os.dup(1), 'w')
cycle = [out]; cycle.append(cycle); sys.kept = lambda: cycle
out.write('buffered\\n')
ctypes.CDLL(None).puts(b'from C')
sys.exit()""",
    "short_exit_with_a_lost_stream": "import ctypes\nprint('lost')\nos.close(1)",
    "short_exit_with_a_float": "import ctypes\nsys.exit(0.0)",
    "entry_points": """from importlib.metadata import entry_points
print(sorted(entry_points(group='pytest11').names))
os.mkdir('lib'); os.mkdir('lib/mine-1.dist-info'); sys.path.append('lib')
with open('lib/mine-1.dist-info/entry_points.txt', 'w') as file: file.write('[pytest11]\\nmine = mine')
print(sorted(entry_points(group='pytest11').names))""",
    "logging": "import logging\nlogging.warning('careful')",
    "warning": "import warnings\nwarnings.warn('old', DeprecationWarning)",
    "future_flags": "def f(x: int): pass\nprint(f.__annotations__)",
    "variable_before_import": """os.environ['OPENBLAS_NUM_THREADS'] = '1'
print('numpy' in sys.modules)
import numpy""",
    "path_edit_before_import": """os.mkdir('lib'); open('lib/numpy.py', 'w').write('print("mine")')
sys.path.insert(0, 'lib')
import numpy""",
    "files_close_in_order": "a, b = open(os.dup(1), 'w'), open(os.dup(1), 'w')\na.write('a\\n'); b.write('b\\n')",
    "suspended_generator": "def f():\n    try: yield\n    finally: print('closed')\nsys.kept = f(); next(sys.kept)",
    "multiprocessing": """import multiprocessing
def square(n): return n * n
if __name__ == '__main__':
    with multiprocessing.Pool(2) as pool: print(pool.map(square, [2, 3]))""",
    "openmp_and_arrow": """import io, numpy, pandas, pyarrow.csv
from sklearn.cluster import KMeans
print(KMeans(2, n_init=1, random_state=0).fit(numpy.arange(2000.0).reshape(-1, 2)).inertia_ > 0)
print(pyarrow.csv.read_csv(io.BytesIO(b'a\\n1\\n')).to_pandas().a.sum())""",
}
STAYS_COLD = {"syntax_error", "syntax_warning", "missing_import", "deprecated_import"}
TWO = "VALUES (1), (2)"


def observe(operator, command, files, source=TWO, **options):
    """What the caller gets, each instance's stderr and exit status, and how they started."""
    target = f"pg_temp.{unique('t')}"
    options = {
        "partition_by": "1",
        "amps": 1,
        "returns": "line text",
        "delimiter": "\1",
        "on_error": "skip",
    } | options
    files = {name: text.encode() for name, text in files.items()}
    try:
        run_id = operator.run_into(target, source, command, files, **options).run_id
        lines = [line for (line,) in operator.execute(f"TABLE {target}")]
    except ScriptFailed as all_failed:
        run_id, lines = all_failed.run_id, []
    query = "SELECT stderr, exit_status, start FROM sto.instances WHERE run_id = %s ORDER BY instance"
    instances = operator.execute(query, [run_id]).fetchall()
    return lines, [instance[:2] for instance in instances], {instance[2] for instance in instances}


@pytest.mark.parametrize("name", CORPUS)
def test_warm_does_what_cold_does(operator, name):
    files = {"s.py": PREFIX + CORPUS[name]}
    source = "VALUES (1)" if name == "openmp_and_arrow" else TWO
    *cold, _ = observe(operator, "python3 ./s.py a 'b c'", files, source, start="cold")
    *warm, starts = observe(operator, "python3 ./s.py a 'b c'", files, source)
    assert warm == cold
    assert starts == ({"cold"} if name in STAYS_COLD else {"warm"})


@pytest.mark.parametrize(
    "script",
    [
        CORPUS["finalizer_that_uses_globals"],
        "print(open(0).read().strip())",
        "with open(1, 'w') as out: out.write(input())",
        "print(sys.__stdin__.readline().strip(), file=sys.__stdout__)",
        "out, sys.stdout = sys.stdout, sys.stderr\nprint(input(), file=out)\nsys.kept = out",
        "class Tee:\n    write, flush = sys.stdout.write, sys.stdout.flush\nsys.stdout = Tee()\nprint(input())",
        "import io\nsys.stderr = io.TextIOWrapper(sys.stderr.buffer)\nprint(input(), file=sys.stderr)",
        "if not os.fork(): sys.exit()\nos.wait()\nprint(input())",
        "import ctypes\nctypes.CDLL(None).puts(sys.stdin.readline().strip().encode())",
        "class A:\n    def __del__(self): print('gone')\na = A()\na.cycle = a",
    ],
)
def test_reuse_does_what_cold_does_with_streams_and_children(operator, script):
    files, source = {"s.py": PREFIX + script}, "VALUES (1), (1), (2), (3)"
    *cold, _ = observe(operator, "python3 s.py", files, source, start="cold")
    assert observe(operator, "python3 s.py", files, source, start="reuse", timeout=20) == (*cold, {"reuse"})


LATE = "import time\ndef late(text):\n    time.sleep(0.02)\n    print(text, flush=True)\nkey = input()\n"
# Each prints through something that Python ends on its way out.
ENDINGS = {
    "thread_pool": "import concurrent.futures as f\npool = f.ThreadPoolExecutor(1)\npool.map(late, [key] * 2)",
    "process_pool": """import concurrent.futures as f, multiprocessing as m
pool = f.ProcessPoolExecutor(1, m.get_context('fork'))
pool.submit(late, key)""",
    "thread": "import threading\nthreading.Thread(target=late, args=[key]).start()",
    "daemon_thread": """import threading
print(threading.active_count())
threading.Thread(target=time.sleep, args=[100], daemon=True).start()""",
    "process": "import multiprocessing as m\nm.get_context('fork').Process(target=late, args=[key]).start()",
    "daemon_process": """import multiprocessing as m
m.get_context('fork').Process(target=time.sleep, args=[100], daemon=True).start()""",
    "subprocess": "import subprocess\nsubprocess.run(f'(sleep 0.02; echo {key}) &', shell=True)",
    "finalize": "import weakref\nweakref.finalize(sys, print, key)",
    "hooks_in_order": """import atexit, weakref
atexit.register(print, 'last'); weakref.finalize(sys, print, key); atexit.register(print, 'first')
atexit.unregister(atexit.register(late))""",
    "hook_that_fails": "import atexit\natexit.register(sys.stdout.write, key); atexit.register(int, key, key)",
    "hook_that_starts_a_child": "import atexit\natexit.register(lambda: os.fork() or (late(key), os._exit(0)))",
    "buffered_log": """import logging.handlers as h, logging
sys.log = h.MemoryHandler(9, target=logging.StreamHandler(sys.stdout))
sys.log.handle(logging.makeLogRecord({'msg': key, 'levelno': 0}))""",
    "detached": "import io\nsys.stdout = io.TextIOWrapper(sys.stdout.detach())\nprint(key)",
    "detached_to_bytes": "sys.stdin.detach()\nsys.stdout = sys.stdout.detach()\nsys.stdout.write(key.encode())",
    "detached_and_left": "out = sys.stdout.detach()\nout.write(key.encode())",
    "rewrapped": "import io\nsys.stdout = io.TextIOWrapper(sys.stdout.buffer)\nprint(key)",
    "module_with_a_hook": "import hooked\nhooked.rows.append(key)",
    "module_with_stdout": "import writing\nwriting.rows.writerow([key])\nprint('after')",
    "module_with_a_file": "import opening\nopening.out.write(key)",
}
MODULES = {
    "hooked.py": "import atexit\nrows = []\natexit.register(print, rows)",
    "writing.py": "import csv, sys\nrows = csv.writer(sys.stdout)",
    "opening.py": "import os\nout = open(os.dup(1), 'w')",
}


@pytest.mark.parametrize("name", ENDINGS)
def test_each_start_ends_as_python_ends_a_program(operator, name):
    def outcome(start):
        files = {"s.py": PREFIX + LATE + ENDINGS[name], **MODULES}
        lines, instances, starts = observe(operator, "python3 s.py", files, start=start, timeout=20)
        # Python's complaints hold addresses.
        return lines, [(stderr.splitlines()[-1:], status) for stderr, status in instances], starts

    *cold, _ = outcome("cold")
    assert cold[0] or name in ("daemon_process", "detached_and_left")
    assert outcome("auto") == (*cold, {"warm"})
    assert outcome("reuse") == (*cold, {"reuse"})


def test_a_process_is_reused_after_pools_and_hooks_that_have_finished(operator):
    script = f"""{PREFIX}import atexit, concurrent.futures, io, multiprocessing, weakref
with concurrent.futures.ThreadPoolExecutor() as pool: pool.submit(int)
child = multiprocessing.get_context('fork').Process(); child.start(); child.join()
sys.stdout = io.TextIOWrapper(sys.stdout.detach())
sys.count = getattr(sys, 'count', 0) + 1
atexit.register(print, sys.count); weakref.finalize(sys, print, -sys.count)
"""
    lines, _, _ = observe(operator, "python3 s.py", {"s.py": script}, start="reuse")
    assert sorted(lines) == ["-1", "-2", "1", "2"]


@pytest.mark.parametrize(
    ("command", "start"),
    [
        ("X='a b' tdpython3 -u -O -W error public/s.py;", "warm"),
        ("PYTHONHASHSEED=1 python s.py", "warm"),
        ("python3 s.py | cat", "cold"),
        ("python3 s.py $STO_AMP", "cold"),
        ("python3 -I s.py", "cold"),
        ("PYTHONPATH=public python3 s.py", "cold"),
        ("cd public && python3 s.py", "cold"),
    ],
)
def test_flags_and_variables_hold_and_other_commands_start_cold(operator, command, start):
    seeded = "hash('a') if 'PYTHONHASHSEED' in os.environ else 0"
    files = {
        "s.py": f"{PREFIX}print(sys.flags, sys.warnoptions, sys.argv, os.getenv('X'), sys.stdout.write_through, {seeded})"
    }
    *cold, _ = observe(operator, command, files, start="cold")
    assert observe(operator, command, files) == (*cold, {start})


# The first instance teaches the interpreter its imports, and the second must not be able to tell.
LATE_IMPORTS = {
    "missing_import": "import xml\nif key == '1': import xml.dom\nprint(hasattr(xml, 'dom'), 'xml.dom' in sys.modules)",
    "needs_an_earlier_one": "if key == '1': import xml.dom\nimport xml.dom.minidom\nprint(xml.dom.minicompat.__name__)",
    "looks_first": """import importlib.util
print(type(importlib.util.find_spec('colorsys').loader), 'colorsys' in sys.modules)
import colorsys
print(type(colorsys.__spec__.loader), importlib.reload(colorsys) is colorsys)""",
    "imports_again": "import colorsys as a\ndel sys.modules['colorsys']\nimport colorsys as b\nprint(a is b)",
    "main_alias": "import multiprocessing\nprint(vars(sys.modules['__mp_main__']) is globals())",
    "fails": "try: import winreg\nexcept ImportError as error: print(error)\nimport multiprocessing.popen_spawn_win32",
    "prints": "import this\nprint(key)",
    "warns": f"import warnings\nwarnings.simplefilter('error')\nimport {DEPRECATED}",
    "reads_a_variable": "os.environ['PYTHONTZPATH'] = '/' + key\nimport zoneinfo\nprint(zoneinfo.TZPATH)",
    "own_file_at_times": """open('colorsys.py', 'w').write('mine = 1') if key == '2' else None
sys.path.insert(0, '.')
import colorsys
print(hasattr(colorsys, 'mine'))""",
    "own_file_for_a_library": """os.mkdir('lib'); open('lib/fractions.py', 'w').write('Fraction = "mine"')
sys.path.insert(0, 'lib')
import statistics
print(statistics.Fraction)""",
    "filters": """import warnings
warnings.simplefilter('ignore')
print(warnings.filters)
import numpy
print(warnings.filters)""",
}


@pytest.mark.parametrize("name", LATE_IMPORTS)
def test_learned_imports_do_what_cold_ones_do(operator, name):
    files = {"s.py": f"{PREFIX}key = input()\n{LATE_IMPORTS[name]}"}
    *cold, _ = observe(operator, "python3 s.py", files, start="cold")
    assert observe(operator, "python3 s.py", files) == (*cold, {"warm"})


# Prints whether a module's code has run in the script's own process.
WATCHING = f"""{PREFIX}ran = []
sys.addaudithook(lambda event, details: event == 'exec' and ran.append(getattr(details[0], 'co_filename', '')))
def watch(name):
    __import__(name)
    print(name, sys.modules[name].__file__ in ran)
"""


def test_later_instances_find_a_safe_import_made(operator):
    files = {"s.py": WATCHING + "watch('colorsys'); watch('mine'); watch('pluggy')", "mine.py": ""}
    lines, _, _ = observe(operator, "python3 s.py", files)
    others = ["mine True", "pluggy True"]
    assert lines == ["colorsys True", *others, "colorsys False", *others]


def test_a_script_cannot_make_its_interpreter_import_what_it_likes(operator):
    script = f"""{PREFIX}learner = sys.meta_path[0]
print(sorted(learner.modules))
for name in 'mine', 'this', 'unittest.__main__', 'pluggy', 'json/../mine', '.', 'é', 'winreg', 'colorsys':
    learner._note(name)
"""
    lines, _, _ = observe(operator, "python3 s.py", {"s.py": script, "mine.py": ""})
    assert lines == ["[]", "['colorsys']"]


def test_learned_libraries_train_on_several_threads_and_repeat_what_their_import_does(operator):
    script = f"""{PREFIX}import random, warnings
random.seed(0)
print('xgboost' in sys.meta_path[0].modules, 'numpy' in sys.modules, os.getenv('KMP_INIT_AT_FORK'))
import lightgbm, numpy, xgboost
print(random.random(), os.environ['KMP_INIT_AT_FORK'], warnings.filters)
x = numpy.arange(4000.0).reshape(-1, 2)
for model in lightgbm.LGBMRegressor(n_estimators=30, n_jobs=3, verbose=-1), xgboost.XGBRegressor(n_jobs=3):
    print(model.fit(x, x[:, 0]).score(x, x[:, 0]) > 0.99)
print(numpy.random.rand(), file=sys.stderr)
"""
    command, source = "OMP_NUM_THREADS=3 OMP_WAIT_POLICY=passive python3 s.py", "VALUES (1), (2), (3)"
    lines, instances, _ = observe(operator, command, {"s.py": script}, source, timeout=60)
    # The first instance imports for itself, as a cold one does.
    assert lines == [line for n in range(3) for line in (f"{n > 0} False None", lines[1], "True", "True")]
    assert len(set(instances)) == 3


def test_polars_has_the_threads_that_its_import_starts(operator):
    files = {
        "s.py": f"{PREFIX}import polars\nprint(len(os.listdir('/proc/self/task')) > 1, polars.select(1).item())"
    }
    *cold, _ = observe(operator, "python3 s.py", files, start="cold")
    assert observe(operator, "python3 s.py", files) == (*cold, {"warm"})


def test_a_sibling_named_like_a_library_wins(operator):
    files = {"s.py": "import statistics\nprint(statistics.mine)", "statistics.py": "mine = 7"}
    assert observe(operator, "python3 s.py", files) == (["7", "7"], [("", 0)] * 2, {"cold"})


def test_the_users_own_modules_and_unknown_libraries_are_imported_afresh(operator):
    files = {
        "s.py": "import json, mine, duckdb\nprint(mine.pid == mine.os.getpid())",
        "mine.py": "import os\npid = os.getpid()",
    }
    assert observe(operator, "python3 s.py", files) == (["True", "True"], [("", 0)] * 2, {"warm"})


def test_instances_draw_different_random_numbers(operator):
    script = "import random, numpy.random\nprint(random.random())\nprint(numpy.random.rand())"
    lines, _, starts = observe(operator, "python3 s.py", {"s.py": script})
    assert (len(set(lines)), starts) == (4, {"warm"})


@pytest.mark.parametrize("start", ["auto", "reuse"])
def test_an_instance_finds_nothing_of_the_last(operator, start):
    script = f"""{PREFIX}
print(sorted(os.listdir()), os.listdir('/dev/shm'), os.path.exists('/tmp/left'), 'seen' in globals(), os.getenv('SEEN'))
seen = os.environ['SEEN'] = 'yes'
for path in 'left', '/tmp/left', '/dev/shm/left': open(path, 'w').close()
os.makedirs('deep/er')
if input() == '2': os.remove('s.py')
"""
    lines, _, _ = observe(operator, "python3 s.py", {"s.py": script}, "VALUES (1), (2), (3)", start=start)
    assert lines == ["['public', 's.py'] [] False False None"] * 3


def test_an_unconfined_interpreter_empties_only_its_own_folder(operator, database_url, tmp_path):
    connect = partial(psycopg.connect, database_url, autocommit=True)
    operator.placement = ClientPlacement(connect, lambda plan: PlainLauncher("asked for", None))
    (tmp_path / "kept").touch()
    script = f"{PREFIX}print(sorted(os.listdir()))\nos.symlink({str(tmp_path)!r}, 'link')"
    lines, _, starts = observe(operator, "python3 s.py", {"s.py": script})
    assert (lines, starts) == (["['public', 's.py']"] * 2, {"warm"})
    assert (tmp_path / "kept").exists()


def test_the_caller_hears_once_that_scripts_are_unconfined(operator, caplog):
    reason = unique("reason")
    operator.placement = ClientPlacement(None)
    operator.rows(TWO, "cat")
    assert caplog.messages == []
    operator.placement = ClientPlacement(None, lambda plan: PlainLauncher(reason, None))
    for _ in range(2):
        operator.rows(TWO, "cat")
    assert caplog.messages == [f"Scripts run unconfined, and can do all that their account can: {reason}"]


def test_a_granted_folder_is_not_emptied(operator, db, tmp_path):
    operator.execute("SELECT sto.create_authorization('out', write_folders => %s)", [[str(tmp_path)]])
    script = f"open({str(tmp_path)!r} + '/' + input(), 'w').close()"
    assert observe(operator, "python3 s.py", {"s.py": script}, auth="out")[2] == {"warm"}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["1", "2"]


def test_an_instances_processes_end_with_it(operator):
    script = f"""{PREFIX}import subprocess
print(sum(name.isdigit() for name in os.listdir('/proc')))
subprocess.run('setsid sleep 60 >/dev/null 2>&1 &', shell=True)
"""
    lines, _, starts = observe(operator, "python3 s.py", {"s.py": script})
    assert (len(set(lines)), starts) == (1, {"warm"})


def test_an_interpreter_outlives_a_call_but_not_its_files_or_its_role(operator, role_url):
    def interpreter(runner, mark):
        rows = runner.rows(None, "python3 s.py", returns="mark text, server text, run text", amps=1)
        [(printed, server, run)] = rows
        assert printed == mark
        return server, run

    # The time when the forking process started tells one from another.
    script = PREFIX + (
        "print(%r, open(f'/proc/{os.getppid()}/stat').read().split()[21], os.environ['STO_RUN_ID'], sep='\\t')"
    )
    operator.execute("SELECT sto.replace_file('s', 's.py', %s)", [script % "old"])
    (first, first_run), (second, second_run) = interpreter(operator, "old"), interpreter(operator, "old")
    assert first == second and first_run != second_run
    operator.execute("SET ROLE sto_user")
    assert interpreter(operator, "old")[0] != first
    operator.execute("RESET ROLE")
    operator.execute("SELECT sto.replace_file('s', 's.py', %s)", [script % "new"])
    assert interpreter(operator, "new")[0] != first


def test_a_script_that_kills_its_interpreter_fails_alone(operator):
    script = f"{PREFIX}import time\nif input() == '1':\n    os.kill(os.getppid(), 9)\n    time.sleep(20)\nprint('fine')"
    lines, instances, _ = observe(operator, "python3 s.py", {"s.py": script})
    assert (lines, [status for _, status in instances]) == (["fine"], [137, 0])


def test_limits_hold_in_a_fork(operator):
    with pytest.raises(errors.MemoryLimitExceeded):
        observe(
            operator,
            "python3 s.py",
            {"s.py": "x = b'x' * (200 << 20)"},
            memory_limit="100MB",
            on_error="fail",
        )


def test_reuse_keeps_one_process_and_survives_a_failure(operator):
    script = f"""{PREFIX}import atexit, logging
key = sys.stdin.readline().strip()
sys.count = getattr(sys, 'count', 0) + 1
logging.warning(key)
if key == '3': raise ValueError
out = open(os.dup(1), 'w'); out.write('unclosed\\n')
atexit.register(print, key, sys.count)
sys.exit()
"""
    source = "SELECT k FROM generate_series(1, 4) AS k, generate_series(1, 3)"
    lines, instances, starts = observe(operator, "python3 s.py", {"s.py": script}, source, start="reuse")
    assert lines == ["1 1", "unclosed", "2 2", "unclosed", "4 1", "unclosed"]
    assert [(stderr.splitlines()[0], status) for stderr, status in instances] == [
        (f"WARNING:root:{key}", int(key == 3)) for key in range(1, 5)
    ]
    assert starts == {"reuse"}
