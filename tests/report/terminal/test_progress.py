import pytest

from gpubench.protocol import Phase, Ready, Record, Recorded, Stepped
from gpubench.report.terminal.progress import ProgressDisplay
from gpubench.result import Block, ModelInfo
from tests.report.stored import trained_result, words

CYCLES = trained_result().validation


@pytest.fixture(autouse=True)
def no_forced_terminal(monkeypatch):
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def terminal(monkeypatch):
    for name, value in {"FORCE_COLOR": "1", "NO_COLOR": "1", "TERM": "xterm", "COLUMNS": "80"}.items():
        monkeypatch.setenv(name, value)


def stepped(second, total, timed=True, examples=200):
    block = Block(first_step=second, steps=1, examples=examples, seconds=1.0, loss=0.5)
    return Stepped(block, timed, ended_at=second, fraction=second / total)


def play(events, quiet=False):
    """Each event comes a second after the one before."""
    now = [0.0]
    with ProgressDisplay("[b]cnn", quiet, clock=lambda: now[0]) as display:
        for event in events:
            now[0] += 1
            display.on_event(event)


def test_without_a_terminal_lines_are_plain_and_leave_warm_up_out_of_the_rate(capsys):
    play(
        [
            Phase("Warming up"),
            stepped(1, 40, timed=False, examples=1),
            *(stepped(s, 40) for s in range(2, 15)),
        ]
    )
    out, err = capsys.readouterr()
    assert out == ""
    assert err.splitlines() == [
        "[[b]cnn] Warming up",
        "[[b]cnn] Warm-up: 2%, loss 0.5000",
        "[[b]cnn] Training: 5%, 200 examples/s, loss 0.5000",
        "[[b]cnn] Training: 30%, 200 examples/s, loss 0.5000, 28 s left",
    ]


def test_an_hour_of_short_epochs_makes_a_short_log(capsys):
    play(event for s in range(1800) for event in (stepped(s, 1800), Phase("Validating")))
    assert 10 < len(capsys.readouterr().err.splitlines()) < 60


def test_only_new_validation_cycles_are_shown(capsys):
    resumed, next_one = Recorded(Record(validation=CYCLES[:1])), Recorded(Record(validation=CYCLES[:2]))
    play([resumed, stepped(1, 9), resumed, next_one, next_one])
    _, *lines = capsys.readouterr().err.splitlines()
    assert lines == ["[[b]cnn] Validation: epoch 2, loss 0.5500, accuracy 0.8000, mean AUC 0.9400"]


def test_validation_is_still_shown_once_the_list_of_cycles_stops_growing(capsys):
    full, next_one = Recorded(Record(validation=CYCLES[:1])), Recorded(Record(validation=CYCLES[1:2]))
    play([full, stepped(1, 9), next_one])
    assert "Validation: epoch 2" in capsys.readouterr().err


def test_quiet_prints_nothing_but_the_summary_that_was_asked_for(capsys):
    ready = Ready(ModelInfo(name="cnn", input_shape=[8, 8, 1], parameters=1), {}, summary="the layers")
    play([Phase("Building"), ready, *(stepped(s, 40) for s in range(40))], quiet=True)
    assert capsys.readouterr() == ("", "the layers\n")


def test_a_terminal_gets_a_bar_and_its_cursor_back(capsys, terminal):
    play(stepped(s, 40) for s in range(1, 21))
    out, err = capsys.readouterr()
    assert out == ""
    assert "━" in err
    assert "50%, 200 examples/s, loss 0.5000, 20 s left" in err
    assert "\x1b[?25h" in err


def test_the_runs_bar_stays_beside_that_of_the_scoring(capsys, terminal):
    play([*(stepped(s, 40) for s in range(1, 31)), Phase("Scoring", done=1, total=4)])
    training, scoring = capsys.readouterr().err.rpartition("[b]cnn")[2].splitlines()[1:3]
    assert (training.count("━"), scoring.count("━")) == (12, 4)
    assert "200 examples/s, loss 0.5000, 10 s left" in training
    assert "Scoring: 1 of 4" in scoring


def test_nothing_shows_on_a_terminal_when_quiet_or_idle(capsys, terminal):
    with ProgressDisplay("Data", quiet=True) as display:
        display.on_files("Packing", 1, 2, "images")
        display.on_files("Waiting", 0, None, "")
    with ProgressDisplay("Data", quiet=False):
        pass
    assert capsys.readouterr() == ("", "")


def test_a_log_gets_occasional_lines_on_files_and_each_notice_once(capsys):
    now = [0]
    with ProgressDisplay("Data", quiet=False, clock=lambda: now[0]) as display:
        for _ in range(2):
            now[0] += 20
            display.on_files("Waiting", 0, None, "")
        for done in range(1, 6):
            now[0] += 4
            display.on_files("Packing [red]x", done * 1000, 5000, "images")
    assert capsys.readouterr().err.splitlines() == [
        "Waiting",
        "[Data] Packing [red]x: 1,000 of 5,000 images",
        "[Data] Packing [red]x: 4,000 of 5,000 images, 4 s left",
    ]


def test_a_terminal_shows_each_file_task(capsys, terminal):
    with ProgressDisplay("Data", quiet=False) as display:
        display.on_files("Downloading a", 10**6, 4 * 10**6, "bytes")
        display.on_files("Packing [red]b", 3, None, "images")
    out, err = capsys.readouterr()
    assert out == ""
    assert all(text in err for text in ("\x1b[", "1.0 MB of 4.0 MB", "Packing [red]b", "3 images"))


def test_a_long_name_leaves_room_for_the_bar_and_the_figures(capsys, terminal):
    with ProgressDisplay("Data", quiet=False) as display:
        display.on_files("Downloading " + "x" * 60, 120 * 10**6, 290 * 10**6, "bytes")
    err = words(capsys.readouterr().err)
    assert all(text in err for text in ("Downloading", "x" * 60, "━━━", "120.0 MB of 290.0 MB"))
