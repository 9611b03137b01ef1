"""The results as Markdown. Each row is printed as soon as it is measured."""

import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

COLUMNS = {"Work": 36, "qhost": 27, "Share of the limit": 18, "Peers, and qhost's speed over theirs": 62}


def line(*cells: str) -> str:
    padded = (cell.ljust(width) for cell, width in zip(cells, COLUMNS.values(), strict=True))
    return f"| {' | '.join(padded)} |"


HEADING = line(*COLUMNS) + "\n" + line(*("-" * width for width in COLUMNS.values()))


def milliseconds(seconds: float) -> str:
    return f"{1e3 * seconds:,.{3 if seconds < 0.01 else 1}f} ms"


def pace(seconds: float, tokens: int) -> str:
    return f"{milliseconds(seconds)}, {tokens / seconds:,.0f} tok/s"


def against(peer: str, figure: str, ratio: float) -> str:
    return f"{peer} {figure}: {ratio:.2f}x"


class Report:
    """One part's rows, and the notes that go under them."""

    def __init__(self) -> None:
        self.notes: list[str] = []
        self.complete = True
        self.start = time.perf_counter()

    def row(self, work: str, ours: str, share: str, *peers: str) -> None:
        print(line(work, ours, share, "; ".join(peers)), flush=True)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def fail(self, what: str) -> None:
        self.note(f"FAILED: {what}.")
        self.complete = False

    @contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        """A failure inside prints its traceback, and the rest goes on."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.fail(f"{what} ({type(error).__name__})")

    def finish(self) -> None:
        self.note(f"This part took {time.perf_counter() - self.start:.0f} s.")
        print("".join(f"\n- {note}" for note in self.notes), flush=True)
        sys.exit(0 if self.complete else 1)
