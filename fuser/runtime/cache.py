"""The disk cache. It only saves time: an entry that cannot be read or written is a miss."""

from __future__ import annotations

import hashlib
import marshal
import os
import tempfile
import uuid
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any


def directory() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("FUSER_CACHE_DIR") or Path(home, "fuser"))


def describe() -> str:
    folder = directory()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        sizes = [entry.stat().st_size for entry in folder.iterdir()]
    except OSError as error:
        return f"{folder}: not usable ({error.strerror}); set FUSER_CACHE_DIR to another folder"
    return f"{folder}: {len(sizes)} entries, {sum(sizes) / 1e6:.1f} MB"


def _path(key: object) -> Path:
    return directory() / hashlib.sha256(repr(key).encode()).hexdigest()


def load(key: object) -> Any:
    """What was stored under a key of the same repr, or None."""
    with suppress(OSError, zlib.error):  # zlib's checksum finds truncation and damage
        return marshal.loads(zlib.decompress(_path(key).read_bytes()))
    return None


def store(key: object, value: Any) -> None:
    path = _path(key)
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(zlib.compress(marshal.dumps(value), 1))
            draft.replace(path)  # atomic, so readers and other writers see whole entries only
        finally:
            draft.unlink(missing_ok=True)
