"""Confinement by bubblewrap: the system and the Python read-only, the run's files, and a private /tmp."""

import os
import re
import resource
import shlex
import site
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from glob import glob
from pathlib import Path

from stoperator.engine.environments.local import BuildsOnHost
from stoperator.engine.launch import shared_tmp, shell
from stoperator.engine.launch.local import BYTES_A_FILE, WAITING, LocalProcess
from stoperator.engine.plan import Plan
from stoperator.errors import InvalidOption, PermissionDenied

_ISOLATION = [
    "--unshare-all", "--unshare-user", "--disable-userns", "--cap-drop", "ALL", "--die-with-parent",
    # Our shell is the first process, so when it has been reaped the kernel has killed all the others.
    "--as-pid-1", "--hostname", "stoperator",
]  # fmt: skip
_SYSTEM = ["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/sys/devices/system/cpu"]
# The rest of /etc is left out, since the server's account can read keys and pg_hba.conf there.
_CONFIGURATION = [
    "alternatives", "ld.so.cache", "localtime", "passwd", "group", "fonts", "R", "java*", "perl", "python3*",
    "matplotlibrc", "os-release",
]  # fmt: skip
# With the trusted certificates and TLS settings of each family of distributions, but not their folders of private keys.
_NETWORK_CONFIGURATION = [
    "resolv.conf", "hosts", "nsswitch.conf", "services", "ca-certificates", "crypto-policies",
    "ssl/certs", "ssl/cert.pem", "ssl/ca-bundle.pem", "ssl/openssl.cnf",
    "pki/ca-trust", "pki/java/cacerts", "pki/tls/certs", "pki/tls/cert.pem", "pki/tls/openssl.cnf", "pki/tls/openssl.d",
]  # fmt: skip
# Ubuntu sets it from 24.04 on. Then only a program whose AppArmor profile says so can use a user namespace.
_APPARMOR_RESTRICTION = Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")

_known_to_work: set[str] = set()


def why_unusable(program: str | None) -> str | None:
    if program is None:
        return "bubblewrap is not installed" if sys.platform == "linux" else "confinement needs Linux"
    if program not in _known_to_work:
        mounts = [*_system_mounts(), "--proc", "/proc", "--size", "4096", "--tmpfs", "/tmp"]
        try:
            probe = subprocess.run(
                [program, *_ISOLATION, *mounts, "true"],
                capture_output=True,
                text=True,
                env={"PATH": shell.SYSTEM_PATH},
                cwd="/",
            )
        except OSError as error:
            return f"bubblewrap cannot be run: {error}"
        if probe.returncode:
            return f"bubblewrap does not work here: {probe.stderr.strip()}{_apparmor_remedy(program)}"
        _known_to_work.add(program)
    return None


def _apparmor_remedy(program: str) -> str:
    if not (_APPARMOR_RESTRICTION.exists() and int(_APPARMOR_RESTRICTION.read_text())):
        return ""
    # A profile attaches to the file that links lead to, and names it by a pattern.
    pattern = re.sub(r'[][*?{}^"\\]', r"\\\g<0>", os.path.realpath(program))
    return (
        "\nAppArmor restricts user namespaces on that host. To allow them for this bubblewrap, save the next line as"
        " /etc/apparmor.d/stoperator-bwrap, and run `apparmor_parser -r` on that file as root.\n"
        f'abi <abi/4.0>, profile stoperator-bwrap "{pattern}" flags=(unconfined) {{ userns, }}'
    )


