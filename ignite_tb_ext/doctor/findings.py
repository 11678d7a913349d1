"""A run's findings: each given once, with causes before their symptoms."""

from collections.abc import Iterable
from dataclasses import replace

from ignite_tb_ext.doctor.rule import Finding
from ignite_tb_ext.doctor.rules import CAUSES

_OF_VALIDATION = {"overfitting", "not_learning", "labels_unrelated"}
_OF_STANDSTILL = {"not_learning", "tiny_updates", "vanishing_gradients", "labels_unrelated"}
_SYMPTOMS = _OF_VALIDATION | _OF_STANDSTILL
_SYMPTOMS |= {"diverging", "loss_spike", "non_finite", "scale_collapse"}
_SYMPTOMS |= {"dead_units", "saturated_units", "critic_dominates", "mode_collapse"}

# By the code of a cause, those of the findings that it may bring about.
_EXPLAINS = {c.code: _OF_VALIDATION if c.code.startswith("validat") else _SYMPTOMS for c in CAUSES}
_EXPLAINS |= dict.fromkeys(("no_gradient", "not_in_optimizer"), _OF_STANDSTILL)
_EXPLAINS |= dict.fromkeys(("detached_loss", "gradients_lost"), _SYMPTOMS | {"no_gradient"})
_EXPLAINS |= dict.fromkeys(("softmax_axis", "wrong_setting"), _SYMPTOMS | {"no_gradient"})
_EXPLAINS |= {"identical_units": _SYMPTOMS | {"no_gradient"}, "not_learning": set()}
_EXPLAINS |= {"labels_unrelated": _SYMPTOMS - {"labels_unrelated", "non_finite"}}


def add_findings(known: list[Finding], found: Iterable[Finding]) -> list[Finding]:
    """Add those that are new. Returns the ones that are not harmless, causes first.

    In `known`, the earlier symptoms of a new cause lose their advice, and notes give way.
    """
    first = {(finding.code, finding.where, finding.harmless): finding for finding in known}
    for finding in found:
        first.setdefault((finding.code, finding.where, finding.harmless), finding)
    codes = [code for code, _, harmless in first if not harmless]
    new = causes_first([f for f in [*first.values()][len(known) :] if not _is_redundant(f, codes)])
    kept = (f for f in (*known, *new) if not (f.harmless and (f.code, f.where, False) in first))
    known[:] = [f if f.harmless else _deferring(f, codes) for f in kept]
    return [_deferring(finding, codes) for finding in new if not finding.harmless]


def causes_first(findings: list[Finding]) -> list[Finding]:
    codes = [finding.code for finding in findings]
    return sorted(
        findings, key=lambda f: (_cause_of(f, codes) is not None, f.code not in _EXPLAINS)
    )


def _cause_of(finding: Finding, codes: list[str]) -> str | None:
    return next((code for code in codes if finding.code in _EXPLAINS.get(code, ())), None)


def _is_redundant(finding: Finding, codes: list[str]) -> bool:
    """`not_learning` says no more than that something is wrong, which others say better."""
    if finding.code != "not_learning":
        return False
    others = _SYMPTOMS - {"not_learning", "overfitting", "loss_spike"}
    return _cause_of(finding, codes) is not None or not others.isdisjoint(codes)


def _deferring(finding: Finding, codes: list[str]) -> Finding:
    cause = _cause_of(finding, codes)
    if cause is None or not finding.advice:
        return finding
    evidence = finding.message.removesuffix(finding.advice)
    return replace(finding, message=f"{evidence}This may follow from {cause}: fix that.", advice="")
