"""Choose a run's engine, and refuse what it lacks before work starts, with the nearest thing that works."""

import os
from importlib.util import find_spec

from gpubench.config import SETTINGS, Is, RunConfig, check_setting, flag, settings_where
from gpubench.engine_specs import ENGINES, Capability
from gpubench.errors import UsageError
from gpubench.makers import AMD, Maker
from gpubench.models import ModelSource, custom
from gpubench.planning.settings import Settings

VARIABLE = "GPUBENCH_ENGINE"


def chosen_engine(asked: str | None, needed: str | None = None, maker: Maker | None = None) -> str:
    """Return the engine that a flag or the environment names, else the `needed` one, else the first that is installed.

    Refuse one that is not installed, or that does not run on the cards of `maker`.
    """
    able = [name for name, spec in ENGINES.items() if maker is None or maker.name in spec.makers]
    installed = [name for name in able if is_installed(ENGINES[name].packages[0])]
    if named := asked or os.environ.get(VARIABLE, "").strip():
        name = str(check_setting("engine", named, None if asked else VARIABLE))
    else:
        name = needed or (installed or able)[0]
    spec = ENGINES[name]
    if maker and name not in able:
        raise UsageError(
            f"gpubench does not run {spec.title} on {maker.name}'s cards. Use --engine {able[0]}, or --gpus cpu."
        )
    if name not in installed:
        install = spec.fixes.rocm_build if maker is AMD else f"Get it with {spec.install}."
        others = [f" Or use --engine {other}, which is installed." for other in installed]
        raise UsageError(f"{spec.title} is not installed. {install}{''.join(others)}")
    return name


def is_installed(package: str) -> bool:
    return find_spec(package) is not None


def applies(setting: str, engine: str) -> bool:
    return setting not in SETTINGS or SETTINGS[setting].engine in (None, engine)


def require(engine: str, capability: Capability, what: str) -> None:
    if capability not in ENGINES[engine].capabilities:
        raise UsageError(f"{what} needs {capability}, which the engine for {ENGINES[engine].title} lacks.")


def with_engine(settings: Settings, model: ModelSource, maker: Maker | None) -> Settings:
    """Return the settings with their engine named. Another engine's are dropped from a preset, and refused as flags."""
    needed = None if "engine" in settings else _needed_engine(settings, model)
    engine = chosen_engine(settings.get("engine"), needed, maker)
    spec = ENGINES[engine]
    for name, owner in _engine_flags(settings).items():
        if owner != engine:
            advice = spec.instead.get(name, "Leave it out.")
            raise UsageError(f"{flag(name)} is for {ENGINES[owner].title}, and this run is {spec.title}'s. {advice}")
    dropped = [name for name in settings if not applies(name, engine)]
    if settings.get("pipeline", "own") not in (*spec.pipelines, "own"):
        if "pipeline" in settings.flags:
            raise UsageError(
                f"{spec.title} has no --pipeline {settings['pipeline']}. Use --pipeline {spec.file_pipeline}."
            )
        dropped.append("pipeline")
    if model.engine and model.engine != engine:
        raise UsageError(
            f"{settings['model']} is a model for {ENGINES[model.engine].title}. Use --engine {model.engine}."
        )
    if model.package and not is_installed(model.package):
        raise UsageError(
            f"--model {settings['model']} needs the package {model.package}. Get it with pip install {model.package}."
        )
    return settings.without(dropped).overridden({"engine": engine})  # so that a replay keeps it


def _engine_flags(settings: Settings) -> dict[str, str]:
    """Return the flags in force that only one engine has, each with that engine.

    A preset's setting counts as a flag if the run would be another workload without it.
    """
    binding = settings.flags | {name: settings[name] for name in settings_where(Is.IDENTITY) if name in settings}
    given = [name for name, value in binding.items() if value != getattr(RunConfig, name)]
    return {name: engine for name in given if (engine := SETTINGS[name].engine)}


def _needed_engine(settings: Settings, model: ModelSource) -> str | None:
    """Return the engine that the model, the user's files or the flags need, if they all point to one."""
    if model.engine:
        return model.engine
    files = [model.file, custom.parse_pipeline(settings["dataset"]), custom.parse_loss(settings.get("loss"))]
    imported = {package for file in files if file for package in file.imported_packages()}
    needed = {
        name for name, spec in ENGINES.items() for package in imported if package.startswith(spec.import_prefixes)
    }
    having = [name for name, spec in ENGINES.items() if settings.flags.get("pipeline") in spec.pipelines]
    needed.update(_engine_flags(settings).values(), having if len(having) == 1 else ())
    return needed.pop() if len(needed) == 1 else None
