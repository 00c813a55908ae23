"""Shows a model being fetched and loaded: a bar on a terminal, and a few lines in a log."""

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress

from paceline.host import format_size

_TITLES = {"downloading": "Downloading weights", "loading": "Loading weights"}


class LoadProgress(Progress):
    def __init__(self) -> None:
        console = Console(stderr=True)
        columns = "{task.description}", BarColumn(), DownloadColumn(binary_units=True)
        super().__init__(*columns, console=console, transient=True, disable=not console.is_terminal)
        self._task, self._quarters = self.add_task("Starting", total=None), dict[str, int]()

    def show(self, phase: str, done: int, total: int) -> None:
        if not total:
            return
        self.update(self._task, description=_TITLES[phase], completed=done, total=total)
        if self.disable and 4 * done // total > self._quarters.get(phase, 0):
            self._quarters[phase] = 4 * done // total
            line = f"{_TITLES[phase]}: {format_size(done)} of {format_size(total)}"
            self.console.out(line, highlight=False)
