"""Progress bars for work in threads."""

from threading import RLock

from tqdm import tqdm


class ProgressBar(tqdm):
    """A tqdm bar with a thread lock. tqdm's own lock holds a named semaphore, which an exit on Ctrl-C would leak."""


ProgressBar.set_lock(RLock())
