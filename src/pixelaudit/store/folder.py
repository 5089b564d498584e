"""Which folders a run may be written to, and by whom."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from pixelaudit.core.errors import InputError
from pixelaudit.core.files import DATABASE, refuse_used_folder


def holds_run(folder: Path) -> bool:
    return (folder / DATABASE).exists()


def require_room_for_run(folder: Path) -> None:
    """A new folder, an empty one, or a run that nobody is writing."""
    if not holds_run(folder):
        refuse_used_folder(folder)
        return
    with sole_writer(folder):
        pass


@contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """The system frees the lock when its holder ends, however that happens."""
    lock = FileLock(folder / ".run.lock", timeout=0.2)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise InputError(
            f"another process is writing the run in {folder}: wait for it, or choose another --out"
        ) from None
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from error
    try:
        yield
    finally:
        lock.release()
