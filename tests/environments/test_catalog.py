"""Creating and using environments in SQL."""

import sys

import pytest
from environments.index import create, lines, wheel
from psycopg.errors import InsufficientPrivilege

from stoperator import errors
from stoperator.engine.environments import pythons

OLD = "import shapes, sys\nfor line in sys.stdin: print(line.strip(), shapes.area(int(line)), sep='\\t')"
NEW = (
    "import shapes, sys\nfor line in sys.stdin: print(line.strip(), shapes.Square(int(line)).area, sep='\\t')"
)


def test_two_scripts_with_incompatible_versions_in_one_statement(db, connect, index):
    admin, user = connect("sto_admin"), connect("sto_user")
    locks = {"old": create(admin, "old", index.option + "shapes<2")}
    locks["new"] = create(admin, "New", index.option + "shapes>=2")
    db.execute(
        "SELECT sto.install_file('old', 'old.py', %s), sto.install_file('new', 'new.py', %s)", [OLD, NEW]
    )
    both = """
        SELECT side, a.area, b.area
        FROM sto.script('VALUES (2), (3)', 'python3 old.py', 'side int, area int', environment => %s, amps => 1)
            AS a(side int, area int)
        JOIN sto.script('VALUES (2), (3)', 'python3 new.py', 'side int, area int', environment => %s, amps => 1)
            AS b(side int, area int) USING (side)
        ORDER BY side"""
    assert user.execute(both, ["old", "NEW"]).fetchall() == [(2, 4, 4), (3, 9, 9)]
    assert dict(user.execute("SELECT environment, environment_lock FROM sto.runs")) == locks
    assert dict(user.execute("SELECT name, lock FROM sto.environments")) == locks
    # The interpreters are still warm, and must not serve the other environment.
    with pytest.raises(errors.ScriptFailed, match="has no attribute"), errors.translated_errors():
        user.execute(both, ["new", "old"])


def test_requirements_as_people_save_them_become_pins_with_hashes(db, connect, index):
    saved = f"\ufeff# it's $(touch x) `ours`\r\n--index-url \\\r\n  {index.url} # mirror\r\n\r\nDrawing >= 0.1  # é\r\n"
    lock = create(db, "art", saved)
    packages = connect("sto_user").execute(
        "SELECT package, version, marker, hashes FROM sto.environment_packages ORDER BY 1"
    )
    assert packages.fetchall() == [
        ("drawing", "0.3", None, [f"sha256:{index.checksum('drawing-0.3-py3-none-any.whl')}"]),
        ("paint", "5", "sys_platform == 'darwin'", [f"sha256:{index.checksum('paint-5-py3-none-any.whl')}"]),
        ("shapes", "1.0", None, [f"sha256:{index.checksum('shapes-1.0-py3-none-any.whl')}"]),
    ]
    command = "drawing; tdpython3 -c 'import shapes; shapes.main()'; python -c 'import pandas' || echo alone"
    assert lines(db, command, "art") == ["0.3", "1.0", "alone"]

    index.add("shapes", "1.5")
    [(pins,)] = db.execute("SELECT pins FROM sto.environments")
    downloads = len(index.downloads)
    assert create(db, "copy", pins) == lock
    with pytest.raises(errors.DuplicateObject):
        create(db, "ART", saved)
    assert create(db, "art", saved, replace=True) != lock
    assert len(index.downloads) > downloads
    assert (lines(db, "shapes", "art"), lines(db, "shapes", "copy")) == (["1.5"], ["1.0"])


