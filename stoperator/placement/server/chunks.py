"""Takes a run's input from the numbered files that sto._send_chunk writes."""

import os
import threading
from pathlib import Path

from stoperator.engine import failures
from stoperator.engine.run import EngineRun
from stoperator.errors import EngineUnavailable
from stoperator.guest.codec import rows

# Routing has a high cost for each block and a low one for each row, so the run is fed blocks of this size.
BLOCK_BYTES = 2 << 20
_POLL_SECONDS = 0.01
# sto._send_chunk stops at twice as many.
_FEW_CHUNKS = 8
# In COPY's binary format, a value follows the header, its row's number of fields and its own length.
_VALUE_START = len(rows.HEADER) + 2 + 4


def written_bytes(path: Path) -> bytes | None:
    """What sto._write_bytes has put in a file, or None until it has finished."""
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        return None
    end = _VALUE_START + int.from_bytes(content[_VALUE_START - 4 : _VALUE_START])
    return content[_VALUE_START:end] if len(content) == end + len(rows.TRAILER) else None


class ChunkReader:
    """Feeds the chunks to the run in their order, from a thread of its own, and deletes them."""

    def __init__(self, folder: Path, run: EngineRun) -> None:
        self._folder = folder
        self._run = run
        self._next = 0
        self._has_all = threading.Event()
        self._thread = threading.Thread(target=self._read, daemon=True)
        self._thread.start()

    def is_behind(self) -> bool:
        return len(os.listdir(self._folder)) > _FEW_CHUNKS

    def end(self) -> None:
        """The last chunk has been written. The run's input ends once that has been fed."""
        self._has_all.set()

    def close(self) -> None:
        """Once the run is over."""
        self.end()
        self._thread.join()

    def _read(self) -> None:
        try:
            while not self._run.failure:
                # Read first, so that a chunk that comes in between is not missed.
                had_all = self._has_all.is_set()
                if block := self._take_block():
                    self._run.feed(block)
                elif had_all and os.listdir(self._folder):
                    self._run.abort(EngineUnavailable(f"chunk {self._next} of the input is missing"))
                elif had_all:
                    self._run.end_input()
                    return
                else:
                    self._has_all.wait(_POLL_SECONDS)
        except FileNotFoundError:
            # The folder has been removed, so the run is being aborted.
            pass
        except OSError as error:
            self._run.abort(failures.of_engine(error, self._run.plan))

    def _take_block(self) -> bytes:
        chunks: list[bytes] = []
        while sum(map(len, chunks)) < BLOCK_BYTES:
            path = self._folder / str(self._next)
            if (chunk := written_bytes(path)) is None:
                break
            path.unlink(missing_ok=True)
            chunks.append(chunk)
            self._next += 1
        return b"".join(chunks)
