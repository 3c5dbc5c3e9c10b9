"""The `[plugins]` table: which providers are offered, and which one a name means."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

KINDS = ("schedulers", "workspaces", "trackers", "components", "named_resources", "commands")


def normalize_distribution(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")


@dataclass(frozen=True)
class PluginPolicy:
    """Rules are distributions or `KIND:NAME`, where NAME may be a glob.

    `allow` has one list per file, and a provider must pass each: so a file can only narrow.
    A `KIND:NAME` rule says nothing of other kinds. Neither list applies to admission policies.
    `require` has the distributions without which nothing is submitted.
    """

    allow: Sequence[Sequence[str]] = ()
    block: Sequence[str] = ()
    pins: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    require: Sequence[str] = ()

    def offers(self, kind: str, names: Collection[str], distribution: str) -> bool:
        def matches(rule: str) -> bool:
            if ":" not in rule:
                return normalize_distribution(rule) == distribution
            pattern = rule.partition(":")[2].strip()
            return _covers(rule, kind) and any(fnmatchcase(name, pattern) for name in names)

        for rules in self.allow:
            relevant = [rule for rule in rules if _covers(rule, kind)]
            if (relevant or not rules) and not any(map(matches, relevant)):
                return False
        return not any(map(matches, self.block))

    def shuts_out(self, distribution: str) -> bool:
        """Whether nothing of the distribution can be offered, so that it need not be imported."""

        def named(rules: Sequence[str]) -> bool:
            return any(":" not in r and normalize_distribution(r) == distribution for r in rules)

        return named(self.block) or any(
            not named(rules) and not any(":" in rule for rule in rules) for rules in self.allow
        )

    def pinned(self, kind: str, name: str) -> str | None:
        distribution = self.pins.get(kind, {}).get(name)
        return distribution and normalize_distribution(distribution)


def _covers(rule: str, kind: str) -> bool:
    prefix, colon, _ = rule.partition(":")
    return not colon or prefix.strip().rstrip("s") == kind.rstrip("s")
