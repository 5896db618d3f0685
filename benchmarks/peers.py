"""gpubench's steady training rate on the CPU, on each engine, beside hand-written peers.

    python -m benchmarks.peers --peer-python PYTHON [--data-dir DIR]           everything
    python -m benchmarks.peers cifar-resnet20 --engines torch --sides plain    one pair

A side's variants first race each other, and the fastest goes on. Then the engines and all sides take turns, and each
ratio is the median over rounds, with its quartiles. The table comes on stdout row by row, and details on stderr.

Sides:
  eager, compile, jax   PyTorch, torch.compile and JAX, each tuned as an expert would
  fit                   Keras' fit at its best
  plain                 an eager PyTorch loop with the PyTorch engine's settings, pixels as bytes, and no other tuning
  train                 the best engine on packed real data, against itself on synthetic data; needs --data-dir
  ceiling               the matrix-multiply rate
"""

import argparse
import os
import subprocess
import sys
from contextlib import ExitStack

import numpy as np

from benchmarks import race
from benchmarks.workloads import GOAL, WORKLOADS
from gpubench import models
from gpubench.errors import GpubenchError
from gpubench.execution.diagnose import ceiling
from gpubench.execution.launch.process import KEEP_MEMORY
from gpubench.system.machine import cpu_name, usable_cores

ENGINES = {  # gpubench's rows: a title and its flags
    "tensorflow": ("TensorFlow", {"engine": "tensorflow"}),
    "torch": ("PyTorch", {"engine": "torch", "compile": False}),
    "compiled": ("PyTorch `--compile`", {"engine": "torch", "compile": True}),
}
PEERS = {"eager": "Eager PyTorch", "compile": "`torch.compile`", "jax": "JAX", "fit": "Best `fit`"}
SIDES = (*PEERS, "plain", "train", "ceiling")
HEADINGS = ["Workload", "Engine", "Examples/s", "Of ceiling", *PEERS.values(), f"Over the best peer (goal {GOAL})"]
HEADINGS += ["`train` / `synthetic`", "Rate / plain loop (goal 0.97)", "Memory / plain loop (goal 1.1)"]
WIDE_VECTORS = {"XLA_FLAGS": "--xla_cpu_prefer_vector_width=512"}  # as gpubench gives its own XLA
QUALIFYING_ROUNDS, LEAST_ROUNDS = 3, 5


def variants(side, model):
    """Return, by label, the ways to run a side that may be its fastest on this model."""
    family = models.parse(model).family
    dense = family.dense_width is not None
    if side == "fit":  # XLA wins on the dense models and loses on convolutions
        return {} if family.language else {"XLA" if dense else "oneDNN": {"xla": dense}}
    if side == "jax":
        if not dense:
            # Only glibc's main arena keeps large blocks, and XLA allocates on other threads.
            return {"step": {"generator": "rbg", "variables": {"MALLOC_ARENA_MAX": "1"}}}
        one_thread = {"scan": True, "variables": {"PJRT_NPROC": "1"}}
        return {"step": {}, "scan": {"scan": True}, "scan, one thread": one_thread}
    if dense:
        one_thread = {"intra_op_threads": 1}
        whole = {"compile_update": True, "compile_options": {"fallback_random": True}}
        compiled_too = {"one thread, compiled update": one_thread | whole} if side == "compile" else {}
        return {"all threads": {}, "one thread": one_thread} | compiled_too
    if side == "compile" and family.language:
        return {"default": {}, "compiled update": {"compile_update": True}}
    if side == "eager" and family.convolutional:
        return {"channels last": {}, "channels first": {"data_format": "channels_first"}}
    if side == "compile" and model == "cnn":  # Inductor's own random numbers can be slower than eager's
        return {"default": {}, "eager dropout": {"compile_options": {"fallback_random": True}}}
    return {"default": {}}


