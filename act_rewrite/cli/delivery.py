"""Deliver a result: to the terminal, and to the files that were asked for."""

import os
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, Self

import click

from act_rewrite.errors import UsageError
from act_rewrite.files import check_destination, replacing
from act_rewrite.report.summary import summarise
from act_rewrite.result import Result

STDOUT = Path("-")

_FORMATS = ("json", "markdown", "html", "junit")  # each a module of `report` with a function `render`


@dataclass(frozen=True)
class Delivery:
    files: Mapping[str, Path]
    quiet: bool = False
    verbose: bool = False

    @classmethod
    def taken_from(cls, settings: dict[str, Any]) -> Self:
        files = {name: path for name in _FORMATS if (path := settings.pop(name, None))}
        return cls(files, settings.pop("quiet", False), settings.pop("verbose", False))

    def check(self, models: Iterable[Path], others: Iterable[Path] = ()) -> None:
        """Refuse, before any work, a report that could not be written or would overwrite something."""
        if not self.files:
            return
        from act_rewrite.model.reader import read_model

        taken = {os.path.realpath(each) for each in others}
        for name, path in self.files.items():
            if os.path.realpath(path) in taken:
                raise UsageError(f"--{name} {path} is already the path of another input, output or report.")
            taken.add(os.path.realpath(path))
            if path != STDOUT:
                check_destination(path, (file for each in models for file in read_model(each).files))

    def deliver(self, result: Result) -> None:
        summary = summarise(result, complete=self.verbose)
        try:
            for name, path in self.files.items():
                write_text(import_module(f"act_rewrite.report.{name}").render(result), path)
        finally:
            if self.quiet:
                for message in summary.failures:
                    click.echo(f"{summary.verdict}: {message}", err=True)
            else:
                from act_rewrite.report.terminal import console_for, print_summary

                print_summary(
                    summary, console_for(sys.stderr if STDOUT in self.files.values() else sys.stdout)
                )


def write_text(text: str, path: Path) -> None:
    if path == STDOUT:
        click.echo(text, nl=False)
        return
    with replacing(path) as file:
        file.write(text.encode())
