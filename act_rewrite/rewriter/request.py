"""A selection with its names checked and resolved."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from act_rewrite.catalog import COMPOSITES, activation_named, form_named
from act_rewrite.errors import UsageError
from act_rewrite.expr.tree import bare
from act_rewrite.model.opsets import schema, standard_ops
from act_rewrite.names import fold, unknown
from act_rewrite.options import Selection
from act_rewrite.rewriter.carriers import CARRIERS
from act_rewrite.rewriter.find import Survey
from act_rewrite.rewriter.kernels import Kernels

EVERY_FOREIGN_OP = "contrib"

OpLister = Callable[[], set[str]]


@dataclass(frozen=True)
class Avoided:
    """Ops that the target lacks. A name without a domain means that op in every domain."""

    names: frozenset[str] = frozenset()

    def covers(self, op: str, is_foreign: bool) -> bool:
        spellings = {fold(op), fold(bare(op)), *([EVERY_FOREIGN_OP] if is_foreign else [])}
        return not self.names.isdisjoint(spellings)

    def among(self, ops: Iterable[str], opset: int) -> list[str]:
        return [op for op in ops if self.covers(op, not schema(op, opset))] if self.names else []


@dataclass(frozen=True, kw_only=True)
class Request:
    forms: Mapping[str, str]
    site_forms: Mapping[str, str]
    portable: bool = False
    avoided: Avoided = Avoided()
    fuse: bool = False
    kernels: Kernels = field(default_factory=Kernels)
    """What `fuse` may write."""
    fold_scales: bool = False
    searching: bool = False
    """Whether every activation is of interest, even one that is left as it is."""
    only: tuple[str, ...] = ()
    skip: tuple[str, ...] = ()

    def excludes(self, site_name: str) -> str | None:
        """Why the filters leave a site out, if they do."""
        if self.only and not any(matches(site_name, pattern) for pattern in self.only):
            return "left out by --only"
        return "left out by --skip" if any(matches(site_name, pattern) for pattern in self.skip) else None


def matches(name: str, pattern: str) -> bool:
    """A name always matches itself, even when it has brackets."""
    return name == pattern or fnmatchcase(name, pattern)


def resolve_forms(selection: Selection) -> dict[str, str]:
    """The form of each named activation. This needs no model, so a typo is reported first."""
    forms: dict[str, str] = {}
    typed = [*selection.forms.items(), *([] if selection.gelu is None else [("gelu", selection.gelu)])]
    for activation, form in ((activation_named(name), form) for name, form in typed):
        name = form_named(activation, form)
        if forms.setdefault(activation.name, name) != name:
            raise UsageError(f"{activation.name} is given two forms: {forms[activation.name]} and {name}.")
    return forms


def resolve(
    selection: Selection, survey: Survey, runtime_ops: OpLister, kernels: Kernels, *, searching: bool
) -> Request:
    """`runtime_ops` is slow, and is called only for an avoided op that nothing else knows."""
    forms, avoided = resolve_forms(selection), _avoided(selection.avoid, survey, runtime_ops)
    if selection.fuse and (selection.portable or EVERY_FOREIGN_OP in avoided.names):
        raise UsageError("--fuse writes contrib ops, so it cannot go with --portable or --avoid contrib.")

    sites = {site.name: site for site in survey.sites}
    for name in selection.site_forms.keys() - sites.keys():
        raise unknown(name, sites, "site")
    site_forms = {
        name: form_named(sites[name].activation, form) for name, form in selection.site_forms.items()
    }

    chose = searching or forms or site_forms or avoided.names or selection.fuse or selection.fold_scales
    return Request(
        forms=forms,
        site_forms=site_forms,
        portable=selection.portable or not chose,
        avoided=avoided,
        fuse=selection.fuse,
        kernels=kernels,
        fold_scales=selection.fold_scales,
        searching=searching,
        only=tuple(selection.only),
        skip=tuple(selection.skip),
    )


def _avoided(typed: Iterable[str], survey: Survey, runtime_ops: OpLister) -> Avoided:
    """A misspelt op would be avoided without effort, so a bare name must be one that somebody knows."""
    names = [
        name.strip().removeprefix("ai.onnx.") for each in typed for name in each.split(",") if name.strip()
    ]
    if not names:
        return Avoided()
    in_model = {node.op for scope in survey.scopes for node in scope.nodes}
    known = {EVERY_FOREIGN_OP, "Erfc", *standard_ops(), *COMPOSITES, *CARRIERS, *in_model}
    for name in names:
        if not _is_among(name, known):
            known |= runtime_ops()
            domain = name.rpartition(".")[0]
            if not _is_among(name, known) and domain in ("", "com.microsoft"):
                raise unknown(name, sorted(op if domain else bare(op) for op in known), "op")
    return Avoided(frozenset(map(fold, names)))


def _is_among(name: str, ops: set[str]) -> bool:
    return any(Avoided(frozenset({fold(name)})).covers(op, is_foreign=False) for op in ops)
