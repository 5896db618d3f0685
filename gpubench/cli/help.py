"""Each command's help: examples, the flags that most people need, and with `--help-all` the rest."""

from typing import Any

import click

from gpubench.config import SETTINGS, HelpGroup

# Each follows "gpubench COMMAND".
EXAMPLES = {
    "train": ("--epochs 5", "--config mnist-cnn --engine torch --min-accuracy 0.97", "--resume latest"),
    "synthetic": ("--model resnet50 --precision fp16 --batch-size 128", "--model gpt-mini --engine torch --repeats 3"),
    "eval": (
        "latest --split valid",
        "tag:nightly --engine torch",
        "--model distilgpt2 --weights distilbert/distilgpt2 --dataset shakespeare",
    ),
    "download": ("--dataset mnist", "--dataset chestxray --parts 1-2", "--dataset folder --data-dir images"),
    "sweep": (
        "--batch-size 32,64 --precision fp32,fp16 --dry-run",
        "--model resnet50 --engine tensorflow,torch",
        "--suite smoke",
    ),
    "diagnose": (
        "--seconds 30 -- python train.py",
        "--config cifar10-resnet32",
        "--model net.py:build --dataset feed.py:batches",
    ),
    "compare": ("latest~1 latest", "tag:base tag:head --strict"),
    "check": ("--tag nightly", "--tag nightly --max-age 36h --quiet"),
    "report": ("latest", "tag:nightly --output nightly.html", "runs-a runs-b"),
    "estimate": ("--model gpt2", "--model llama3-8b --lora 8 --tokens 10B --price H200=3", "latest --card B200"),
    "export": ("latest saved-model", "tag:release saved-model"),
    "prune": ("--keep 3 --dry-run", "--older-than 30d"),
    "list": ("", "--json"),
    "doctor": ("", "--gpu-ids 0,1"),
    "hardware": ("", "--burn-in 10m", "--gpu-ids 0,1 --json"),
}
# The flags that --help lists, for the commands that have too many to list them all.
MOST_NEEDED = {
    "train": (
        "--config --dataset --model --engine --gpus --batch-size --precision --epochs --repeats --tag --resume --json"
    ),
    "synthetic": "--config --model --engine --gpus --batch-size --precision --seconds --repeats --tag --json",
    "eval": "--dataset --model --weights --split --engine --gpus --batch-size --json",
    "download": "--dataset --data-dir --mirror --samples --weights --json",
    "sweep": "--model --engine --gpus --batch-size --precision --mode --suite --dry-run --resume --tag --json",
    "diagnose": "--seconds --steps --tag --config --dataset --model --engine --gpus --batch-size --precision --json",
    "check": "--tag --max-age --threshold --accept --retire --format --output --quiet",
    "estimate": "--model --card --gpus --tokens --examples --price --batch-size --precision --shard --lora --json",
    "hardware": "--gpus --engine --burn-in",
}


def _show_all(ctx: click.Context, _: click.Parameter, asked: bool) -> None:
    if asked and not ctx.resilient_parsing:
        ctx.meta["help_all"] = True
        click.echo(ctx.get_help())
        ctx.exit()


class Command(click.Command):
    """A command whose help fits about one screen."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        click.help_option("--help-all", callback=_show_all, hidden=True)(self)

    def format_help(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        self.format_usage(ctx, formatter)
        self.format_help_text(ctx, formatter)
        with formatter.section("Examples"):
            for example in EXAMPLES[self.name or ""]:  # never wrapped, so that they can be pasted
                formatter.write(f"  gpubench {self.name} {example}".rstrip() + "\n")
        if self.name not in MOST_NEEDED:
            self.format_options(ctx, formatter)
            return
        rest = {param.opts[0]: param for param in self.params if param.get_help_record(ctx)}
        groups = {"Most needed": [rest.pop(name) for name in MOST_NEEDED[self.name].split()]}
        for group in HelpGroup if ctx.meta.get("help_all") else ():
            groups[group] = [param for param in rest.values() if _group_of(param) == group]
        for title, params in filter(lambda group: group[1], groups.items()):
            with formatter.section(title):
                formatter.write_dl([record for param in params if (record := param.get_help_record(ctx))], col_max=26)
        if not ctx.meta.get("help_all"):
            formatter.write(f"\n`gpubench {self.name} --help-all` lists {len(rest)} more flags.\n")


def _group_of(param: click.Parameter) -> HelpGroup:
    return SETTINGS[param.name].group if param.name in SETTINGS else HelpGroup.EVERYDAY
