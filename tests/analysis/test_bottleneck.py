import io
import json
import random
from pathlib import Path

import click
import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console

from gpubench.analysis.advice import JobFacts
from gpubench.analysis.bottleneck import Diagnosis, Measurements, diagnose
from gpubench.cli.flags import given as typed
from gpubench.cli.flags import settings_for
from gpubench.config import RunConfig, check_setting
from gpubench.report.terminal.diagnosis import print_diagnosis
from gpubench.result import Batch, Devices

SAMPLE = Path(__file__).parents[1] / "fixtures" / "format-1" / "diagnosis.json"


def steady(seconds):
    return [seconds * drift for drift in (1.0, 1.1, 0.9, 1.05, 0.95)]


def job_facts(replicas=1, device_kind="cpu", config=None, cores=4, **facts):
    devices = Devices(kind=device_kind, name="", replicas=replicas)
    batch = Batch(per_replica=256 // replicas, global_=256)
    return JobFacts(config=config or RunConfig(), devices=devices, batch=batch, cores=cores, **facts)


def in_rounds(job=None, input_cpu_seconds=0.0, **rest):
    return Measurements(job=job or job_facts(), input_cpu_seconds=input_cpu_seconds, **rest)


def measured(input_alone, compute_alone, together, one_replica=None, **rest):
    return in_rounds(
        input_alone=steady(input_alone),
        compute_alone=steady(compute_alone),
        together=steady(together),
        one_replica=one_replica and steady(one_replica),
        **rest,
    )


def test_a_planted_delay_flips_the_verdict_and_predicts_the_gain():
    without, delayed = diagnose(measured(0.01, 0.10, 0.105)), diagnose(measured(0.31, 0.10, 0.32))
    assert (without.verdict, delayed.verdict) == ("compute-bound", "input-bound")
    assert delayed.max_gain == pytest.approx(3.2)
    assert delayed.max_gain == pytest.approx(0.32 / 0.105, rel=0.2)


def test_input_that_outruns_compute_still_costs_when_they_share_cores():
    found = diagnose(measured(0.06, 0.10, 0.16))
    assert found.verdict == "input-bound"
    assert found.step.input_wait.seconds == pytest.approx(0.06)


def test_four_gpus_split_into_compute_waiting_and_communication():
    found = diagnose(measured(0.8, 256 / 425, 256 / 289, 64 / 145, job=job_facts(4, "gpu")))
    step = found.step
    shares = [step.compute.share, step.input_wait.share, step.communication.share]
    assert shares == pytest.approx([0.498, 0.32, 0.182], abs=0.001)
    assert (found.verdict, found.max_gain) == ("input-bound", pytest.approx(425 / 289))
    assert found.rates["one_replica"].examples_per_second == pytest.approx(145)


@pytest.mark.parametrize(("input_alone", "gain"), [(0.01, 2.0), (0.16, 1.25)])
def test_free_communication_gains_no_more_than_the_input_allows(input_alone, gain):
    found = diagnose(measured(input_alone, 0.2, 0.2, 0.1, job=job_facts(2, "gpu")))
    assert (found.verdict, found.max_gain) == ("communication-bound", pytest.approx(gain))


def test_replicas_taking_turns_on_one_cpu_are_not_communicating():
    turns = diagnose(measured(0.01, 0.2, 0.2, 0.1, job=job_facts(2)))
    assert (turns.verdict, turns.step.communication.seconds) == ("compute-bound", 0)
    assert [warning.code for warning in turns.warnings] == ["shared-cpu"]
    beyond = diagnose(measured(0.01, 0.5, 0.5, 0.1, job=job_facts(2)))
    assert (beyond.verdict, beyond.step.communication.seconds) == ("communication-bound", pytest.approx(0.3))


def test_communication_that_was_not_measured_is_not_zero():
    assert diagnose(measured(0.01, 0.2, 0.2, job=job_facts(2, "gpu"))).step.communication is None


@pytest.mark.parametrize(
    ("compute_alone", "together"),
    [([0.1] * 5, [0.10, 0.22, 0.09, 0.18, 0.11]), ([0.2] * 3, [0.1] * 3)],
    ids=["noisy", "faster with input than without"],
)
def test_what_noise_could_explain_is_inconclusive(compute_alone, together):
    rounds = {"input_alone": [0.05] * len(together), "compute_alone": compute_alone, "together": together}
    found = diagnose(in_rounds(**rounds, job=job_facts(config=RunConfig(seconds=2.0))))
    assert (found.verdict, found.max_gain) == ("inconclusive", None)
    assert found.suggestions[0].flags == "--seconds 6"


@pytest.mark.parametrize(("together", "right"), [(0.102, "compute-bound"), (0.17, "input-bound")])
def test_five_percent_noise_rarely_hides_the_verdict_and_never_reverses_it(together, right):
    noise = random.Random(0)

    def rounds(seconds):
        return [seconds * noise.lognormvariate(0, 0.05) for _ in range(5)]

    verdicts = [
        diagnose(in_rounds(input_alone=rounds(0.05), compute_alone=rounds(0.1), together=rounds(together))).verdict
        for _ in range(200)
    ]
    assert set(verdicts) <= {right, "inconclusive"}
    assert verdicts.count(right) >= 190


@pytest.mark.parametrize(("kind", "ceiling"), [("gpu", 4e12), ("cpu", 1e12)])
def test_the_ceiling_counts_real_devices_not_replicas(kind, ceiling):
    counts = {"flops_per_example": 1e9, "ceiling_flops_per_second": 1e12}
    flops = diagnose(measured(0.1, 0.4, 0.5, 0.1, job=job_facts(4, kind), **counts)).flops
    assert (flops.achieved_per_second, flops.compute_alone_per_second) == pytest.approx((512e9, 640e9))
    assert (flops.ceiling_per_second, flops.share_of_ceiling) == pytest.approx((ceiling, 512e9 / ceiling))


@pytest.mark.parametrize(
    ("cpu_seconds", "code", "more_threads"), [(0.03, "input-idle", True), (1.15, "input-cpu-limited", False)]
)
def test_slow_storage_is_told_apart_from_busy_cores(cpu_seconds, code, more_threads):
    job = job_facts(config=RunConfig(pipeline="tfdata", parallel_calls=2))
    found = diagnose(measured(0.3, 0.1, 0.3, input_cpu_seconds=cpu_seconds, job=job))
    assert [warning.code for warning in found.warnings] == [code]
    assert ("--parallel-calls 4" in [each.flags for each in found.suggestions]) == more_threads


SECONDS = st.lists(st.floats(1e-5, 10), min_size=4, max_size=4)


@given(SECONDS, SECONDS, SECONDS, SECONDS, st.sampled_from(["cpu", "gpu"]))
def test_the_parts_always_add_up_to_the_step(input_alone, compute_alone, together, one_replica, kind):
    rounds = {"input_alone": input_alone, "compute_alone": compute_alone, "one_replica": one_replica}
    found = diagnose(in_rounds(**rounds, together=together, job=job_facts(2, kind)))
    parts = (found.step.compute, found.step.input_wait, found.step.communication)
    assert sum(part.seconds for part in parts) == pytest.approx(sum(together) / 4)
    assert all(0 <= part.share_low <= part.share <= part.share_high <= 1 for part in parts)
    assert found.max_gain is None or found.max_gain >= 1


TRAIN = click.command()(settings_for("train")(lambda **flags: typed(flags)))
CONFIGS = st.builds(
    RunConfig,
    batch_size=st.just(128),
    pipeline=st.sampled_from(["packed", "tfdata", "tfrecord", "python"]),
    precision=st.sampled_from(["fp32", "fp16", "bf16"]),
    all_reduce=st.sampled_from(["auto", "nccl", "ring", "hierarchical"]),
    **dict.fromkeys(["parallel_calls", "prefetch", "input_delay"], st.sampled_from([0, 2, 4])),
    **dict.fromkeys(["cpu_replicas", "local_workers"], st.integers(1, 2)),
    **dict.fromkeys(["xla", "onednn", "fused", "tf32", "augment"], st.booleans()),
)


@pytest.mark.parametrize("times", [(0.3, 0.1, 0.3, 0.1), (0.01, 0.5, 0.5, 0.1), (0.01, 0.1, 0.1, 0.1)])
@given(config=CONFIGS, kind=st.sampled_from(["cpu", "gpu"]))
def test_suggested_flags_exist_and_change_something(times, config, kind):
    job = job_facts(2, kind, config, packed=True, image_files=True, augmentable=True)
    for suggestion in diagnose(measured(*times, job=job)).suggestions:
        [(name, value)] = TRAIN.main(suggestion.flags.split(), standalone_mode=False).items()
        assert check_setting(name, value) != getattr(config, name)


def shown(diagnosis):
    console = Console(file=io.StringIO(), width=80)
    print_diagnosis(console, diagnosis)
    return console.file.getvalue()


def test_a_stored_diagnosis_opens_and_is_shown_in_80_columns():
    diagnosis = msgspec.json.decode(SAMPLE.read_bytes(), type=Diagnosis)
    added = {"operations": None, "ranks": [], "slowest_rank": None}
    assert json.loads(msgspec.json.encode(diagnosis)) == json.loads(SAMPLE.read_bytes()) | added
    text = shown(diagnosis)
    for expected in ("Verdict: input-bound", "1.47x (425 examples/s)", "--pipeline packed", "4.91 TFLOP/s"):
        assert expected in text
    assert max(map(len, text.splitlines())) <= 80


def test_what_was_not_counted_is_shown_as_missing():
    achieved = next(line for line in shown(diagnose(measured(0.1, 0.1, 0.1))).splitlines() if "Achieved" in line)
    assert achieved.split() == ["Achieved", "n/a"]


@pytest.mark.parametrize(
    ("facts", "flags"),
    [
        ({"packed": True}, ["--pipeline packed"]),
        ({"image_files": True, "augmentable": True}, ["--pipeline tfrecord", "--no-augment"]),
    ],
)
def test_input_advice_suits_the_data_set(facts, flags):
    job = job_facts(config=RunConfig(dataset="mnist", pipeline="tfdata"), cores=1, **facts)
    diagnosis = diagnose(measured(0.3, 0.1, 0.3, job=job))
    assert [each.flags for each in diagnosis.suggestions] == flags
    assert "model cnn, dataset mnist, pipeline tfdata, precision fp32" in " ".join(shown(diagnosis).split())


@pytest.mark.parametrize("convolutional", [True, False])
def test_onednn_is_advised_only_for_convolutions(convolutional):
    job = job_facts(config=RunConfig(onednn=False), convolutional=convolutional)
    flags = [each.flags for each in diagnose(measured(0.01, 0.1, 0.1, job=job)).suggestions]
    assert ("--onednn" in flags) == convolutional


@pytest.mark.parametrize(("step", "flags"), [(0.1, "--seconds 15"), (3.0, "--seconds 90")])
def test_a_longer_measurement_is_one_with_more_steps(step, flags):
    diagnosis = diagnose(measured(step, 2 * step, step, job=job_facts(config=RunConfig(seconds=5.0))))
    assert [each.flags for each in diagnosis.suggestions] == [flags]


def test_a_compute_bound_job_is_promised_no_gain():
    diagnosis = diagnose(measured(1e-5, 0.1, 0.1))
    assert (diagnosis.verdict, diagnosis.max_gain) == ("compute-bound", None)
    stored_earlier = msgspec.structs.replace(diagnosis, max_gain=4804.84)
    assert "Most to gain" not in shown(diagnosis) + shown(stored_earlier)


def test_the_loss_and_optimizer_that_were_timed_are_named():
    text = shown(diagnose(measured(0.1, 0.1, 0.1, job=job_facts(config=RunConfig(loss="mse", optimizer="adam")))))
    assert "loss mse, optimizer adam" in " ".join(text.split())
