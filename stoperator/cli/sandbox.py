"""`stoperator sandbox`: the Docker image in which `stoperator test` runs scripts."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stoperator.cli.options import option
from stoperator.terminal import say

if TYPE_CHECKING:
    from stoperator.sandbox.images import Images

sandbox = typer.Typer(help="Set up the Docker sandbox in which tests run scripts.", no_args_is_help=True)

TarFile = Annotated[Path, typer.Argument(metavar="FILE", help="A tar file, as `docker save` writes it.")]


@sandbox.command()
def build(
    base: Annotated[
        str | None, option("IMAGE", "A Debian image with Python 3. Default: Python 3.12's.")
    ] = None,
    with_r: Annotated[bool, typer.Option("--with-r", help="Add R.")] = False,
    name: Annotated[str | None, option("IMAGE", "Default: stoperator-sandbox.", "--name")] = None,
    network: Annotated[
        str | None, option("NAME", "The Docker network for the build, such as host.", "--network")
    ] = None,
) -> None:
    """Build the image, with Python, pandas and scikit-learn, and use it."""
    _images().build(name, base, with_r, network)


@sandbox.command()
def save(file: TarFile) -> None:
    """Write the image to a file, for another machine."""
    _images().save(file)


@sandbox.command()
def load(
    file: TarFile,
    name: Annotated[str | None, option("IMAGE", "Which one, if the file holds several.", "--name")] = None,
) -> None:
    """Load an image from a file, and use it."""
    _images().load(file, name)


@sandbox.command()
def use(
    image: Annotated[str, typer.Argument(help="Any image with bash and the script's interpreter.")],
) -> None:
    """Use an image that Docker already has."""
    _images().choose(image)


@sandbox.command()
def status() -> None:
    """Show the engine, the image, and where tests run."""
    for name, value in _images().status().items():
        say(f"{name + ':':12}{value}")


@sandbox.command()
def clean() -> None:
    """Remove the sandbox's containers, and the images that were built or loaded for it."""
    _images().clean()


def _images() -> "Images":
    from stoperator.sandbox.images import Images

    return Images(say)
