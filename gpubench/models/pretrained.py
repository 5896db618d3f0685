"""Turn a `--weights` value into a file on this machine, fetching it if need be, and pin a run's hub names."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from gpubench import models
from gpubench.config import RunConfig
from gpubench.errors import UsageError
from gpubench.models import hub
from gpubench.result import RESULT_FILE, WEIGHTS_FILE, Result
from gpubench.storage.cache.download import RemoteFile, fetch
from gpubench.storage.folders import user_path
from gpubench.storage.progress import Progress, silent
from gpubench.storage.runs.store import RunStore

_DENSENET = "densenet121_weights_tf_dim_ordering_tf_kernels_notop.h5"
IMAGENET_MODEL = "densenet121"  # the one that --weights imagenet is for
IMAGENET = RemoteFile(
    name=_DENSENET,
    urls=(f"https://storage.googleapis.com/tensorflow/keras-applications/densenet/{_DENSENET}",),
    checksums=("30ee3e1110167f948a6b9946edeeb738",),
    size=29_084_464,
)
HUB_SHA256 = {  # of the files at `hub.COMMITS`, to verify a mirror's copy
    "timm/resnet50.a1_in1k": "773525d5821de224f8f30c33377b7a795d7863e08522698200d3217d3f2a41bb",
    "distilbert/distilgpt2": "e1ff18884359fe8beb795a5f414feb85a6ce3d929ad019c0d958c039d2b94a1b",
    "openai-community/gpt2": "248dfc3911869ec493c76e65bf2fcf7f615828b0254c12b473182f0f81d3a707",
    "google/vit-base-patch16-224": "1cea07110a4a47edc51420b2dda6f3b8b58e7256e8f44b4ea6aa9696162ccb5d",
}
# Each transformer's own checkpoint. Others of the same shape, such as fine-tuned ones, load too.
PUBLISHED = {
    "distilgpt2": "distilbert/distilgpt2",
    "gpt2": "openai-community/gpt2",
    "gpt2-medium": "openai-community/gpt2-medium",
    "smollm2-135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "llama3-1b": "meta-llama/Llama-3.2-1B",
    "llama3-8b": "meta-llama/Llama-3.1-8B",
    "vit-tiny": "WinKawaks/vit-tiny-patch16-224",
    "vit-base": "google/vit-base-patch16-224",
}
PICKLED = (".pt", ".pth", ".bin", ".ckpt", ".tar")  # what `torch.save` writes
INDEX = ".index.json"  # lists the shards of a large model
PREPROCESSOR = "preprocessor_config.json"
_SUFFIXES = (".safetensors", *PICKLED, INDEX, ".h5", ".keras", ".npz")
# What `save_pretrained` writes, in order of preference: the file, and its shards.
_FOLDER_FILES = {"model.safetensors": "model*-of-*.safetensors", "pytorch_model.bin": "pytorch_model-*-of-*.bin"}


def is_hub_name(source: str) -> bool:
    """Return whether --weights is OWNER/NAME[@REVISION], and no file or folder here."""
    looks_like_one = hub.is_name(source) and "/" in hub.repository(source) and not source.endswith(_SUFFIXES)
    return looks_like_one and not Path(source).exists()


def is_state_dict(source: str | Path) -> bool:
    """Return whether a file holds arrays under PyTorch's names, as opposed to a run's or Keras' weights."""
    return str(source).endswith((".safetensors", *PICKLED, INDEX))


def is_pickled(source: str | Path) -> bool:
    return str(source).removesuffix(INDEX).endswith(PICKLED)


def model_folder(source: str) -> Path | None:
    """Return the folder of a saved model, if `source` is that folder or the weights in it."""
    path = user_path(source)
    folder = path.parent if path.name.removesuffix(INDEX) in _FOLDER_FILES else path
    return folder if _file_in(folder) else None


def _file_in(folder: Path) -> Path | None:
    return next(
        (file for name in _FOLDER_FILES for end in ("", INDEX) if (file := folder / (name + end)).is_file()), None
    )


