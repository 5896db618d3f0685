"""Sections for what `compare` found: each pair in full, and a summary that is short enough for a comment."""

from collections import Counter
from collections.abc import Iterator, Sequence

from gpubench.analysis.alignment import Variant
from gpubench.analysis.compare.sides import Compared
from gpubench.analysis.compare.verdicts import MOST_REPEATS, Comparison, PairedAucs
from gpubench.analysis.history.differences import Difference
from gpubench.analysis.rates import Estimate
from gpubench.report import style
from gpubench.report.sections.history import differences_section
from gpubench.report.style import MISSING, Alert, ReportPart, Section, counted, pairs, rate_text, score
from gpubench.scoring.classification.paired import AucChange

_MOST_DIGITS = 9
_WORST_FIRST = ("failed", "slower", "inconclusive", "faster", "same", "no-rate")
SCOPE = "It covers the choice of test examples, not the seed: training again would give other weights."


def caveats(found: Compared) -> list[str]:
    """Return what was left out or pooled, and each unproven drop, for when the tables are not shown."""
    return [
        *(f"{pair.b.label}: {caveat}" for pair in found.comparisons for caveat in pair.caveats),
        *(f"{side}, with no single match: {label}" for side, label in _unmatched(found)),
        *(f"Undecided: {drop}" for drop in found.drops),
    ]


def _unmatched(found: Compared) -> list[tuple[str, str]]:
    sides = {"In A": found.only_a, "In B": found.only_b}
    return [(side, variant.label) for side, alone in sides.items() for variant in alone]


def _with_interval(estimate: Estimate, digits: int, sign: str = "") -> str:
    """Format a value and its interval, with more digits if the two ends would look the same."""
    value, low, high = estimate.value, estimate.low, estimate.high
    if low is None or high is None:
        return f"{value:{sign}.{digits}f} (no interval)"
    while digits < _MOST_DIGITS and round(low, digits) == round(high, digits):
        digits += 1
    form = f"{sign}.{digits}f"
    return f"{value:{form}} (95%: {low:{form}} to {high:{form}})"


def _rate(rate: Estimate | None, side: Variant, unit: str) -> str:
    return f"{rate_text(rate.value, side.sequence_length)}, from {counted(rate.count, unit)}" if rate else MISSING


def _verdict(pair: Comparison, threshold: float) -> str:
    if pair.verdict == "same":
        return f"same (within {threshold * 100:g}%)"
    if pair.verdict == "failed":
        return "failed: a side has no successful run"
    if pair.ratio is None:
        return "no throughput to compare"
    if pair.verdict != "inconclusive":
        return f"{pair.verdict} by {abs(pair.ratio.value - 1):.1%}"
    needed = pair.repeats_needed
    if needed is None:
        return f"inconclusive: too near the threshold for even {MOST_REPEATS:,} repeats to settle"
    if pair.ratio.low is None:
        return f"inconclusive: one process a side shows no noise; run both with --repeats {needed} or more"
    more = f"{needed} groups (separate invocations)" if pair.unit == "group" else f"--repeats {needed}"
    return f"inconclusive: {more} on each side should settle it"


def _title(pair: Comparison) -> str:
    return pair.a.label if pair.a.label == pair.b.label else f"A: {pair.a.label}\nB: {pair.b.label}"


def _figures(pair: Comparison, threshold: float) -> dict[str, str | None]:
    """Return a pair's verdict and figures: its row of the summary, and the lines under its title."""
    quality = (
        f"{item.verdict}{' over seeds' if pair.paired else ''}: {score(item.a)} to {score(item.b)}, {item.scoring}\n"
        f"change {_with_interval(item.change, 4, '+')}"
        for item in pair.quality
    )
    return {
        "Verdict": _verdict(pair, threshold),
        "B/A": _with_interval(pair.ratio, 3) if pair.ratio else None,
        "A": _rate(pair.a_rate, pair.a, pair.unit),
        "B": _rate(pair.b_rate, pair.b, pair.unit),
        "Quality": "\n".join(quality) or None,
    }


def _assumptions(pair: Comparison) -> Iterator[str]:
    """Yield what the pair's intervals leave out or assume."""
    if pair.a_rate and pair.b_rate and pair.ratio and pair.ratio.low is not None:
        if pair.unit == "process":
            yield "An interval between processes leaves out day-to-day noise."
        if min(pair.a_rate.count, pair.b_rate.count) == 1:
            yield f"A side with one {pair.unit} is taken to be as noisy as the other."
    if any(item.change.count == 2 for item in pair.quality):
        more = "score a file for each seed" if pair.b.runs[0].mode == "score" else "--repeats gives each run its own"
        yield f"One seed a side shows no noise, so only a very large change in quality counts; {more}."


def _details(pair: Comparison, figures: dict[str, str | None], common: Sequence[Difference]) -> list[Section]:
    """Return a pair's `figures` and notes, its paired test, and the differences that not every pair has."""
    sections = [pairs(_title(pair), figures, [*filter(None, [pair.cause]), *pair.notes])]
    if pair.paired:
        sections.append(_paired_section(pair.paired))
    if own := [item for item in pair.differences if item not in common]:
        sections.append(differences_section("", own, "A", "B"))
    return sections if figures or sections[0].notes or len(sections) > 1 else []


