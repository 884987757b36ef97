"""Write files atomically, so that a failed write leaves the existing file intact."""

import os
import secrets
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def create_temporary_sibling(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a new, empty file with the directory and the suffix of `path`, and remove it afterwards.

    `tempfile` is not used: it creates owner-only files, and on Windows it retries indefinitely in a read-only
    directory.
    """
    temporary_path = Path(path).resolve().with_name(f".writing-{secrets.token_hex(8)}{Path(path).suffix}")
    try:
        temporary_path.open("xb").close()
    except (FileNotFoundError, NotADirectoryError) as error:
        raise FileNotFoundError(f"Cannot write {path}: its directory does not exist.") from error
    except OSError as error:
        raise type(error)(f"Cannot write {path}: {error.strerror}.") from error
    try:
        yield temporary_path
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def write_atomically(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path with the same suffix, and rename it to `path` if the block succeeds."""
    target = Path(path).resolve()
    with create_temporary_sibling(path) as temporary_path:
        if target.exists():  # keep the target's permissions during the write
            temporary_path.chmod(target.stat().st_mode | stat.S_IRUSR | stat.S_IWUSR)
        try:
            yield temporary_path
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, temporary_path)
            temporary_path.replace(target)
        except OSError as error:
            if error.errno and error.filename in (None, str(temporary_path)):  # ENOSPC has no filename
                raise type(error)(error.errno, error.strerror, str(path)) from error
            raise