class BubblewrapLauncher(BuildsOnHost):
    unconfined_reason: str | None = None

    def __init__(self, program: str, hidden: Sequence[Path], builds: Path | None) -> None:
        """`hidden` are the paths that stay out of sight even inside a folder that the script may see."""
        super().__init__(builds)
        self._program = program
        self._hidden = [path.resolve() for path in hidden]

    def prepare(self, plan: Plan, folder: Path) -> None:
        build = self.build
        self._environment = shell.ENVIRONMENT if build else None
        python = shell.python_of(self._environment)
        pythons = [*_python_folders(), *([build.python.installation] if build else [])]
        self._path, shared = shell.SYSTEM_PATH, []
        if plan.shared and shared_tmp.is_python_in_the_way() and sys.prefix in pythons:
            pythons.remove(sys.prefix)
            shared += [
                "--ro-bind",
                sys.prefix,
                shared_tmp.MOVED,
                *map(shared_tmp.moved, self._masks([sys.prefix])),
            ]
            python = python if build else shlex.quote(shared_tmp.moved(sys.executable))
            shared_tmp.write_moved_commands(folder / "commands")
            self._path += f":{shell.INSIDE / 'commands'}"
        shell.write_python_commands(folder, python)
        self._plan, self._folder = plan, folder
        access, scratch = plan.access, str(plan.limits.scratch)
        self._scratch = [shell.HOME, "/dev/shm"] if plan.shared else shell.SCRATCH
        work = shell.HOME if plan.shared else "/tmp/work"
        self._check_folders([*access.read_folders, *access.write_folders])
        self._mount_points = []
        if plan.shared:
            mounted = [*pythons, *access.read_folders, *access.write_folders]
            self._mount_points = shared_tmp.new_mount_points(plan.shared, mounted)
            for inside, host in shared_tmp.places(plan.shared).items():
                shared += ["--bind", str(host), inside]
        # With no files to link, the schemas' folders are made here, which saves each instance a process.
        self._linked = shell.INSIDE if plan.files else None
        empty = [] if plan.files else [f"{work}/{path.name}" for path in folder.glob("files/*")]
        self._options = [
            *_ISOLATION, *_system_mounts(), "--proc", "/proc", "--dev", "/dev",
            *(word for path in self._scratch for word in ("--size", scratch, "--tmpfs", path)),
            *(word for path in [work, *empty, *_pth_folders()] for word in ("--dir", path)), *shared,
            *_nested_mounts([*pythons, *access.read_folders], access.write_folders),
            *(["--share-net", *_mounts("--ro-bind", _in_etc(_NETWORK_CONFIGURATION))] if access.network else []),
            *self._masks(["/usr", *pythons, *access.read_folders, *access.write_folders]),
            *(["--bind" if build.is_writable else "--ro-bind", str(build.folder), str(shell.ENVIRONMENT)] if build else []),
            "--ro-bind", str(folder), str(shell.INSIDE), "--remount-ro", "/dev", "--remount-ro", "/",
            # To the kernel, root's script is still root, and could otherwise change the host's settings in /proc/sys.
            "--remount-ro", "/proc", "--chdir", work,
        ]  # fmt: skip

    def start(self, variables: Mapping[str, str], inputs: Path | None = None) -> LocalProcess:
        inside = shell.confined_variables(shell.search_path(shell.INSIDE, self._path))
        inside = shell.activated(inside, self._environment)
        if inputs:
            inside["STO_INPUTS"] = str(shell.INSIDE / inputs.relative_to(self._folder))
        if self._plan.shared:
            inside["HOME"] = shell.HOME
        if site.USER_BASE and site.USER_SITE in _python_folders():
            inside["PYTHONUSERBASE"] = site.USER_BASE
        settings = [
            word for name, value in {**inside, **variables}.items() for word in ("--setenv", name, value)
        ]
        limits = self._plan.limits
        setup = _process_ulimit(limits.processes)
        command = shell.command_line(self._plan, self._linked, WAITING, setup, shell.has_room(self._scratch))
        used = partial(_scratch_bytes, self._scratch)
        tidy = partial(shared_tmp.remove_mount_points, self._mount_points)
        # Passed in a pipe, so that secrets stay out of the process list and out of bubblewrap's own environment.
        read_end, write_end = os.pipe()
        with suppress(BrokenPipeError), open(write_end, "wb") as options:
            with open(read_end, "rb"):
                arguments = [self._program, "--args", str(read_end), *command]
                process = LocalProcess(
                    arguments, {}, limits.memory, lambda pids: used(pids) >= limits.scratch,
                    pass_fds=[read_end], clean_up=tidy, scratch_memory=used,
                )  # fmt: skip
            # The shell cannot do this in its read-only /proc. Bubblewrap has no child until it has its options.
            with suppress(OSError):
                Path(f"/proc/{process.pid}/oom_score_adj").write_text("1000")
            options.write(b"".join(os.fsencode(word) + b"\0" for word in [*self._options, *settings]))
        return process

    def _check_folders(self, folders: Iterable[str]) -> None:
        remedy = "Take the folder out of the authorization or the call, and grant a narrower one."
        for folder in folders:
            if any(Path(folder).resolve().is_relative_to(path) for path in self._hidden):
                raise PermissionDenied(
                    f"a script may not be given {folder}, which is PostgreSQL's own", hint=remedy
                )
            if any(
                Path(own).is_relative_to(os.path.normpath(folder))
                for own in [*shell.SCRATCH, *self._scratch, "/proc", str(shell.INSIDE)]
            ):
                raise InvalidOption(
                    f"a script cannot be given {folder}, which would cover the script's own", hint=remedy
                )
            if not os.path.exists(folder):
                raise InvalidOption(
                    f"the granted folder {folder} does not exist, or is closed to the account that runs scripts",
                    hint="Create it, open it to that account, or correct the path.",
                )

    def _masks(self, mounted: Iterable[str]) -> list[str]:
        options = []
        for folder in mounted:
            real = Path(folder).resolve()
            within = {path for path in self._hidden if path.is_relative_to(real) and path.exists()}
            for path in within:
                if not any(parent in within for parent in path.parents):
                    inside = str(folder / path.relative_to(real))
                    hide = (
                        ["--tmpfs", inside, "--remount-ro"] if path.is_dir() else ["--ro-bind", "/dev/null"]
                    )
                    options += [*hide, inside]
        return options