def start_peer(name, side, label, job, python, variables=None, **changes):
    label, variables = f"{side} ({label})", KEEP_MEMORY | WIDE_VECTORS | (variables or {})
    if side == "fit":
        variables |= {"CUDA_VISIBLE_DEVICES": "", "TF_ENABLE_ONEDNN_OPTS": str(int(not changes["xla"]))}
        arguments = [name, "xla" if changes["xla"] else "graph"]
        return race.Contestant(label, sys.executable, "keras_fit", arguments, {**os.environ, **variables})
    settings = {"intra_op_threads": 0, "data_format": "channels_last", "compile": side == "compile"} | changes
    module, variables = ("jax_loop", variables | {"JAX_PLATFORMS": "cpu"}) if side == "jax" else ("pytorch", variables)
    return race.peer(label, python, module, job, WORKLOADS[name].steps_per_turn, variables, **settings)


def fastest(contestants):
    """Race them by themselves. Picking the winner in the rounds that count would flatter it."""
    if len(contestants) == 1:
        return contestants[0]
    seconds = np.median(race.take_turns(contestants, QUALIFYING_ROUNDS), axis=1)
    say("  qualifying: " + ", ".join(f"{one.label} {t:.2f} s" for one, t in zip(contestants, seconds, strict=True)))
    return contestants[seconds.argmin()]


def line_up(stack, name, options):
    """Start the engines and each side's fastest variant. Return them by engine or side, and the engine of `train`."""
    workload, steps = WORKLOADS[name], WORKLOADS[name].steps_per_turn
    sides, flags = options.sides, {engine: ENGINES[engine][1] | options.flags for engine in options.engines}
    jobs = {engine: race.job_of(workload.plan(**flags[engine])) for engine in options.engines}
    job, trained = jobs[options.engines[0]], None
    field = {engine: stack.enter_context(race.ours(engine, job, steps)) for engine, job in jobs.items()}
    if "plain" in sides and "torch" in jobs:
        plain = race.peer("plain", sys.executable, "pytorch", jobs["torch"], steps, compile=False, from_bytes=True)
        field["plain"] = stack.enter_context(plain)
    entries = {
        side: [
            stack.enter_context(start_peer(name, side, label, job, options.peer_python, **changes))
            for label, changes in variants(side, job.config.model).items()
        ]
        for side in PEERS
        if side in sides
    }
    race.check_parameters([*field.values(), *(one for side in entries.values() for one in side)])
    for side, entered in entries.items():
        if entered:
            field[side] = fastest(entered)
            for loser in set(entered) - {field[side]}:
                loser.close()
    if "train" in sides:
        trained = fastest([field[engine] for engine in jobs]).label
        plan = workload.plan("train", data_dir=options.data_dir, **flags[trained])
        field["train"] = stack.enter_context(race.ours("train", race.job_of(plan), steps))
    return field, trained, steps * job.config.batch_size


def spread(ours, theirs):
    return "{:.2f} ({:.2f} to {:.2f})".format(*race.quartiles(ours, theirs))


def rows(name, seconds, told, trained, examples, ceiling_flops):
    """Yield a row for each engine, the best in bold. `told` has what each contestant said of itself."""
    engines = [engine for engine in ENGINES if engine in seconds]
    best = min(engines, key=lambda engine: np.median(seconds[engine]))
    peers = [seconds[side] for side in PEERS if side in seconds]
    for engine in engines:
        ours, title = seconds[engine], ENGINES[engine][0]
        rate, plain = examples / np.median(ours), engine == "torch" and "plain" in seconds
        best_peer = min(peers, key=lambda theirs: race.quartiles(ours, theirs)[0], default=None)
        yield [
            f"`{name}`",
            f"**{title}**" if engine == best and len(engines) > 1 else title,
            f"{rate:,.{int(rate < 100)}f}",
            f"{told[engine]['flops_per_example'] * rate / ceiling_flops:.0%}" if ceiling_flops else "",
            *(spread(ours, seconds[side]) if side in seconds else "not run" for side in PEERS),
            spread(ours, best_peer) if peers else "",
            spread(seconds["train"], ours) if engine == trained else "",
            spread(ours, seconds["plain"]) if plain else "",
            f"{told[engine]['peak_rss_bytes'] / told['plain']['peak_rss_bytes']:.2f}" if plain else "",
        ]


