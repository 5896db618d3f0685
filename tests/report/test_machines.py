import csv
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs

from gpubench.analysis.machines import MachineComparison
from gpubench.cli.commands.report import parse_prices
from gpubench.machine_info import Gpu, Machine, Resources
from gpubench.result import Devices, Failure, Notice, Target
from gpubench.storage.runs.results import save_result
from tests.made_up import WORKLOAD, made_up_result
from tests.report.stored import AWKWARD, language_result, words
from tests.report.test_report_command import Page, report

PRICES = ("--price", "alpha=3.6", "--price", "beta=18")


def run(host, rate, model="cnn", version="2.22.0", settings=None, **changes):
    fields = {"machine": Machine(host=host, versions={"tensorflow": version}), "workload": WORKLOAD | {"model": model}}
    result = made_up_result(rate, **fields | changes)
    return structs.replace(result, config=result.config | (settings or {}), requested=settings or {})


@pytest.fixture
def folder(tmp_path):
    """Store runs in a folder of this name, one a night."""

    def store(name, *results):
        for night, result in enumerate(results, 1):
            own = f"{name}-{night}"
            began = f"2020-01-{night:02}T02:00:00Z"
            save_result(
                structs.replace(result, id=own, group=own, started_at=began, run_dir=str(tmp_path / name / own))
            )
        return tmp_path / name

    return store


@pytest.fixture
def histories(folder):
    return folder("a", *[run("alpha", 1000)] * 3), folder("b", *[run("beta", 2500)] * 2)


def compared(*arguments):
    """Each run's `machine_comparison`, by id."""
    lines = map(json.loads, report(*arguments, "--json").stdout.splitlines())
    return {line["id"]: line["machine_comparison"] for line in lines}


def test_two_priced_histories_show_the_ratio_and_the_cost_of_a_million(histories):
    text = words(report(*histories, *PRICES).stdout)
    assert "1,000 (1x) 2,500 (2.5x)" in text
    assert "Score 1x 2.5x" in text
    assert "1.00 2.00" in text.partition("Cost of a million examples")[2]
    markdown = report(*histories, *PRICES, "--format", "markdown").stdout
    assert "| 1,000 (1x) | 2,500 (2.5x) |" in markdown
    assert "| 1.00 | 2.00 |" in markdown
    page = Page(*histories, *PRICES)
    assert {"2.5x", "1.00", "2.00"} <= set(page.text) & set(page.drawn)
    assert page.text.index("Score of beta") < page.text.index("Score of alpha")
    action = json.loads(report(*histories, "--format", "github-action-benchmark").stdout)[-1]
    assert (action["name"], action["value"]) == ("score of beta against alpha", 2.5)


def test_ratios_are_to_the_folder_that_is_named_first(histories):
    assert "2,500 (1x) 1,000 (0.4x)" in words(report(*histories[::-1]).stdout)


def test_json_and_csv_keep_a_line_for_each_run_and_add_the_figures(histories):
    alone = [json.loads(line) for one in histories for line in report(one, "--json").stdout.splitlines()]
    together = [json.loads(line) for line in report(*histories, *PRICES, "--json").stdout.splitlines()]
    figures = {line["id"]: line.pop("machine_comparison") for line in together}
    assert sorted(together, key=lambda line: line["id"]) == alone
    assert [figures["b-1"][key] for key in ("name", "ratio", "score", "cost_per_million")] == ["beta", 2.5, 2.5, 2.0]
    plain = report(histories[0], "--format", "csv").stdout.splitlines()[0]
    table = report(*histories, *PRICES, "--format", "csv").stdout
    assert table.startswith(plain + ",machine_name,")
    costs = [(row["host"], row["machine_cost_per_million"]) for row in csv.DictReader(io.StringIO(table))]
    assert sorted(costs) == [("alpha", "1.0")] * 3 + [("beta", "2.0")] * 2


def test_folders_from_one_machine_are_not_compared(folder):
    machine = Machine(host="alpha", gpus=[Gpu(uuid="GPU-1", name="T4")])
    folders = folder("a", run("alpha", 1000, machine=machine)), folder("b", run("alpha", 2000, machine=machine))
    assert "Machines compared" not in report(*folders).stdout
    assert "machine_comparison" not in report(*folders, "--json").stdout


@pytest.mark.parametrize("cards", [[], ["GPU-1", "GPU-2"]])
def test_machines_that_are_alike_in_name_and_hardware_are_not_pooled(folder, cards):
    machines = [Machine(host="ubuntu", gpus=[Gpu(uuid=one, name="T4") for one in cards[at : at + 1]]) for at in (0, 1)]
    a, b = (
        folder(name, *[run("", rate, machine=machine)] * 2)
        for name, rate, machine in zip("ab", (1000, 2500), machines, strict=True)
    )
    text = words(report(a, b).stdout)
    assert "2,500 (2.5x)" in text
    assert text.count("2 runs from") == 2 and "4 runs from" not in text
    entries = json.loads(report(a, b, "--format", "github-action-benchmark").stdout)
    assert len({one["name"]: one for one in entries}) == 3
    assert [one["value"] for one in entries] == [1000, 2500, 2.5]


