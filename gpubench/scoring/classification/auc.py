"""Compute the exact area under a ROC curve (AUC), with 95% intervals for each class and for their mean."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

Z95 = 1.959964  # the normal distribution's 97.5th percentile
RESAMPLES = 1000  # the sampling error of an interval's ends is then about 2% of its width
_SEED = 0  # fixed, so that the same scores always get the same interval
_CELLS_AT_ONCE = 1_000_000  # resamples x examples held in memory
# Both methods estimate variance from the misranked cases and the untied ones, and are unreliable with fewer than
# about ten of either.
_FEW_ERRORS = 10

# A class that has positives and negatives: every example's score, and whether it is a positive.
Column = tuple[np.ndarray, np.ndarray]
_Plain = tuple[float, float, float]  # an AUC, and the ends of its interval before any widening


class AucEstimate(NamedTuple):
    """An AUC or a mean AUC, with its 95% interval."""

    value: float | None = None
    low: float | None = None
    high: float | None = None


def exact(scores: np.ndarray, positive: np.ndarray) -> float:
    """Return the share of positive-negative pairs ranked correctly, with ties as half."""
    return float(share_below(scores[positive], scores[~positive]).mean())


def without_intervals(columns: Iterable[Column]) -> tuple[list[AucEstimate], AucEstimate]:
    """Return each class's AUC and their mean, without intervals."""
    aucs = [exact(*column) for column in columns]
    return [AucEstimate(auc) for auc in aucs], AucEstimate(float(np.mean(aucs)) if aucs else None)


def delong(columns: Iterable[Column], examples: int) -> tuple[list[AucEstimate], AucEstimate]:
    """Return estimates for each class and the mean, for independent examples (DeLong et al., Biometrics 1988)."""
    plain, wide = [], []
    summed = np.zeros(examples)  # adding the classes' terms example by example keeps their covariance
    for scores, positive in columns:
        beaten, terms = share_below(scores[positive], scores[~positive]), np.empty(examples)
        terms[positive] = _error_terms(beaten)
        terms[~positive] = -_error_terms(share_below(scores[~positive], scores[positive]))
        summed += terms
        plain.append(_logit_interval(float(beaten.mean()), terms))
        wide.append(_widened(plain[-1], (scores, positive), np.arange(examples)))
    mean = float(np.mean([auc for auc, _, _ in plain]))
    return wide, _widened_mean(_logit_interval(mean, summed / len(wide)), plain, wide)


def bootstrap(columns: Iterable[Column], groups: np.ndarray) -> tuple[list[AucEstimate], AucEstimate]:
    """Return estimates for each class and the mean, from a percentile bootstrap over whole groups."""
    distinct, group_of = np.unique(groups, return_inverse=True)
    counts = _draw_counts(len(distinct))
    plain, wide, resampled = [], [], []
    for column in columns:
        auc, draws = exact(*column), _resampled_aucs(*column, group_of, counts)
        plain.append(_percentile_interval(auc, draws))
        wide.append(_widened(plain[-1], column, group_of))
        # A resample without this class's AUC uses the observed one, so that every mean covers the same classes.
        resampled.append(np.nan_to_num(draws, nan=auc))
    mean = float(np.mean([auc for auc, _, _ in plain]))
    return wide, _widened_mean(_percentile_interval(mean, np.mean(resampled, axis=0)), plain, wide)


