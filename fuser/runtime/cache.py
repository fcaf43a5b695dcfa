"""The disk cache. It only saves time: an entry that cannot be read or written is a miss.

An entry starts with its own name, so one that another program or another key left is a miss too.
"""

from __future__ import annotations

import functools
import hashlib
import marshal
import os
import re
import tempfile
import uuid
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from fuser.errors import DefinitionError, InputError
from fuser.ir.graph.saving import value_from_text, value_to_text

_USUAL_MEGABYTES = 1024
_SWEEPS = 16  # a process measures the folder each time it has written this share of the limit
_OURS = re.compile(r"[0-9a-f]{64}(\.[0-9a-f]{32})?")  # an entry, or the draft of one
_COMPILER = ("arch", "codegen", "ir", "runtime", "scheduler")

keeps_plans = True  # off for whoever changes the compiler while it runs, as tests do
_unswept_bytes: dict[Path, int] = {}


def directory() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("FUSER_CACHE_DIR") or Path(home, "fuser"))


def limit() -> int:
    """In bytes."""
    text = os.environ.get("FUSER_CACHE_MB") or str(_USUAL_MEGABYTES)
    if not re.fullmatch(r"[0-9]{1,20}(\.[0-9]+)?", text):
        raise InputError(f"FUSER_CACHE_MB must be a number of megabytes, not {text!r}.")
    return int(float(text) * 2**20)


def describe() -> str:
    folder = directory()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        sizes = [status.st_size for status, _ in _entries(folder)]
    except OSError as error:
        return f"{folder}: not usable ({error.strerror}); set FUSER_CACHE_DIR to another folder"
    return f"{folder}: {len(sizes)} entries, {sum(sizes) / 2**20:.1f} of {limit() / 2**20:g} MB"


def name_of(key: object) -> str:
    return hashlib.sha256(repr(key).encode()).hexdigest()


def load(key: object) -> Any:
    """What was stored under a key of the same repr, or None."""
    path = directory() / name_of(key)
    try:
        entry = zlib.decompress(path.read_bytes())  # whose checksum finds truncation and damage
    except (OSError, zlib.error):
        return None
    name, _, value = entry.partition(b"\n")
    if name != path.name.encode():
        return None
    with suppress(OSError):
        os.utime(path)
    return marshal.loads(value)


def store(key: object, value: Any) -> None:
    path, most = directory() / name_of(key), limit()
    entry = zlib.compress(f"{path.name}\n".encode() + marshal.dumps(value), 1)
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(entry)
            draft.replace(path)  # atomic, so readers and other writers see whole entries only
        finally:
            draft.unlink(missing_ok=True)
        unswept = _unswept_bytes.get(path.parent, most) + len(entry)
        _unswept_bytes[path.parent] = unswept if unswept < most // _SWEEPS else 0
        if not _unswept_bytes[path.parent]:
            _evict(path.parent, most - most // _SWEEPS)


def _entries(folder: Path) -> list[tuple[os.stat_result, Path]]:
    found = []
    for path in folder.iterdir():
        with suppress(FileNotFoundError):  # another process has evicted it
            found += [(path.stat(), path)] if _OURS.fullmatch(path.name) else []
    return found


def _evict(folder: Path, room: int) -> None:
    for status, path in sorted(_entries(folder), key=lambda entry: -entry[0].st_mtime_ns):
        room -= status.st_size
        if room < 0:
            path.unlink(missing_ok=True)


# ---- The compiler's own records, which hold only for the code that made them ----


def recall(key: object) -> Any:
    text = load((_compiler(), key)) if keeps_plans else None
    with suppress(DefinitionError):
        return text and value_from_text(text)
    return None


def keep(key: object, value: Any) -> None:
    if keeps_plans:
        store((_compiler(), key), value_to_text(value))


@functools.cache
def _compiler() -> bytes:
    package, digest = Path(__file__).parents[1], hashlib.sha256()
    for part in _COMPILER:
        for folder, _, names in sorted(os.walk(package / part)):
            for name in sorted(name for name in names if name.endswith((".py", ".cuh"))):
                with open(os.path.join(folder, name), "rb") as file:
                    digest.update(file.read())
    return digest.digest()