def test_a_price_may_name_a_folder(folder, tmp_path, monkeypatch):
    folders = folder("a", run("vm", 1000)), folder("b", run("vm", 2500))
    monkeypatch.chdir(tmp_path)
    for named, prices in ((("a", "b"), ("a=3.6", "b/=18")), (folders, ("vm=18", "a=3.6"))):
        figures = compared(*named, *(word for price in prices for word in ("--price", price)))
        assert [one["cost_per_million"] for one in figures.values()] == [1, 2]
    namesake = folder("c", run("vm", 1)).rename(folders[0] / "b")
    monkeypatch.chdir(namesake)
    assert "several folders" in report(folders[1], namesake, "--price", "b=1", code=2).stderr


def test_machines_that_share_a_host_name_stay_apart(folder):
    cards = [run("ubuntu", rate, devices=Devices(kind="gpu", name=card)) for card, rate in (("T4", 100), ("L4", 300))]
    a, b = folder("a", cards[0]), folder("b", cards[1])
    assert [(one["name"], one["score"]) for one in compared(a, b).values()] == [
        (f"ubuntu ({a})", 1),
        (f"ubuntu ({b})", 3),
    ]
    swapped = compared(folder("c", *cards), "--price", "ubuntu=1", "--price", "ubuntu (L4)=2")
    assert [(one["name"], one["price"]) for one in swapped.values()] == [("ubuntu (T4)", 1), ("ubuntu (L4)", 2)]


def test_the_score_is_the_geometric_mean_over_shared_workloads_and_the_rest_are_named(folder):
    a = folder("a", run("alpha", 100), run("alpha", 10, "vit"), run("alpha", 5, "vgg"))
    b = folder("b", run("beta", 200), run("beta", 80, "vit"))
    assert compared(a, b)["b-1"]["score"] == pytest.approx(4)
    assert "Not in the score: synthetic vgg on mnist, batch 100, fp32. It is missing on beta." in words(
        report(a, b).stdout
    )


@pytest.mark.parametrize("change", [{"precision": "fp16"}, {"engine": "torch"}, {"fingerprint": "other"}])
def test_unlike_workloads_get_rows_of_their_own_and_no_score(folder, change):
    a, b = folder("a", run("alpha", 100)), folder("b", run("beta", 200, workload=WORKLOAD | change))
    first, second = compared(a, b).values()
    assert first["workload"] != second["workload"]
    assert (second["ratio"], second["score"]) == (None, None)
    assert "No score" in report(a, b).stdout


def test_one_machines_unlike_runs_are_never_averaged(folder):
    slow, two = {"input_delay": 0.5}, Devices(kind="cpu", name="Test CPU", replicas=2)
    a = folder("a", run("alpha", 100), run("alpha", 10, settings=slow), run("alpha", 150, devices=two))
    figures = compared(a, folder("b", run("beta", 200)))
    assert [one["rate"] for one in figures.values()] == [100, 200, 10, 150]
    assert figures["a-2"]["workload"].endswith("1 CPU, input_delay=0.5")
    assert figures["b-1"]["score"] == 2


def test_a_setting_that_was_asked_for_on_one_machine_is_named_and_kept_out_of_the_score(folder):
    eight = Devices(kind="gpu", name="H100", replicas=8)
    a = folder("a", run("alpha", 100), run("alpha", 100, "vit"))
    b = folder("b", run("beta", 700, devices=eight), run("beta", 10, "vit", settings={"input_delay": 0.5}))
    figures = compared(a, b)
    assert [(figures[own]["unlike"], figures[own]["in_score"]) for own in ("b-1", "b-2")] == [
        ("replicas=8", True),
        ("input_delay=0.5", False),
    ]
    assert figures["b-1"]["score"] == 7
    assert "replicas 1 8" in words(report(a, b).stdout)


def test_failed_runs_and_runs_on_older_software_are_left_out_and_counted(folder):
    failed = run("alpha", 1, status="failed", error=Failure("timeout", "Late."))
    a = folder("a", run("alpha", 50, version="2.20.0"), run("alpha", 100), run("alpha", 400), failed)
    b = folder("b", run("beta", 400, warnings=[Notice("busy-host", "Busy.")]))
    figures = compared(a, b)
    assert (figures["a-1"], figures["a-4"], figures["a-2"]["rate"]) == (None, None, pytest.approx(200))
    assert figures["b-1"]["ratio_low"] < 2 < figures["b-1"]["ratio_high"]
    text = words(report(a, b).stdout)
    assert text.count("are left out: 1.") == 2
    assert "beta: throughput comes from runs that warned of busy-host." in text


