"""The files of `--json` and `--chart`.

Each is drafted as NAME.partial after every row, and takes its name only when the run has ended
well. So a run that stops keeps what it measured, and the figures of an earlier one too.
"""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from pathlib import Path

from fuser.benchmark.results import Figures
from fuser.errors import InputError


class Output:
    def __init__(self, path: Path, suffix: str, render: Callable[[Figures], str]) -> None:
        """Refuses a path now that would fail after minutes of measuring."""
        if path.suffix != suffix:
            raise InputError(f"Cannot write {path}: its name must end in {suffix}.")
        self.path, self.render = path.resolve(), render
        self.draft = self.path.with_name(f"{self.path.name}.partial")
        try:
            tempfile.TemporaryFile(dir=self.path.parent).close()
            for taken in (self.path, self.draft):
                if taken.exists() and not taken.is_file():
                    raise InputError(f"Cannot write {taken}: it is not a file. Choose another.")
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}. Choose another.") from error

    def update(self, figures: Figures) -> None:
        self.draft.write_text(self.render(figures), encoding="utf-8")

    def finish(self) -> None:
        self.draft.replace(self.path)