def share_below(scores: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return, for each score, the share of `others` below it, with ties as half."""
    ordered = np.sort(others)
    below = ordered.searchsorted(scores, "left")
    tied = (ordered.take(below, mode="clip") == scores).any()  # ties are rare, and searching is most of the cost
    return (below + (ordered.searchsorted(scores, "right") if tied else below)) / (2 * len(ordered))


def _error_terms(shares: np.ndarray) -> np.ndarray:
    """Return terms whose squares add up to the unbiased variance of the shares' mean."""
    return (shares - shares.mean()) / math.sqrt(len(shares) * max(len(shares) - 1, 1))


def _logit_interval(auc: float, terms: np.ndarray) -> _Plain:
    """Add a normal interval on the log-odds scale. The squares of `terms` add up to the variance.

    It stays within 0 to 1, and is skewed like the error of a high AUC.
    """
    if not 0 < auc < 1:
        return auc, auc, auc
    factor = math.exp(Z95 * math.sqrt(np.square(terms).sum()) / (auc * (1 - auc)))
    return auc, auc / (auc + (1 - auc) * factor), auc / (auc + (1 - auc) / factor)


def _draw_counts(groups: int) -> np.ndarray:
    """Return how often each resample draws each group, as [resamples, groups]."""
    random = np.random.default_rng(_SEED)
    counts = np.empty((RESAMPLES, groups), np.uint8)  # a count is about Poisson(1): never near 255
    for row in counts:
        row[:] = np.bincount(random.integers(groups, size=groups), minlength=groups)
    return counts


def _resampled_aucs(scores: np.ndarray, positive: np.ndarray, group_of: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the AUC of each resample, or NaN. A resample only reweights examples, so one sort serves all."""
    order = np.argsort(scores[~positive])
    negatives, negative_groups = scores[~positive][order], group_of[~positive][order]
    below, through = (negatives.searchsorted(scores[positive], side) for side in ("left", "right"))
    aucs = []
    at_once = max(1, _CELLS_AT_ONCE // len(scores))
    for start in range(0, len(counts), at_once):
        weights = counts[start : start + at_once]
        passed = np.zeros((len(weights), len(negatives) + 1), np.int32)
        np.cumsum(weights.take(negative_groups, axis=1), axis=1, dtype=np.int32, out=passed[:, 1:])
        positives = weights.take(group_of[positive], axis=1).astype(np.float64)
        wins = (positives * (passed.take(below, axis=1) + passed.take(through, axis=1))).sum(axis=1) / 2
        pairs = positives.sum(axis=1) * passed[:, -1]
        aucs.append(np.divide(wins, pairs, out=np.full(len(weights), np.nan), where=pairs > 0))
    return np.concatenate(aucs)


def _percentile_interval(auc: float, draws: np.ndarray) -> _Plain:
    low, high = np.nanpercentile(draws, [2.5, 97.5]).tolist()
    return auc, low, high


def _widened_mean(mean: _Plain, plain: list[_Plain], wide: list[AucEstimate]) -> AucEstimate:
    """Add the widening of the classes' intervals to the mean's, in quadrature."""
    before, after = (each[:, 1:] - each[:, :1] for each in (np.array(plain), np.array(wide)))
    # Skews cancel out in a mean, so each class's larger widening is applied to both ends.
    added = np.maximum(after**2 - before**2, 0).max(axis=1).sum() / len(wide) ** 2
    down, up = (math.sqrt((end - mean[0]) ** 2 + added) for end in mean[1:])
    return AucEstimate(mean[0], max(0.0, mean[0] - down), min(1.0, mean[0] + up))


def _widened(plain: _Plain, column: Column, group_of: np.ndarray) -> AucEstimate:
    """Return a class's estimate, extended to cover Newcombe's interval if few groups are misranked or untied."""
    (scores, positive), auc, ends = column, plain[0], list(plain)
    values, counts = np.unique(scores, return_counts=True)
    kinds = positive, ~positive, scores != values[counts.argmax()]  # the last differ from the commonest score
    positives, negatives, untied = (int(np.count_nonzero(np.bincount(group_of[kind]))) for kind in kinds)
    misranked = min(positives, negatives) * min(auc, 1 - auc)
    if min(misranked, untied) < _FEW_ERRORS:
        ends += [_score_bound(auc, positives, negatives, outside) for outside in (0.0, 1.0)]
    return AucEstimate(auc, min(ends), max(ends))


def _score_bound(observed: float, positives: int, negatives: int, outside: float) -> float:
    """Return one end of Newcombe's score interval (Statistics in Medicine 2006), found by bisection.

    It uses the variance at the candidate AUC instead of the sample's, so the interval keeps a realistic width with
    one positive, a perfect ranking or scores that are all tied.
    """
    pairs, size = positives * negatives, (positives + negatives) / 2 - 1
    inside = observed
    for _ in range(40):
        auc = (inside + outside) / 2
        variance = auc * (1 - auc) * (1 + size * ((1 - auc) / (2 - auc) + auc / (1 + auc))) / pairs
        if (auc - observed) ** 2 <= Z95**2 * variance:
            inside = auc
        else:
            outside = auc
    return inside