def with_sources(config: RunConfig, earlier: Result | None = None) -> RunConfig:
    """Return the config with each hub name resolved to a commit, once for its configuration, tokenizer and weights.

    A name without a revision takes that of another which names the same repository. The `earlier` run, which is scored
    or resumed, keeps its own.
    """
    cache, parsed, tokenizer = Path(config.cache_dir), models.parse(config.model), config.tokenizer or "chars"
    model = parsed.name if parsed.kind == "hf" else None
    names = [model] if model else []
    if is_hub_name(config.weights) and not _mirrored(config.weights, cache).is_file():
        names.append(config.weights)
    is_here = user_path(tokenizer).exists() or (cache / "tokenizers" / hub.mirrored_name(tokenizer, ".json")).is_file()
    if tokenizer != "chars" and hub.is_name(tokenizer) and not (is_here or tokenizer.endswith(".json")):
        names.append(tokenizer)
    stored = (earlier.config.get("sources") if earlier else None) or {}
    sources = {name: source for name, source in stored.items() if name in names}
    if model and model not in sources and user_path(model).is_dir():
        sources[model] = str(user_path(model).absolute())
    for name in sorted(names, key=lambda name: "@" not in name):
        if name not in sources:
            same = [source for other, source in sources.items() if hub.repository(other) == name]
            sources[name] = same[0] if same else hub.pinned(name)
    return dataclasses.replace(config, sources=sources or None)


def locate_weights(config: RunConfig, progress: Progress = silent) -> Path:
    """Return the file of --weights. A local file, folder or run outranks a name that would be downloaded."""
    source = config.source(config.weights)
    if source != "imagenet" and (path := RunStore(Path(config.runs_dir)).path(source)):
        return _local_file(path, source).absolute()
    return fetch_weights(source, config.model, Path(config.cache_dir), (), progress)


def _local_file(path: Path, source: str) -> Path:
    folder = path.parent if path.name == RESULT_FILE else path
    file = folder / WEIGHTS_FILE if (folder / WEIGHTS_FILE).is_file() else _file_in(folder) or path
    if not file.name.endswith(_SUFFIXES) or file.is_dir():
        raise UsageError(
            f"--weights {source} holds no weights. Give a run that saved its {WEIGHTS_FILE}, a folder with "
            f"{' or '.join(_FOLDER_FILES)}, or a {', '.join(_SUFFIXES)} file."
        )
    return file


def _mirrored(source: str, cache_dir: Path) -> Path:
    return cache_dir / "weights" / hub.mirrored_name(source, ".safetensors")


def fetch_weights(
    source: str, model: str | None, cache_dir: Path, mirrors: Sequence[str] = (), progress: Progress = silent
) -> Path:
    """Return the file that a name stands for. A copy from a mirror outranks the hub."""
    check_name(source, model)
    copy = _mirrored(source, cache_dir)
    if source == "imagenet" or mirrors or copy.is_file():
        hashes = (HUB_SHA256[source],) if source in HUB_SHA256 else ()
        file = IMAGENET if source == "imagenet" else RemoteFile(copy.name, (), hashes)
        return fetch([file], copy.parent, mirrors=mirrors, progress=progress)[0]
    for name, shards in _FOLDER_FILES.items():
        if found := _file_in(hub.snapshot(source, name, name + INDEX, shards, PREPROCESSOR, progress=progress)):
            return found
    raise UsageError(f"--weights {source}: the hub has no {' or '.join(_FOLDER_FILES)} under that name.")


def check_name(source: str, model: str | None) -> None:
    """Refuse a name that stands for no download, or for one that cannot fit the model, if there is one."""
    name, kind = hub.repository(source), model and models.parse(model).kind
    if source != "imagenet" and not is_hub_name(source):
        example = PUBLISHED.get(model or "", "timm/NAME")
        raise UsageError(f"--weights {source}: no such file or run, and not a hub name such as {example}.")
    if model is None or (source, model) == ("imagenet", IMAGENET_MODEL):
        return
    if source == "imagenet":
        raise UsageError(f"--weights imagenet is for {IMAGENET_MODEL}. For resnet50, use timm/resnet50.a1_in1k.")
    if name.startswith("timm/") and kind in ("built-in", "timm"):
        # Many of timm's architectures differ in nothing that has weights, so only the names can tell. Of the built-in
        # models, only the ResNets are laid out as timm's.
        own = name.removeprefix("timm/").partition(".")[0]
        if own != model.removeprefix("timm:").partition(".")[0] or not model.startswith(("resnet", "timm:")):
            other = ", or --weights imagenet" if model == IMAGENET_MODEL else ""
            raise UsageError(f"--weights {source} does not fit the model {model}. Use --model timm:{own}{other}.")
    elif kind == "built-in" and (model not in PUBLISHED or name in {*PUBLISHED.values()} - {PUBLISHED[model]}):
        hint = f" Its own is {PUBLISHED[model]}." if model in PUBLISHED else ""
        raise UsageError(f"--weights {source}: no such file or run, and as a hub name it does not fit {model}.{hint}")
