"""teradataml's functions for the sandbox. They import Docker's SDK only when they are called."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from stoperator.checks import FilePath, check_positive, check_text, check_type, require_unix, text_list
from stoperator.errors import ConflictingArguments, SetupError, WrongValue
from stoperator.readers.local_files import check_path
from stoperator.sandbox.written_files import WrittenFiles
from stoperator.terminal import say


def setup_sandbox_env(
    sandbox_image_location: FilePath | None = None,
    sandbox_image_name: str | None = None,
    container_id: str | None = None,
    timeout: int = 5000,
    *,
    base: str | None = None,
    with_r: bool = False,
    network: str | None = None,
) -> None:
    """Choose the Docker image in which `test_script` runs scripts from now on.

    It is loaded from a tar file, named, or taken from a container of yours. With none of those it is built:
    from the Debian image `base`, with R if `with_r`, and on the Docker network `network`.

    >>> setup_sandbox_env("image.tar")  # doctest: +SKIP
    """
    require_unix("the sandbox")
    from stoperator.sandbox.images import Images

    texts = {
        "sandbox_image_name": sandbox_image_name,
        "container_id": container_id,
        "base": base,
        "network": network,
    }
    for name, value in texts.items():
        if value is not None:
            check_text(name, value)
    if sandbox_image_location is not None:
        check_path("sandbox_image_location", sandbox_image_location)
    check_positive("timeout", timeout)
    check_type("with_r", with_r, bool, "a bool")
    ways = (sandbox_image_location or sandbox_image_name, container_id, base or with_r or network)
    if sum(map(bool, ways)) > 1:
        raise ConflictingArguments(
            "give an image, a container_id or the options of a build, but only one", 2061
        )
    images = Images(say, timeout)
    if sandbox_image_location:
        images.load(Path(sandbox_image_location).expanduser(), sandbox_image_name)
    elif sandbox_image_name:
        images.choose(sandbox_image_name)
    elif container_id:
        images.snapshot(container_id)
    else:
        images.build(None, base, with_r, network)


def cleanup_sandbox_env() -> None:
    """Remove the sandbox's containers, and the images that set-up brought in. Tests then run locally.

    >>> cleanup_sandbox_env()
    """
    require_unix("the sandbox")
    from stoperator.sandbox import state

    WrittenFiles.latest = None
    if state.read() != state.SandboxState():
        from stoperator.sandbox.images import Images

        Images(say).clean()


def copy_files_from_container(files_to_copy: str | Sequence[str], container_id: str | None = None) -> Path:
    """Copy what the last test in the sandbox wrote in its working folder to a new folder, and return that.

    `files_to_copy` names files or folders. If several instances wrote one, each gets a numbered folder.
    `container_id` has no effect, since scripts never run in a container of yours.

    >>> folder = copy_files_from_container("model.pkl")  # doctest: +SKIP
    """
    names = list(dict.fromkeys(text_list("files_to_copy", files_to_copy)))
    if not names:
        raise WrongValue("files_to_copy must be given", 2001)
    if WrittenFiles.latest is None:
        raise SetupError("no test has run in the sandbox yet", hint="Call test_script first.")
    folder = WrittenFiles.latest.copy(names)
    say(f"Files copied to {folder}")
    return folder
