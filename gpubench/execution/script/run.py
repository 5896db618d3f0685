"""Watch a user's command, and store what was seen as a result."""

import os
import shlex
import signal
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec import structs

from gpubench.analysis.script.summary import diagnosed, ranks_of
from gpubench.analysis.script.totals import WatchedProcess
from gpubench.config import flag
from gpubench.errors import GpubenchError, UsageError, check_utf8
from gpubench.execution.script.supervise import Watched, watch_command
from gpubench.machine_info import Gpu
from gpubench.makers import VISIBILITY_VARIABLES
from gpubench.options import SCRIPT_SETTINGS
from gpubench.planning.presets import checked
from gpubench.result import MONITOR_FILE, DataInfo, Devices, Failure, Result, RunLength, Times, Workload
from gpubench.script_result import Script
from gpubench.storage import folders
from gpubench.storage.runs.ids import new_run_id, now, owning
from gpubench.storage.runs.results import save_result
from gpubench.storage.scrubbing import scrub_arguments
from gpubench.system.gpus import discover
from gpubench.system.machine import describe
from gpubench.system.monitor.sampler import Sampler


def checked_settings(flags: Mapping[str, Any]) -> dict[str, Any]:
    if unused := [name for name in flags if name not in SCRIPT_SETTINGS]:
        raise UsageError(f"{flag(unused[0])} does not apply to a command, which runs as it is. Put its flags after it.")
    return checked(flags)


def run_script(
    words: Sequence[str], settings: Mapping[str, Any], group: str, *, stdout_to_stderr: bool
) -> tuple[Result, int | None]:
    """Return the command's stored result, which may be a failed one, and the signal that ended it, if any."""
    inventory = discover(os.environ)
    shown = scrub_arguments(words)
    check_utf8(" ".join(shown))
    name, length = _script_name(shown), RunLength(steps=settings.get("steps"), seconds=settings.get("seconds"))
    run_id = new_run_id(f"script-{Path(name).stem}")
    result = Result(
        id=run_id,
        group=group,
        tag=settings.get("tag"),
        started_at=now(),
        run_dir=str(folders.runs_dir(settings.get("runs_dir")) / run_id),
        mode="script",
        status="running",
        config={"mode": "script", **settings, "command": shlex.join(shown)},
        workload=Workload(mode="script", model=name, command=shlex.join(shown), length=length),
        machine=describe(inventory, os.environ),
        data=DataInfo(name="unknown", task="custom"),
        script=Script(command=shown),
    )
    folder = Path(result.run_dir)
    with owning(folder):
        save_result(result)
        began = time.time()
        try:
            with Sampler(folder / MONITOR_FILE, inventory.cards) as sampler:
                warmup_steps = settings.get("warmup_steps")
                watched = watch_command(words, length, warmup_steps, sampler, stdout_to_stderr=stdout_to_stderr)
                span = began, time.time()
        except UsageError as error:  # stored, so that a nightly gate does not take the night for skipped
            save_result(structs.replace(result, status="failed", error=Failure(error.kind, str(error))))
            raise
        result = diagnosed(_with_conditions(_with_ending(result, watched), watched, sampler, span), watched.processes)
        try:
            save_result(result)
        except GpubenchError as error:  # with a full disk, the figures can still be shown
            result = structs.replace(result, status="failed", error=result.error or Failure(error.kind, str(error)))
    return result, watched.signal


def _script_name(words: Sequence[str]) -> str:
    """Return a short name: the command's first Python file or shell script, else its last module, else its program."""
    files = [Path(word).name for word in words if word.endswith((".py", ".sh")) and " " not in word]
    modules = [words[place + 1] for place, word in enumerate(words[:-1]) if word == "-m"]
    return [*files, *modules[-1:], Path(words[0]).name][0]


def _with_ending(result: Result, watched: Watched) -> Result:
    assert result.script is not None
    code = watched.exit_code
    result = structs.replace(result, script=structs.replace(result.script, exit_code=code))
    if watched.signal or not code:
        return structs.replace(result, status="interrupted" if watched.signal else "ok")
    how = f"was killed by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"
    return structs.replace(result, status="failed", error=Failure("script", f"The command {how}."))


def _gpus_of(ranks: Sequence[WatchedProcess]) -> list[Gpu]:
    """Return the cards that the ranks trained on. Each may have chosen which cards it sees."""
    gpus = []
    inherited = {name: value for name, value in os.environ.items() if name not in VISIBILITY_VARIABLES}
    for facts in (rank.facts for rank in ranks if rank.facts.gpus):
        visible = discover(inherited | facts.gpu_masks).visible
        gpus += [gpu for index, gpu in enumerate(visible) if index in facts.gpus and gpu not in gpus]
    return gpus


def _with_conditions(result: Result, watched: Watched, sampler: Sampler, span: tuple[float, float]) -> Result:
    """Add the script's devices, software, times and resources."""
    ranks = ranks_of(watched.processes)
    gpus, timed = _gpus_of(ranks), ranks[0].timed_span if ranks else None
    sampler.keep_only(gpus)
    resources, notices = sampler.summary([timed or span], sum(rank.timed.examples for rank in ranks) or None)
    versions = {"gpubench": result.machine.versions["gpubench"]}  # the script's environment need not be ours
    times = Times(wall_seconds=span[1] - span[0])
    if ranks:
        facts, left_out = ranks[0].facts, ranks[0].left_out
        found = {"python": facts.python, str(facts.engine): facts.version, "keras": facts.keras}
        versions |= {name: version for name, version in found.items() if version}
        name = gpus[0].name if gpus else result.machine.cpu if facts.device == "cpu" else facts.device
        devices = Devices(
            kind="gpu" if gpus else "cpu",
            name=name,
            uuids=[gpu.uuid for gpu in gpus],
            replicas=len(gpus) or len(ranks),
            workers=len(ranks),
        )
        seen = {"engine": facts.engine, "precision": facts.precision}
        result = structs.replace(result, devices=devices, config=result.config | seen)
        peak = max(rank.facts.peak_bytes or 0 for rank in ranks)
        resources = structs.replace(resources, framework_peak_bytes=peak or None)
        times = structs.replace(times, startup_seconds=left_out["start-up"], warmup_seconds=left_out["warm-up"])
    machine = structs.replace(result.machine, versions=versions)
    return structs.replace(result, machine=machine, resources=resources, warnings=notices, time=times)