def _shared_sections(found: Compared, common: Sequence[Difference]) -> list[Section]:
    """Return what concerns no one pair: the differences that all have, such as the machine, and what has no partner."""
    compared = found.comparisons
    notes = list(dict.fromkeys(note for pair in compared for note in _assumptions(pair)))
    if not any(pair.differences or pair.caveats for pair in compared):
        notes.append("Settings, versions and hardware are the same.")
    title = "What differs" if len(compared) == 1 else "What differs in every pair"
    unmatched = Section("With no single match", _unmatched(found))
    sections = [Section("", notes=notes), differences_section(title, common, "A", "B"), unmatched]
    return [section for section in sections if section.rows or section.notes]


def _rates_in_brief(compared: Sequence[Comparison]) -> str:
    only = compared[0] if len(compared) == 1 else None
    if only and only.paired and only.verdict == "no-rate":
        return "the mean AUC " + (f"changed by {change:+.4f}" if (change := only.paired.mean.change) else "is the same")
    if only and only.verdict in ("slower", "faster"):
        return f"B is {_verdict(only, 0)}"
    counts = Counter(pair.verdict for pair in compared)
    return ", ".join(f"{counts[verdict]} {verdict}" for verdict in _WORST_FIRST if verdict in counts)


def headline(found: Compared) -> str:
    """Return the outcome, then what decided it: the rates, unless it was something else."""
    rates, verdicts = _rates_in_brief(found.comparisons), {pair.verdict for pair in found.comparisons}
    if found.worse:
        return "Failed: quality is worse in B" + (f"; {rates}" if verdicts & {"failed", "slower"} else "")
    if found.outcome == "undecided" and "inconclusive" not in verdicts:
        return f"Undecided: {rates}, with {counted(len(found.doubts), 'open question')}"
    return f"{found.outcome.capitalize()}{' --strict' if found.strict_failures else ''}: {rates}"


def comparison_part(found: Compared, format_: str) -> ReportPart:
    """Return the report. The worst pair is first. A terminal is too narrow for a row of figures, so it lists them."""
    compared = sorted(found.comparisons, key=lambda pair: _WORST_FIRST.index(pair.verdict))
    common = [item for item in compared[0].differences if all(item in pair.differences for pair in compared)]
    figures = {pair: _figures(pair, found.thresholds.rate) for pair in compared}
    shared = _shared_sections(found, common)
    if format_ == "table":
        sections = [*(section for pair in compared for section in _details(pair, figures[pair], common)), *shared]
    else:
        table = style.table("", [{"Workload": _title(pair), **figures[pair]} for pair in compared])
        sections = [table, *shared, *(section for pair in compared for section in _details(pair, {}, common))]
    failures = [f"Fails: {line}" for line in found.worse]
    failures += [f"Fails --strict: {line}" for line in found.strict_failures if line not in found.worse]
    lines = found.doubts if found.outcome == "undecided" else failures
    problems = [Alert("error" if failures else "warning", line) for line in lines]
    subtitle = (
        f"B against the baseline A. A change counts from {found.thresholds.rate * 100:g}% in throughput, "
        f"and from {found.thresholds.quality * 100:g}% in quality, overall or in one class."
    )
    return ReportPart(title=headline(found), subtitle=subtitle, is_verdict=True, problems=problems, sections=sections)


def _auc_row(name: str, auc: AucChange) -> tuple[str, ...]:
    change = MISSING if auc.change is None else f"{auc.change:+.4f}"
    p = MISSING if auc.p_adjusted is None else "<0.001" if auc.p_adjusted < 0.001 else f"{auc.p_adjusted:.3f}"
    return name, score(auc.a), change, style.span(auc.low, auc.high, "{:+.4f}".format), p, auc.verdict


def _paired_section(paired: PairedAucs) -> Section:
    """Return the mean and every class. Those that differ come first, so that a shortened table has them."""
    classes = sorted(paired.classes.items(), key=lambda item: item[1].verdict not in ("better", "worse"))
    tested = sum(auc.p is not None for auc in paired.classes.values())
    sample = counted(paired.examples, "example")
    if paired.groups is not None:
        sample += f", with each of the {paired.groups:,} patients (or groups) as one observation"
    notes = [f"A paired test on the same {sample}. {SCOPE}"]
    if tested:
        notes.append(f"Each class's p allows for testing {counted(tested, 'class')} (Holm); its interval does not.")
    if max(len(paired.a_runs), len(paired.b_runs)) > 1:
        notes.append(f"AUCs are means over {counted(len(paired.a_runs), 'run')} of A and {len(paired.b_runs)} of B.")
    if untested := len(paired.classes) - tested:
        notes.append(f"Untested, for too few positives or negatives to show a spread: {counted(untested, 'class')}.")
    rows = [_auc_row(name, auc) for name, auc in [("mean", paired.mean), *classes]]
    return Section("AUC of B less AUC of A", rows, ("Class", "A", "Change", "95% interval", "p", "Verdict"), notes)
