"""Add a trace's operations up by kind. One table knows the names that the engines, compilers and CUDA use."""

import re
from collections import defaultdict
from collections.abc import Mapping

from msgspec import Struct

# The first match in a lower-cased name counts. Kinds that are built from plain operations come first, and are known by
# the scope or the call around those; a convolution's kernel may be called a gemm.
_KINDS = {
    "all-reduce": r"nccl|all_?reduce|collective|gloo",
    "fused by the compiler": r"^(?!gemm_|\w*ynn_)\w*fusion|^triton_(?!tem)|^wrapped_|^compiled",
    "optimizer": r"optimizer|resourceapply|multi_tensor|foreach",
    "attention": r"attention|flash|fmha|sdpa",
    "normalisation": r"(batch|layer|group|rms)_?norm|[/_]norm\d*/|bn_(fw|bw)",
    "dropout": r"dropout|bernoulli|aten::randint",
    "loss": r"cross_?entropy|nll_?loss|log_?softmax|mse_?loss|logistic_loss",
    "convolution": r"conv[123]d[^/]*$|convolution[^/]*$|fprop|dgrad|wgrad|winograd|scudnn",
    "matrix product": r"(matmul|gemm|gemv|einsum)[^/]*$|^dot|nvjet|aten::(linear|\w*mm)$|mmbackward|^triton_tem"
    r"|^gpubench::product",
    "library calls under XLA": r"^ynn_fusion",  # the CPU's matrix products, convolutions and sums, which it names alike
    "pooling": r"pool[^/]*$",
    "embedding": r"(embedding|gather|segmentsum)[^/]*$",
    "copies and casts": r"(copy|memcpy|nchwto|nhwcto|transpose|concat|::cat|catback|slice|pack|pad|cast|::to$)[^/]*$",
}
_REST = "element-wise and other"
# The arithmetic that FLOP counts cover, and that tensor cores speed up.
DENSE = ("convolution", "matrix product", "attention")
COMPILED = ("fused by the compiler", "library calls under XLA")
# Each is a pass over memory with little arithmetic, so a compiler gains by joining them.
LIGHT = ("normalisation", "dropout", "loss", "copies and casts", _REST)


class Share(Struct, frozen=True, kw_only=True):
    kind: str
    share: float  # of all operations' time
    seconds: float  # in a step, summed over threads and devices
    largest: str  # the operation that has most of it


def kind_of(name: str) -> str:
    return next((kind for kind, pattern in _KINDS.items() if re.search(pattern, name.lower())), _REST)


def shares(seconds: Mapping[str, float]) -> list[Share]:
    """Given each operation's seconds in a step, by its name in the trace, return the kinds, largest first."""
    by_kind: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for name, time in seconds.items():
        if time > 0:
            by_kind[kind_of(name)][_short(name)] += time
    total = sum(sum(names.values()) for names in by_kind.values())
    found = []
    for kind, names in by_kind.items():
        own = sum(names.values())
        found.append(Share(kind=kind, share=own / total, seconds=own, largest=max(names, key=names.__getitem__)))
    return sorted(found, key=lambda entry: -entry.seconds)


def share_of(found: list[Share], *kinds: str) -> float:
    return sum(entry.share for entry in found if entry.kind in kinds)


def _short(name: str) -> str:
    """Return a name without its scope, its template arguments or its serial number."""
    name = re.split(r"[<(]", name.removeprefix("void ").replace("(anonymous namespace)::", ""))[0]
    return re.sub(r"\.\d+$", "", name.rpartition("/")[2].strip())