def _process_ulimit(processes: int) -> str:
    """The command with which the kernel stops a fork bomb before the engine has counted its processes."""
    if tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) >= (5, 14):
        return f"ulimit -u {processes + shell.PROCESS_MARGIN};"
    # An older kernel counts all of the account's processes, and not only this namespace's. So scripts may fork
    # until a quarter of the account's limit is left, for PostgreSQL.
    allowed = resource.getrlimit(resource.RLIMIT_NPROC)[0]
    return "" if allowed == resource.RLIM_INFINITY else f"ulimit -u {allowed * 3 // 4};"


def _mounts(option: str, paths: Iterable[str]) -> list[str]:
    return [word for path in paths for word in (option, path, path)]


def _nested_mounts(read: Iterable[str], write: Iterable[str]) -> list[str]:
    """Parents first, so that each folder keeps its own mode."""
    modes = dict.fromkeys(map(Path, read), "--ro-bind") | dict.fromkeys(map(Path, write), "--bind")
    return [word for path in sorted(modes) for word in _mounts(modes[path], [str(path)])]


def _in_etc(patterns: Iterable[str]) -> list[str]:
    return [path for pattern in patterns for path in glob(f"/etc/{pattern}") if os.path.exists(path)]


@cache
def _system_mounts() -> list[str]:
    options = []
    for path in filter(os.path.exists, _SYSTEM):
        options += (
            ["--symlink", os.readlink(path), path] if os.path.islink(path) else _mounts("--ro-bind", [path])
        )
    return options + _mounts("--ro-bind", _in_etc(_CONFIGURATION))


@cache
def _python_folders() -> list[str]:
    """The interpreter's installations, and each folder that a link to it passes through."""
    folders = {sys.prefix, sys.base_prefix, os.path.realpath(sys.base_prefix)}
    link = sys.executable
    while os.path.islink(link):
        link = os.path.normpath(os.path.join(os.path.dirname(link), os.readlink(link)))
        folders.add(link)
    if site.USER_SITE in sys.path:
        folders.add(site.USER_SITE)
    covered = {*folders, *_SYSTEM, "/etc/alternatives"}
    return sorted(
        folder
        for folder in folders
        if folder not in _SYSTEM and not any(str(parent) in covered for parent in Path(folder).parents)
    )


@cache
def _pth_folders() -> list[str]:
    """Those that editable installs add to the path. A script gets them empty.

    From 3.15, Python complains of a missing one at every start, and an interpreter that prints is not kept warm.
    """
    if sys.version_info < (3, 15):
        return []
    files = [file for folder in site.getsitepackages() for file in Path(folder).glob("*.pth")]
    listed = {line.rstrip() for file in files for line in os.fsdecode(file.read_bytes()).splitlines()}
    return [folder for folder in sys.path if folder in listed and os.path.isdir(folder)]


def _scratch_bytes(folders: list[str], pids: list[int]) -> int:
    used = 0
    # Until the first process has a child, its root may still be the host's.
    for folder in folders if len(pids) > 1 else ():
        with suppress(OSError):
            found = os.statvfs(f"/proc/{pids[0]}/root{folder}")
            used += (found.f_blocks - found.f_bfree) * found.f_frsize
            used += (found.f_files - found.f_ffree) * BYTES_A_FILE
    return used
