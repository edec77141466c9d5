"""Spell a request as the options that give the same model without a search."""

from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import tomli_w

from act_rewrite.files import check_destination, replacing
from act_rewrite.options import Options
from act_rewrite.rewriter.request import Request


def label(request: Request, start: Request) -> str:
    """What the search added to the request that it started from."""
    parts = [f"{name}={form}" for name, form in request.forms.items() if name not in start.forms]
    mixed = Counter(form for site, form in request.site_forms.items() if site not in start.site_forms)
    parts += [f"{form} at {count} site{'s' * (count > 1)}" for form, count in mixed.items()]
    parts += ["fold-scales"] * (request.fold_scales > start.fold_scales) + ["fuse"] * request.fuse
    return ", ".join(parts)


def settings(request: Request, options: Options) -> dict[str, Any]:
    """The request as the keys of a configuration file."""
    chosen = {
        "set": dict(request.forms),
        "site": dict(request.site_forms),
        "portable": request.portable,
        "avoid": list(options.avoid),
        "fuse": request.fuse,
        "fold-scales": request.fold_scales,
    }
    if not any(chosen.values()):  # selecting nothing would mean --portable
        return {"set": {"gelu": "keep"}, "allow-missing": True}
    filters = {"only": list(request.only), "skip": list(request.skip), "allow-missing": options.allow_missing}
    return {key: value for key, value in (chosen | filters).items() if value}


def arguments(settings: Mapping[str, Any]) -> list[str]:
    words: list[str] = []
    for key, value in settings.items():
        values = [f"{name}={each}" for name, each in value.items()] if isinstance(value, dict) else value
        words += [f"--{key}"] if value is True else [word for each in values for word in (f"--{key}", each)]
    return words


def config_path(output: Path) -> Path:
    return output.with_name(f"{output.name}.toml")


def write_config(settings: Mapping[str, Any], path: Path, protected: Iterable[Path]) -> None:
    check_destination(path, protected)
    with replacing(path) as file:
        tomli_w.dump(settings, file)
