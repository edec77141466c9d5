"""Which ops are to go, and which nodes may be touched. Both are known before any site is."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from act_rewrite.catalog import COMPOSITES
from act_rewrite.expr.tree import bare
from act_rewrite.lowerings import LOWERINGS
from act_rewrite.model.opsets import CONTRIB, schema, standard_ops
from act_rewrite.model.scope import Scope
from act_rewrite.names import fold, unknown

EVERY_FOREIGN_OP = "contrib"


@dataclass(frozen=True)
class Avoided:
    """Ops that the target lacks. A name without a domain means that op in every domain."""

    names: frozenset[str] = frozenset()

    def covers(self, op: str, is_foreign: bool) -> bool:
        spellings = {fold(op), fold(bare(op)), *([EVERY_FOREIGN_OP] if is_foreign else [])}
        return not self.names.isdisjoint(spellings)

    def among(self, ops: Iterable[str], opset: int) -> list[str]:
        return [op for op in ops if self.covers(op, not schema(op, opset))] if self.names else []


@dataclass(frozen=True)
class Filters:
    only: tuple[str, ...] = ()
    skip: tuple[str, ...] = ()

    def excludes(self, name: str) -> str | None:
        """Why they leave a site or a node out, if they do."""
        if self.only and not any(matches(name, pattern) for pattern in self.only):
            return "left out by --only"
        return "left out by --skip" if any(matches(name, pattern) for pattern in self.skip) else None


def matches(name: str, pattern: str) -> bool:
    """A name always matches itself, even when it has brackets."""
    return name == pattern or fnmatchcase(name, pattern)


def resolve_avoided(
    typed: Iterable[str], scopes: Sequence[Scope], runtime_ops: Callable[[], set[str]]
) -> Avoided:
    """A misspelt op would be avoided without effort, so a bare name must be one that somebody knows.

    `runtime_ops` is slow, and is called only for a name that nothing else knows.
    """
    names = [
        name.strip().removeprefix("ai.onnx.") for each in typed for name in each.split(",") if name.strip()
    ]
    if not names:
        return Avoided()
    in_model = {node.op for scope in scopes for node in scope.nodes}
    known = {EVERY_FOREIGN_OP, "Erfc", *standard_ops(), *COMPOSITES, *LOWERINGS, *in_model}
    for name in names:
        if not _is_among(name, known):
            known |= runtime_ops()
            domain = name.rpartition(".")[0]
            if not _is_among(name, known) and domain in ("", CONTRIB):
                raise unknown(name, sorted(op if domain else bare(op) for op in known), "op")
    return Avoided(frozenset(map(fold, names)))


def _is_among(name: str, ops: set[str]) -> bool:
    return any(Avoided(frozenset({fold(name)})).covers(op, is_foreign=False) for op in ops)
