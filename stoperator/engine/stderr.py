"""What a script says on stderr: both ends of it, with secrets removed."""

from collections.abc import Iterable

_HIDDEN = "[secret]"


def redact(text: str, secrets: Iterable[str]) -> str:
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        text = text.replace(secret, _HIDDEN)
    return text


class Transcript:
    def __init__(self, limit: int, codec: str, secrets: Iterable[str]) -> None:
        # Even, so that UTF-16 stays aligned.
        self._half = limit // 4 * 2
        self._codec = codec
        self._secrets = list(secrets)
        self._head = bytearray()
        self._tail = bytearray()
        self._left_out = 0

    def add(self, data: bytes) -> None:
        room = self._half - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        excess = max(len(self._tail) - self._half, 0) // 2 * 2
        del self._tail[:excess]
        self._left_out += excess

    def take(self) -> str:
        """All that has been added since the last time."""
        if self._left_out:
            head, tail = self._text(self._head), self._text(self._tail)
            # A cut may fall inside a secret.
            margin = max(map(len, self._secrets), default=0)
            text = (
                f"{head[: max(len(head) - margin, 0)]}\n[{self._left_out:,} bytes left out]\n{tail[margin:]}"
            )
        else:
            text = self._text(self._head + self._tail) if self._head or self._tail else ""
        self._head, self._tail, self._left_out = bytearray(), bytearray(), 0
        return text

    def _text(self, data: bytearray) -> str:
        if self._codec == "utf-16-le":
            # Python writes stderr in the charset too, but the shell that reports after it does not.
            python, newline, shell = data.rpartition(b"\n\0")
            text = (python + newline).decode(self._codec, "replace") + shell.decode(errors="backslashreplace")
        else:
            text = data.decode(self._codec, "backslashreplace")
        return redact(text.replace("\0", ""), self._secrets)
