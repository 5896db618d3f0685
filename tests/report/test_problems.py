import dataclasses

from gpubench.report.html.page import html_page
from gpubench.report.sections.outline import outline
from gpubench.report.style import Alert
from gpubench.result import Notice
from tests.nights import FAILED, night


def test_errors_come_before_warnings():
    runs = [night(0, warnings=[Notice("paused", "It paused.")]), night(0, minute=1, **FAILED)]
    [part] = outline(runs, [], as_history=False, in_full=False)
    assert part.first_problems() == [
        Alert("error", "Error in run 2: The worker died."),
        Alert("warning", "Warning in run 1: It paused."),
    ]


def test_severity_sets_the_colour_whatever_the_wording():
    [part] = outline([night(0)], [], as_history=False, in_full=False)
    problems = [Alert("error", "It broke."), Alert("warning", "Error bars are wide.")]
    page = html_page([dataclasses.replace(part, problems=problems)])
    assert '<p class="trouble error">It broke.</p>' in page
    assert '<p class="trouble">Error bars are wide.</p>' in page
