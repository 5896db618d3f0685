"""Find scored examples that the training part has too: images and rows by digest, texts by their passages."""

import hashlib
from collections.abc import Callable, Hashable, Iterator

import numpy as np

from gpubench.errors import DataError

MOST_COPIED_TEXT = 0.05  # unrelated texts share a little: quotations, headings, licences
RARE = 4  # a passage that a text has more often than this is its boilerplate or refrain, and no sign of a copy
_CHANCE_SHARE = 0.1  # of a small sample of categories, which may show no repeats of its own
_SAMPLED_PASSAGES = 1 << 16
_TOKENS_AT_ONCE = 1 << 12
_ODD = 0x9E3779B97F4A7C15  # 2**64 over the golden ratio, the usual multiplier for spreading bits


def without_copies(
    rows: dict[str, list[int]], digest: Callable[[int], Hashable]
) -> tuple[dict[str, list[int]], dict[str, str]]:
    """Return the splits without the training examples that are also scored, and a warning if there were any.

    The copies are removed from training, not from scoring, so that the test part stays as the user gave it.
    """
    scored = {digest(row) for name, part in rows.items() if name != "train" for row in part}
    kept = [row for row in rows.get("train", []) if digest(row) not in scored]
    if not (copies := len(rows.get("train", [])) - len(kept)):
        return rows, {}
    if not kept:
        raise DataError(
            f"All {copies:,} training examples are in the test or validation part too, so the score would be too high. "
            "Give each part examples of its own."
        )
    message = f"Left out {copies:,} training example(s): the test or validation part has exact copies of them."
    return rows | {"train": kept}, {"copies-left-out": message}


def has_few_values(inputs: np.ndarray) -> bool:
    """Return whether examples are a few categories each. Images and measurements never repeat by chance."""
    sample = inputs[:: max(1, len(inputs) // 4096)]
    return inputs.ndim <= 2 and inputs[0].size <= 256 and all(len(np.unique(column)) <= 32 for column in sample.T)


def repeat_by_chance(learned: np.ndarray, scored: np.ndarray) -> bool:
    """Return whether these digests are of inputs with few possible values, such as answers to a questionnaire.

    A fresh example then equals a training example about as often as those equal one another (Good, 1953).
    """
    counts = np.unique(learned, return_counts=True)[1]
    expected = counts[counts > 1].sum() / len(learned)
    # Under 5%, repeats are more likely mistakes than chance. The factor of 2 allows for sampling noise.
    return bool(expected > 0.05 and np.isin(scored, learned).sum() <= 2 * expected * len(scored))


class SampledInputs:
    """The first inputs of one part of a custom pipeline, which has no files to compare."""

    def __init__(self) -> None:
        self.digests: list[bytes] = []
        self._small_batches: list[np.ndarray] = []

    def add(self, batch: np.ndarray) -> None:
        """Take a batch in. A blank example, whose values are all equal, is left out: any two parts may have one."""
        if not batch.size:
            return
        rows = (row for row in batch if row.size == 1 or (row != row.flat[:1]).any())
        self.digests += [hashlib.sha256(row.tobytes()).digest() for row in rows]
        if has_few_values(batch[:1]):  # for one example, that depends only on its shape
            self._small_batches.append(batch.reshape(len(batch), -1).copy())

    def copies_in(self, scored: "SampledInputs") -> int:
        """Return how many scored examples are among these; 0 if these are all equal, or repeat by chance."""
        if len(set(self.digests)) < 2:
            return 0
        learned, tested = np.array(self.digests), np.array(scored.digests, "S32")
        copies = int(np.isin(tested, learned).sum())
        categorical = self._small_batches and has_few_values(np.concatenate(self._small_batches))
        by_chance = categorical and (copies <= _CHANCE_SHARE * len(tested) or repeat_by_chance(learned, tested))
        return 0 if by_chance else copies


def sample_passages(tokens: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the lowest digests of a text's passages, sorted, and how often each occurs.

    The lowest are a fair sample that does not grow with the text, and that picks the same passages in any copy.
    """
    sample, found, waiting = np.zeros(0, np.int64), [], 0
    for digests in _passage_digests(tokens, length):
        found.append(np.unique(digests if len(sample) < _SAMPLED_PASSAGES else digests[digests < sample[-1]]))
        if (waiting := waiting + len(found[-1])) > len(sample):
            sample, found, waiting = np.unique(np.concatenate([sample, *found]))[:_SAMPLED_PASSAGES], [], 0
    sample = np.unique(np.concatenate([sample, *found]))[:_SAMPLED_PASSAGES]
    return sample, count_passages(tokens, length, sample)


def count_passages(tokens: np.ndarray, length: int, wanted: np.ndarray) -> np.ndarray:
    """Return how often a text has each of the passages whose sorted digests are `wanted`."""
    counts = np.zeros(len(wanted), np.int64)
    for digests in _passage_digests(tokens, length) if len(wanted) else ():
        possible = digests[digests <= wanted[-1]]
        places = np.searchsorted(wanted, possible)
        np.add.at(counts, places[wanted[places] == possible], 1)
    return counts


def _passage_digests(tokens: np.ndarray, length: int) -> Iterator[np.ndarray]:
    """Yield an int64 digest of every run of `length` tokens, which must be a power of 2."""
    for start in range(0, len(tokens) - length + 1, _TOKENS_AT_ONCE):
        digests, span = np.array(tokens[start : start + _TOKENS_AT_ONCE + length - 1], np.uint64) + np.uint64(1), 1
        while span < length:  # each round joins the digests of two neighbouring runs
            mixed = digests[:-span] * np.uint64(_ODD)
            digests = ((mixed ^ (mixed >> np.uint64(32))) + digests[span:]) * np.uint64(_ODD + 2 * span)
            span *= 2
        yield digests.view(np.int64)
