import sys
import sysconfig

from support import ROOT, run

BORROWED = sysconfig.get_path("purelib")


class VirtualEnvironment:
    """A real one, with a library of its own. It borrows ours for the rest."""

    def __init__(self, folder, name):
        self.folder, self.python = folder, folder / "bin" / "python"
        run(sys.executable, "-m", "venv", "--without-pip", folder, check=True)
        [packages] = folder.glob("lib/*/site-packages")
        (packages / "library.py").write_text(f"NAME = {name!r}")
        (packages / "borrowed.pth").write_text(f"{ROOT}\n{BORROWED}\n")

    def stoperator(self, *arguments, **options):
        return run(self.python, "-m", "stoperator", *arguments, check=True, **options).stdout.strip()
