"""Shows weights being loaded: a bar on a terminal, and a few lines in a log."""

import logging

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress

from paceline.host import format_size


class LoadProgress(Progress):
    def __init__(self) -> None:
        console = Console(stderr=True)
        columns = "Loading weights", BarColumn(), DownloadColumn(binary_units=True)
        super().__init__(*columns, console=console, transient=True, disable=not console.is_terminal)
        self._task, self._done, self._quarters = self.add_task("", total=None), 0, 0

    def show(self, done: int, total: int) -> None:
        self._done = max(self._done, done)  # replicas that share the weights read almost none
        self.update(self._task, completed=self._done, total=total)
        if self.disable and 4 * done // total > self._quarters:
            self._quarters = 4 * done // total
            sizes = format_size(done), format_size(total)
            logging.getLogger("paceline").info("Loading weights: %s of %s", *sizes)
