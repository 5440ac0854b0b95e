"""A call's files, named by checksum so that their bytes travel only where they are lacking."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping

from stoperator.engine.files import Part

# The most that sto._upload_part takes.
_PART_BYTES = 1 << 20


class Shipped:
    def __init__(self, files: Mapping[str, bytes]) -> None:
        # By checksum.
        self.contents: dict[str, memoryview] = {}
        # The argument of sto._references.
        self.references: list[str] = []
        for name, given in files.items():
            content = memoryview(given).cast("B")
            checksum = hashlib.sha256(content).hexdigest()
            self.contents[checksum] = content
            self.references.append(f"{checksum}/{len(content)}/{name}")

    def parts(self, checksums: Iterable[str]) -> Iterator[Part]:
        for checksum in checksums:
            content = self.contents[checksum]
            for start in range(0, len(content), _PART_BYTES):
                yield Part(checksum, start, bytes(content[start : start + _PART_BYTES]))