def test_a_failure_quotes_the_resolver_and_changes_nothing(db, index, builds):
    lock = create(db, "kept", index.option + "shapes")
    for requirements, said in {
        "drawing\nshapes==2.0": "drawing==0.3 depends on shapes<2",
        "absent": "absent was not found",
        "shapes=>1": "shapes=>1",
    }.items():
        with pytest.raises(errors.InvalidRequirements, match="'kept' cannot be resolved") as raised:
            create(db, "kept", index.option + requirements, replace=True)
        assert said in " ".join(raised.value.detail.split()).replace(
            "all versions of drawing depend", "drawing==0.3 depends"
        )
    with pytest.raises(errors.EnvironmentUnavailable, match="Hash mismatch"):
        create(db, "other", f"{index.option}shapes==1.0 --hash=sha256:{'0' * 64}")
    assert db.execute("SELECT name, lock FROM sto.environments").fetchall() == [("kept", lock)]
    assert [folder.name[:64] for folder in builds()] == [lock]


def test_refusals(db, connect, index):
    unfollowable = [
        "-r base.txt", "-c limits.txt", "-e .", "requirements.txt", "./dist/a.whl", "a-1-py3-none-any.whl",
        "a @ ./a.whl", "-f wheels", "--find-links=./wheels",
    ]  # fmt: skip
    for line in unfollowable:
        with pytest.raises(errors.InvalidRequirements, match="cannot follow"):
            create(db, "a", index.option + line)
    for login in ("me:hush", "hush", "hush:${UV_INDEX_X}x"):
        with pytest.raises(errors.InvalidRequirements, match="password") as raised:
            create(db, "a", f"-i http://{login}@{index.address}/simple")
        assert "hush" not in str(raised.value)
    for name, requirements, python in [
        ("a b", "", None),
        (None, "", None),
        ("a", None, None),
        ("a", "", "3.12; id"),
    ]:
        with pytest.raises(errors.InvalidOption):
            create(db, name, requirements, python=python)
    with pytest.raises(errors.UndefinedObject, match="authorization"):
        create(db, "a", "", auth="absent")
    with pytest.raises(errors.EnvironmentUnavailable, match=r"uv python install 3\.99"):
        create(db, "a", "", python="3.99")
    with pytest.raises(errors.UndefinedObject, match="env create"):
        lines(db, "true", "a")
    author = connect("sto_author")
    for call in (
        "create_environment('a', '')",
        "remove_environment('a')",
        "_lock_environment(sto._ticket(), 'a', '')",
    ):
        with pytest.raises(InsufficientPrivilege, match="sto_admin"):
            author.execute(f"SELECT sto.{call}")


def test_a_missing_module_says_how_to_add_it(db):
    create(db, "bare", "")
    command = "python3 -c 'import absent.part'"
    with pytest.raises(errors.ScriptFailed) as raised:
        lines(db, command, "bare")
    assert "no module absent" in raised.value.hint
    assert "stoperator env create bare -r requirements.txt --replace" in raised.value.hint
    with pytest.raises(errors.ScriptFailed, match="stoperator env create NAME PACKAGE"):
        lines(db, command, None)
    with pytest.raises(errors.ScriptFailed) as raised:
        lines(db, f"{command}; python3 -c '1 / 0'", "bare")
    assert "env create" not in raised.value.hint


def test_another_python(db):
    def is_installed(version):
        try:
            return pythons.find(version)
        except errors.EnvironmentUnavailable:
            return None

    others = (f"3.{minor}" for minor in range(15, 8, -1) if minor != sys.version_info.minor)
    version = next(filter(is_installed, others), None) or pytest.skip("this machine has one Python")
    create(db, "other", "", python=version)
    assert lines(db, "python3 -c 'import sysconfig; print(sysconfig.get_python_version())'", "other") == [
        version
    ]


def test_wheels_from_a_folder_or_a_url(db, index, open_folder):
    for package in [("local", "7", "", ["helper"]), ("helper", "8")]:
        name, content = wheel(*package)
        (open_folder / name).write_bytes(content)
    url = f"http://{index.address}/files/paint-5-py3-none-any.whl"
    create(db, "offline", f"--no-index\n--find-links {open_folder}\nlocal\npaint @ {url}")
    assert lines(db, f"helper; paint; ls {open_folder} || echo unseen", "offline") == ["8", "5", "unseen"]
    assert db.execute("SELECT url FROM sto.environment_packages WHERE version IS NULL").fetchall() == [(url,)]
