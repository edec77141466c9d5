"""Time whole commands, and print Markdown tables.

A child's peak memory starts from its parent's, so nothing heavy is imported here.
"""

import os
import select
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

ROOT = Path(__file__).parent.parent
Command = Sequence[str | Path]


class Cost(NamedTuple):
    seconds: float
    megabytes: float

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.megabytes:,.0f} MB"


def tool(name: str) -> Path:
    return Path(sys.executable).with_name(name)


def model(name: str) -> Path:
    """A model of `benchmarks.models`, made in a process of its own."""
    output = subprocess.check_output([sys.executable, "-m", "benchmarks.models", name], cwd=ROOT, text=True)
    return Path(output.splitlines()[-1])


def cost(*commands: Command) -> Cost:
    """The time that commands take one after another, and the most memory that any of them needs."""
    start = time.perf_counter()
    peak = max(map(_peak_bytes, commands))
    return Cost(time.perf_counter() - start, peak / 1e6)


def _peak_bytes(command: Command) -> int:
    """The system keeps the peak of one process. That of a process and its workers has to be watched."""
    process = subprocess.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL)
    ended, peak = os.pidfd_open(process.pid), 0
    while not select.select([ended], [], [], 0.02)[0]:
        with suppress(OSError):
            peak = max(peak, _resident_bytes(process.pid))
    os.close(ended)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise subprocess.CalledProcessError(status, command)
    return max(peak, usage.ru_maxrss * 1024)


def _resident_bytes(pid: int) -> int:
    own = int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return own + sum(_resident_bytes(int(each)) for each in children)


def contest(jobs: Sequence[Sequence[Command]], reset: Callable[[], None], rounds: int = 5) -> list[Cost]:
    """Each job's median cost. Jobs take turns, after a round that warms the page cache."""
    costs: list[list[Cost]] = [[] for _ in jobs]
    for _ in range(rounds + 1):
        for job, so_far in zip(jobs, costs, strict=True):
            reset()
            so_far.append(cost(*job))
    return [Cost(*map(statistics.median, zip(*each[1:], strict=True))) for each in costs]


def empty(folder: Path) -> None:
    """What one job wrote must not be flushed in the time of the next."""
    for each in folder.iterdir():
        each.unlink()
    os.sync()


def header(*titles: str) -> None:
    print()
    row(*titles)
    row(*["---"] * len(titles))


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)
