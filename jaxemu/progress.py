"""The one progress bar."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress(label: str, total: int, show: bool = True) -> Iterator[Callable[[int], None]]:
    """Yield `advance(steps)`, which moves a bar on standard error if that is a terminal."""
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(
        console=console,
        transient=True,
        disable=not (show and console.is_terminal and not console.is_jupyter),
    ) as bar:
        task = bar.add_task(escape(label), total=total)
        yield lambda steps: bar.advance(task, steps)
