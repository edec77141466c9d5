"""Time whole commands, and print Markdown tables.

A child's peak memory starts from its parent's, so nothing heavy is imported here.
"""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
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
    start, peak = time.perf_counter(), 0
    for command in commands:
        process = subprocess.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise subprocess.CalledProcessError(status, command)
        peak = max(peak, usage.ru_maxrss)
    return Cost(time.perf_counter() - start, peak * 1024 / 1e6)


def contest(jobs: Sequence[Sequence[Command]], reset: Callable[[], None], rounds: int = 5) -> list[Cost]:
    """Each job's median cost. Jobs take turns, after a round that warms the page cache."""
    costs: list[list[Cost]] = [[] for _ in jobs]
    for _ in range(rounds + 1):
        for job, so_far in zip(jobs, costs, strict=True):
            reset()
            so_far.append(cost(*job))
    return [Cost(*map(statistics.median, zip(*each[1:], strict=True))) for each in costs]


def header(*titles: str) -> None:
    print()
    row(*titles)
    row(*["---"] * len(titles))


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)
