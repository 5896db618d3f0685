"""Format a report as GitHub's Markdown, for a pull request or a job summary."""

import html
import re
from collections.abc import Iterator, Sequence

from gpubench.report.style import ReportPart, Section, first, printable, shortened

# What to escape: emphasis, code, links, tables, maths, mentions, emoji codes and bare addresses.
_MARKUP = re.compile(r"[\\`*_\[\]|~$#@]|:(?=[^\s\d])|(?<=www)\.")


def markdown(parts: Sequence[ReportPart], skipped: Sequence[str]) -> str:
    """Return the text. It names the unreadable files in `skipped`, because its readers do not see stderr."""
    files, more = first([f"Skipped: {message}" for message in skipped], "unreadable files")
    paragraphs = [paragraph for part in parts for paragraph in _paragraphs(part)]
    return "\n\n".join([*paragraphs, *map(_text, files + more)]) + "\n"


def _text(text: str) -> str:
    escaped = _MARKUP.sub(lambda match: "\\" + match.group(), printable(text))
    return html.escape(escaped, quote=False).replace("\n", "<br>")


def _paragraphs(part: ReportPart) -> Iterator[str]:
    yield f"## {_text(part.title)}"
    yield _text(part.subtitle)
    yield from (f"> {_text(problem.text)}" for problem in part.first_problems())
    sections = part.sections
    if part.is_verdict:  # GitHub refuses a comment past 65,536 characters
        shown, more = first(sections, "sections")
        sections = [*map(shortened, shown), Section("", notes=more)]
    for section in sections:
        if section.title:
            yield f"### {_text(section.title)}"
        if section.rows:
            yield _table(section)
        yield from map(_text, section.notes)


def _table(section: Section) -> str:
    rule = ["--:" if numeric else ":--" for numeric in section.numeric]
    lines = [map(_text, section.headers or ("", "")), rule, *(map(_text, row) for row in section.rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