def test_a_setting_that_was_not_run_again_after_an_upgrade_keeps_its_row(folder):
    old, new = run("alpha", 100, version="2.20.0", settings={"xla": True}), run("alpha", 50, settings={"xla": False})
    figures = compared(folder("a", old, new), folder("b", run("beta", 400, settings={"xla": True})))
    assert (figures["a-1"]["rate"], figures["b-1"]["ratio"]) == pytest.approx((100, 4))


def test_a_resized_machine_is_compared_as_it_is_today(folder):
    sizes = [
        run("alpha", 50 * n, machine=Machine(host="alpha", cores=n), settings={"intra_op_threads": n}) for n in (2, 4)
    ]
    figures = compared(folder("a", *sizes), folder("b", run("beta", 400)))
    assert (figures["a-1"], figures["b-1"]["ratio"]) == (None, 2)


def test_a_language_model_is_priced_by_the_token_with_its_energy_and_its_target(folder):
    def trained(host, seconds):
        target = Target(metric="loss", value=2.0, reached=bool(seconds), steps=10, seconds=seconds)
        return language_result(machine=Machine(host=host), target=target, resources=Resources(examples_per_joule=2.0))

    arguments = folder("a", trained("alpha", 500.0)), folder("b", trained("beta", None)), *PRICES
    first, second = compared(*arguments).values()
    assert (first["unit"], first["rate"], first["joules_per_million"]) == ("tokens", 64_000, 7812.5)
    assert (first["cost_per_million"], first["cost_to_target"]) == pytest.approx((1 / 64, 0.5))
    assert second["cost_to_target"] is None
    text = words(report(*arguments).stdout)
    assert all(part in text for part in ("0.0156 0.0781", "8m 20s, costs 0.500", "not reached", "2.17 2.17"))


def test_a_run_on_several_hosts_costs_the_sum_of_their_prices(folder):
    both = folder("a", run("alpha", 1000, worker_machines=[Machine(host="alpha"), Machine(host="beta")]))
    assert compared(both, *PRICES)["a-1"]["cost_per_million"] == pytest.approx(6)
    assert compared(both, *PRICES[:2])["a-1"]["cost_per_million"] is None


@pytest.mark.parametrize(
    ("price", "message"),
    [
        ("alpah=3", "Did you mean 'alpha'?"),
        ("beta=2", "two prices"),
        *((text, "--price alpha=3.60") for text in ("alpha", "3", "alpha=3,6", "alpha=$3", "alpha=0", "alpha=nan")),
    ],
)
def test_a_price_that_cannot_be_used_is_refused(histories, price, message):
    outcome = report(*histories, "--price", "beta=18", "--price", price, code=2)
    assert message in words(outcome.stderr)
    assert outcome.stdout == ""


def test_many_machines_keep_their_names_as_text_and_their_numbers_whole(folder):
    folders = [folder(f"m{place}", run(host, 1000 * place)) for place, host in enumerate(AWKWARD, 1)]
    page = Page(*folders)
    assert set(AWKWARD) <= set(page.text) & set(page.drawn)
    assert "script" not in page.tags
    assert ",'=1+1," in report(*folders, "--format", "csv").stdout
    assert "5,000 (5x) 6,000 (6x)" in words(report(*folders).stdout)


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.from_regex(r"[a-z][a-z0-9.=-]*", fullmatch=True), st.floats(1e-6, 1e9))
def test_a_price_is_read_as_it_was_typed(host, price):
    assert parse_prices([f"{host}={price!r}"]) == {host: price}


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.lists(st.tuples(*[st.floats(0.1, 1e6)] * 2), min_size=1, max_size=4))
def test_swapping_two_machines_inverts_the_score(rates):
    alpha, beta = (
        [run(host, pair[side], f"m{place}", id=f"{host}{place}") for place, pair in enumerate(rates)]
        for side, host in enumerate(("alpha", "beta"))
    )
    forward, backward = MachineComparison(alpha + beta, [], {}), MachineComparison(beta + alpha, [], {})
    assert forward.scores["beta"] * backward.scores["alpha"] == pytest.approx(1)


def test_a_default_that_an_upgrade_changed_makes_no_row_of_its_own(folder):
    def by_default(host, rate, version, xla):
        return structs.replace(run(host, rate, version=version, settings={"xla": xla}), requested={})

    a = folder("a", by_default("alpha", 500, "2.21.0", False), by_default("alpha", 1000, "2.22.0", True))
    b = folder("b", by_default("beta", 500, "2.21.0", False), by_default("beta", 2000, "2.22.0", True))
    assert "Score 1x 2x" in words(report(a, b).stdout)
