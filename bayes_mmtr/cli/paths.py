"""Validate an output path before the computation starts, and back up the file that it would replace."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from bayes_mmtr.data.atomic import create_temporary_sibling


def validate_output_path(path: Path, suffixes: Sequence[str], *inputs: Path | None) -> None:
    if path.is_dir():
        raise ValueError(f"Cannot write {path}: it is a directory. Specify a file.")
    if path.exists() and any(source and path.samefile(source) for source in inputs):
        raise ValueError(f"Cannot write {path}: it is one of the inputs. Choose another name with -o.")
    if path.suffix.lower() not in suffixes:
        raise ValueError(f"Cannot write {path}: its name must end in {' or '.join(suffixes)}.")
    with create_temporary_sibling(path):
        pass


@contextmanager
def keep_backup(path: Path) -> Iterator[None]:
    """Rename an existing `path` to the first unused backup name, and restore it if the block does not replace it."""
    if not path.exists():
        yield
        return
    candidates = (path.with_stem(f"{path.stem}-backup-{number}") for number in count(1))
    backup = path.rename(next(candidate for candidate in candidates if not candidate.exists()))
    try:
        yield
    except BaseException:
        backup.replace(path)
        raise
    print(f"The previous {path} is kept as {backup}", file=sys.stderr)
