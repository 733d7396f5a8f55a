"""Progress bars, on stderr so that stdout contains only results."""

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn


def create_progress_bar(enabled: bool = True) -> Progress:
    """Create a progress display that is shown only on a terminal, and is erased when it stops."""
    console = Console(stderr=True)
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not (enabled and console.is_terminal),
    )
