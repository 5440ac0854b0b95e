"""Sends results to the engine, many to a frame."""

from __future__ import annotations

import time
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from typing import Any, BinaryIO, cast

import pyarrow as pa

from . import csv_copy, results, typed
from .channel import LARGEST_PAYLOAD, Refusal, frame
from .from_pandas import from_pandas

_FRAME_ROWS = 20_000
_PATIENCE_SECONDS = 0.1


@dataclass
class _Piece:
    result: results.Result | None
    rows: int = 0
    outcome: Any = None


class Writer:
    def __init__(self, stream: BinaryIO, columns: list[typed.Column]) -> None:
        self._stream = stream
        self._types = [column["base"] for column in columns]
        self.names = [column["name"] for column in columns]
        self._match = cache(lambda returned: results.match(returned, self.names))
        self._pieces: list[_Piece] = []
        self._rows = 0
        self._due = 0.0

    def add(self, result: results.Result | None) -> None:
        if result is not None:
            self._match(results.names_of(result))
            # Before adding, so that an instance's last result and its outcome share a piece.
            if self._pieces and not self._pieces[-1].outcome:
                self._flush_when_due()
            self._pieces.append(_Piece(result, 1 if isinstance(result, results.Row) else len(result)))
            self._rows += self._pieces[-1].rows

    def end_instance(self, outcome: Any) -> None:
        if not self._pieces or self._pieces[-1].outcome:
            self._pieces.append(_Piece(None))
        self._pieces[-1].outcome = outcome
        self._flush_when_due()

    def _flush_when_due(self) -> None:
        if self._rows >= _FRAME_ROWS or time.monotonic() >= self._due:
            self.flush()

    def flush(self) -> None:
        pieces, self._pieces, self._rows = self._pieces, [], 0
        try:
            self._send(pieces)
        except Refusal:
            # One at a time, to find whose it is. A bad value ends the run.
            for piece in pieces:
                try:
                    self._send([piece])
                except Refusal as refusal:
                    self._send([_Piece(None, 0, refusal.outcome)])
                    raise SystemExit(0) from None
        self._due = time.monotonic() + _PATIENCE_SECONDS

    def _frames(self, pieces: list[_Piece]) -> list[bytes]:
        filled = (piece.result for piece in pieces if piece.result is not None)
        payload = [self._csv(list(alike)) for _, alike in groupby(filled, results.shape_of)]
        count = -(-sum(map(len, payload)) // LARGEST_PAYLOAD)
        if count <= 1 or sum(piece.rows for piece in pieces) == 1:
            return [frame([[piece.rows, piece.outcome] for piece in pieces], *payload)]
        del payload
        return [made for part in _parts(pieces, 2 * count) for made in self._frames(part)]

    def _send(self, pieces: list[_Piece]) -> None:
        if pieces:
            self._stream.writelines(self._frames(pieces))
            self._stream.flush()

    def _csv(self, alike: list[results.Result]) -> memoryview:
        table = from_pandas(results.joined(alike)).select(self._match(results.names_of(alike[0])))
        try:
            [batch] = table.combine_chunks().to_batches()
            return csv_copy.encode(batch, self._types, "\t", spare_quotes=True)
        except pa.ArrowException as error:
            raise Refusal(
                "BadValue", f"the result cannot be written: {error}", "Convert it to plain types."
            ) from None


def _parts(pieces: list[_Piece], count: int) -> list[list[_Piece]]:
    """About `count` parts: of the pieces, or of the rows of a single one."""
    if len(pieces) > 1:
        step = -(-len(pieces) // count)
        return [pieces[start : start + step] for start in range(0, len(pieces), step)]
    [whole] = pieces
    assert whole.result is not None
    step = -(-whole.rows // count)
    slices = [whole.result[start : start + step] for start in range(0, whole.rows, step)]
    parts = [_Piece(cast(results.Result, rows), len(rows)) for rows in slices]
    parts[-1].outcome = whole.outcome
    return [[part] for part in parts]
