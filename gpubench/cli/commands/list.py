"""`gpubench list`."""

from typing import Any

import click
import msgspec

from gpubench.cli.flags import json_option
from gpubench.cli.help import Command
from gpubench.config import Is, settings_where

FORMAT = 1
_CUSTOM_DATA = [("FILE.py:load", "Custom input pipeline")]
_CUSTOM_MODELS = [
    ("keras:NAME", "From keras.applications"),
    ("timm:NAME", "From timm, with --engine torch"),
    ("hf:NAME", "A causal language model of transformers, with --engine torch"),
    ("FILE.keras", "Custom saved model"),
    ("FILE.py:build", "Custom model code, for either engine"),
]


def _recipe(preset: dict[str, Any]) -> str:
    """Describe a preset by those of its main settings that it has."""
    forms = {
        "batch_size": "batch {}",
        "global_batch_size": "global batch {}",
        "accumulate": "accumulated {} times",
        "sequence_length": "windows of {:,} tokens",
        **{unit: f"{{:,g}} {unit}" for unit in settings_where(Is.LENGTH)},
    }
    rate = preset.get("base_lr", preset.get("lr"))
    optimizer = " ".join(filter(None, [preset.get("optimizer"), rate and f"{rate:g}"]))
    sizes = [form.format(preset[name]) for name, form in forms.items() if name in preset]
    return ", ".join(filter(None, [optimizer, *sizes]))


@click.command("list", Command)
@json_option
def command(as_json: bool) -> None:
    """Show data sets, models, presets and suites."""
    from gpubench import datasets, models
    from gpubench.planning.presets import read_preset
    from gpubench.report.style import Section, print_section
    from gpubench.report.terminal.console import stdout
    from gpubench.storage.toml import shipped

    specs = {name: datasets.spec(name) for name in datasets.names()}
    known: dict[str, Any] = {
        "datasets": {
            name: {"title": spec.title, "kind": spec.kind, "image_size": spec.image_size or None}
            | {"classes": spec.classes, "preset": spec.preset}
            for name, spec in specs.items()
        },
        "models": {family.name: {"title": family.title, "preset": family.preset} for family in models.all_families()},
        "presets": {name: read_preset(path) for name, path in shipped().items()},
        "suites": list(shipped("suites")),
    }
    if as_json:
        click.echo(msgspec.json.encode({"format": FORMAT, **known}).decode())
        return
    titles = {kind: [(name, facts["title"]) for name, facts in known[kind].items()] for kind in ("datasets", "models")}
    for title, rows in {
        "Data sets (--dataset)": titles["datasets"] + _CUSTOM_DATA,
        "Models (--model)": titles["models"] + _CUSTOM_MODELS,
        "Presets (--config)": [(name, _recipe(preset)) for name, preset in known["presets"].items()],
        "Suites (sweep --suite)": [(", ".join(known["suites"]), "")],
    }.items():
        print_section(stdout(), Section(title, rows))
