"""Sections for what `compare` found: each pair in full, and a summary that is short enough for a comment."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from gpubench.analysis.alignment import Variant
from gpubench.analysis.compare.sides import Compared
from gpubench.analysis.compare.verdicts import MOST_REPEATS, Comparison, PairedAucs
from gpubench.analysis.history.differences import Difference
from gpubench.analysis.rates import Estimate
from gpubench.report import style
from gpubench.report.sections.history import differences_section
from gpubench.report.sections.outline import ReportPart
from gpubench.report.style import MISSING, Alert, Section, capped, counted, pairs, rate_text, score, shortened
from gpubench.scoring.classification.paired import AucChange

_MOST_EXPLAINED = 10  # pairs, in a summary
_MOST_DIGITS = 9
_WORST_FIRST = ("failed", "slower", "inconclusive", "faster", "same", "no-rate")
SCOPE = "It covers the choice of test examples, not the seed: training again would give other weights."
_AUC_HEADERS = ("class", "A", "change", "95% interval", "p", "verdict")


def caveats(found: Compared) -> list[str]:
    """Return what was left out or pooled, and each unproven drop, for when the tables are not shown."""
    return [
        *(f"{pair.b.label}: {caveat}" for pair in found.comparisons for caveat in pair.caveats),
        *(f"{section.title}: {label}" for section in _unmatched(found) for label in section.notes),
        *(f"Undecided: {drop}" for drop in found.drops),
    ]


def _unmatched(found: Compared) -> Iterator[Section]:
    for name, alone in (("A", found.only_a), ("B", found.only_b)):
        if alone:
            yield Section(f"In {name}, with no single match", notes=[variant.label for variant in alone])


def _interval(estimate: Estimate, digits: int, sign: str = "") -> str:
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
        f"change {_interval(item.change, 4, '+')}"
        for item in pair.quality
    )
    return {
        "Verdict": _verdict(pair, threshold),
        "B/A": _interval(pair.ratio, 3) if pair.ratio else None,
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


def _shared_sections(found: Compared, common: Sequence[Difference]) -> Iterator[Section]:
    """Yield what concerns no one pair: the differences that all have, such as the machine, and what has no partner."""
    compared = found.comparisons
    notes = list(dict.fromkeys(note for pair in compared for note in _assumptions(pair)))
    if not any(pair.differences or pair.caveats for pair in compared):
        notes.append("Settings, versions and hardware are the same.")
    if notes:
        yield Section("", notes=notes)
    if common:
        title = "What differs" if len(compared) == 1 else "What differs in every pair"
        yield differences_section(title, common, "A", "B")
    yield from _unmatched(found)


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
    """Return the report. A terminal has each pair in full, Markdown a row for each, and HTML both. Worst is first."""
    compared = sorted(found.comparisons, key=lambda pair: _WORST_FIRST.index(pair.verdict))
    common = [item for item in compared[0].differences if all(item in pair.differences for pair in compared)]
    figures = {pair: _figures(pair, found.thresholds.rate) for pair in compared}
    table = style.table("", [{"Workload": _title(pair), **figures[pair]} for pair in compared], range(6))
    if format_ == "markdown":
        explained = [details for pair in compared if (details := _details(pair, {}, common))]
        notes = [f"Skipped: {message}" for message in found.skipped]
        if len(explained) > _MOST_EXPLAINED:
            notes.insert(0, f"{_MOST_EXPLAINED} of {len(explained)} pairs are explained; --format html has them all.")
        details = [section for sections in explained[:_MOST_EXPLAINED] for section in sections]
        sections = list(map(shortened, [replace(table, notes=notes), *details, *_shared_sections(found, common)]))
    else:
        details = [section for pair in compared for section in _details(pair, figures[pair], common)]
        sections = [*([table] if format_ == "html" else []), *details, *_shared_sections(found, common)]
    failures = [f"Fails: {line}" for line in found.worse]
    failures += [f"Fails --strict: {line}" for line in found.strict_failures if line not in found.worse]
    lines = found.doubts if found.outcome == "undecided" else failures
    shown = lines if format_ == "html" else capped(lines)
    problems = [Alert("error" if failures else "warning", line) for line in shown]
    subtitle = (
        f"B against the baseline A. A change counts from {found.thresholds.rate * 100:g}% in throughput, "
        f"and from {found.thresholds.quality * 100:g}% in quality, overall or in one class."
    )
    return ReportPart(title=headline(found), subtitle=subtitle, is_verdict=True, problems=problems, sections=sections)


def _auc_row(name: str, auc: AucChange) -> tuple[str, ...]:
    change = MISSING if auc.change is None else f"{auc.change:+.4f}"
    interval = MISSING if auc.low is None else f"{auc.low:+.4f} to {auc.high:+.4f}"
    p = MISSING if auc.p_adjusted is None else "<0.001" if auc.p_adjusted < 0.001 else f"{auc.p_adjusted:.3f}"
    return name, score(auc.a), change, interval, p, auc.verdict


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
    return Section("AUC of B less AUC of A", rows, _AUC_HEADERS, (0, 5), notes)