def measure(name, options, ceiling_flops):
    say(name)
    with ExitStack() as stack:
        field, trained, examples = line_up(stack, name, options)
        race.check_parameters(field.values())
        faults = {side: one.last["page_faults"] for side, one in field.items()}
        turns = race.take_turns(list(field.values()), options.rounds, options.seconds or 6 * len(field))
    seconds, steps = dict(zip(field, turns, strict=True)), turns.shape[1] * WORKLOADS[name].steps_per_turn
    for side, one in field.items():
        say(
            f"  {one.label:<24}{examples / np.median(seconds[side]):11,.1f}/s over {turns.shape[1]} rounds, "
            f"{one.last['peak_rss_bytes'] / 1e6:5,.0f} MB, {(one.last['page_faults'] - faults[side]) / steps:7,.0f} "
            f"page faults a step, loss {one.first['loss']:.3g} to {one.last['loss']:.3g}"
        )
    told = {side: one.first | one.last for side, one in field.items()}
    return rows(name, seconds, told, trained, examples, ceiling_flops)


def say(text):
    print(text, file=sys.stderr, flush=True)


def show(cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def has(python, package):
    finds = f"import importlib.util, sys; sys.exit(not importlib.util.find_spec({package!r}))"
    return subprocess.run([python, "-c", finds]).returncode == 0


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    listed = {"type": lambda text: text.split(","), "metavar": "A,B"}
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--engines", default=list(ENGINES), help=", ".join(ENGINES), **listed)
    parser.add_argument("--sides", help="default: all", **listed)
    parser.add_argument("--set", action="append", default=[], metavar="NAME=VALUE", help="a setting for our engines")
    parser.add_argument("--peer-python", default=sys.executable, help="an interpreter that has PyTorch and JAX")
    parser.add_argument("--data-dir", default=os.environ.get("GPUBENCH_DATA_DIR"), help="has the workloads' data sets")
    parser.add_argument("--seconds", type=float, help="of turns for each workload; default: 6 for each contestant")
    parser.add_argument("--rounds", type=int, default=LEAST_ROUNDS, help="the least number of rounds")
    options = parser.parse_args()
    for given, known in ((options.workloads, WORKLOADS), (options.engines, ENGINES), (options.sides or (), SIDES)):
        if unknown := set(given) - set(known):
            parser.error(f"{unknown.pop()} is not one of {', '.join(known)}")
    if options.rounds < 1 or not all("=" in pair for pair in options.set):
        parser.error("--rounds must be at least 1, and --set takes NAME=VALUE")
    options.flags = {name.replace("-", "_"): value for name, value in (pair.split("=", 1) for pair in options.set)}
    lacking = {} if options.data_dir else {"train": "--data-dir"}
    for side, package in (("eager", "torch"), ("compile", "torch"), ("jax", "jax")):
        lacking |= {} if has(options.peer_python, package) else {side: f"a --peer-python that has {package}"}
    for side in lacking:
        if side in (options.sides or SIDES):
            (parser.error if options.sides else say)(f"The side {side} needs {lacking[side]}.")
    options.sides = options.sides or [side for side in SIDES if side not in lacking]
    return options


def main():
    options, ceiling_flops, failed = parse(), None, False
    print(f"{cpu_name()}, {usable_cores()} cores. Ratios are gpubench's rate over the other's.", flush=True)
    if "ceiling" in options.sides:
        plans = (WORKLOADS["mnist-cnn"].plan(**ENGINES[name][1]) for name in options.engines)
        ceiling_flops = max(ceiling(plan, lambda event: None) for plan in plans)
        print(f"Matrix-multiply ceiling: {ceiling_flops / 1e9:.1f} GFLOP/s.")
    print()
    show(HEADINGS)
    show(["---"] * len(HEADINGS))
    for name in options.workloads or WORKLOADS:
        try:
            for row in measure(name, options, ceiling_flops):
                show(row)
        except (race.ContestantError, GpubenchError) as error:
            say(f"{name} failed. {error}")
            failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
