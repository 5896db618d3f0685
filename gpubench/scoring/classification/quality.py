"""Compute loss, accuracy, AUCs and ROC curves from a model's outputs and the labels."""

import heapq
import math
from collections.abc import Iterator, Sequence

import numpy as np

from gpubench.errors import RunError
from gpubench.result import ClassQuality, Notice, Quality, RocCurves
from gpubench.scoring.classification import auc

MAX_CURVES = 20
CURVE_POINTS = 200
DIVERGED = "Training may have diverged: try a lower --lr, or --precision fp32."
_SMALLEST = float(np.finfo(np.float64).eps)  # replaces a probability of 0, whose loss is infinite


def score(
    scores: np.ndarray,
    labels: np.ndarray,
    classes: Sequence[str],
    *,
    split: str,
    split_examples: int | None = None,
    groups: np.ndarray | None = None,
    logits: bool = True,
    intervals: bool = True,
) -> Quality:
    """Score [n, classes] outputs against labels: int [n], or 0/1 [n, classes] for multi-label data.

    With `logits=False` multi-label outputs are ranked as they are, and have a loss only if all lie within 0 to 1.
    `groups` [n] names examples that are not independent, such as a patient's: intervals resample them whole.
    """
    _validate(scores, labels, classes)
    single = labels.ndim == 1
    positives = np.bincount(labels, minlength=len(classes)) if single else np.count_nonzero(labels, axis=0)
    with_auc = [index for index, count in enumerate(positives) if 0 < count < len(labels)]
    columns = (column for _, column in _columns(scores, labels))
    if not (intervals and with_auc):
        method, (estimates, mean) = None, auc.without_intervals(columns)
    elif groups is None:
        method, (estimates, mean) = "DeLong", auc.delong(columns, len(labels))
    else:
        method, (estimates, mean) = "patient bootstrap", auc.bootstrap(columns, groups)
    found = dict.fromkeys(range(len(classes)), auc.AucEstimate()) | dict(zip(with_auc, estimates, strict=True))
    # Two classes share one ROC curve, so the mean has the same interval. Their AUCs differ only by rounding.
    if single and len(classes) == 2 and math.isclose(found[0].value or 0, found[1].value or 0):
        mean = found[0]
    places = _true_class_ranks(scores, labels) if single else None
    return Quality(
        split=split,
        examples=len(labels),
        split_examples=split_examples,
        loss=_loss(scores, labels, logits),
        accuracy=None if places is None else float(np.mean(places == 0)),
        top5_accuracy=None if places is None or len(classes) <= 5 else float(np.mean(places < 5)),
        mean_auc=mean.value,
        mean_auc_low=mean.low,
        mean_auc_high=mean.high,
        interval_method=method,
        classes=[
            ClassQuality(name=name, positives=int(count), auc=estimate.value, low=estimate.low, high=estimate.high)
            for name, count, estimate in zip(classes, positives, found.values(), strict=True)
        ],
    )


def probabilities(logits: np.ndarray, multi_label: bool) -> np.ndarray:
    """Convert logits to float64 probabilities: by sigmoid for multi-label data, otherwise by softmax."""
    values = np.array(logits, np.float64)
    if multi_label:
        return np.exp(-np.logaddexp(0, -values))
    values -= values.max(axis=1, keepdims=True)
    np.exp(values, out=values)
    values /= values.sum(axis=1, keepdims=True)
    return values


def roc_curves(scores: np.ndarray, labels: np.ndarray, classes: Sequence[str]) -> RocCurves:
    """Return downsampled one-vs-rest ROC curves in class order, for up to MAX_CURVES classes with the lowest AUCs."""
    areas = ((auc.exact(*column), index, column) for index, column in _columns(scores, labels))
    worst = {index: column for _, index, column in heapq.nsmallest(MAX_CURVES, areas)}
    return RocCurves(curves={classes[index]: _curve(*worst[index]) for index in sorted(worst)})


def chance_notice(quality: Quality) -> Notice | None:
    """Return a warning if sampling noise could explain the model's lead over guessing."""
    if quality.accuracy is not None:
        commonest = max((label.positives for label in quality.classes), default=0) / quality.examples
        noise = auc.Z95 * math.sqrt(commonest * (1 - commonest) / quality.examples)
        if not noise or quality.accuracy > commonest + noise:  # with one class, nothing can beat guessing it
            return None
        figure = f"accuracy {quality.accuracy:.3f}"
        guessing = f"the {commonest:.3f} of always guessing the commonest class"
    elif quality.mean_auc_low is not None and quality.mean_auc_low <= 0.5:
        figure, guessing = f"mean AUC {quality.mean_auc:.3f}", "0.5"
    else:
        return None
    return Notice(
        "at-chance",
        f"The model is no better than chance: on {quality.examples:,} examples, {figure} is not clearly above "
        f"{guessing}. Train for longer, or check the learning rate and the labels.",
    )


def _validate(scores: np.ndarray, labels: np.ndarray, classes: Sequence[str]) -> None:
    shape = (len(labels), len(classes))
    if scores.shape != shape or labels.shape not in (shape, shape[:1]):
        raise RunError(
            f"Cannot score outputs of shape {scores.shape} against labels of shape {labels.shape} "
            f"for {len(classes)} classes."
        )
    limit = len(classes) - 1 if labels.ndim == 1 else 1
    if labels.min() < 0 or labels.max() > limit:
        raise RunError(f"Labels run from {labels.min()} to {labels.max()}; they must lie within 0 to {limit}.")
    check_finite(scores)


def check_finite(outputs: np.ndarray) -> None:
    """Raise unless every example's outputs are finite."""
    broken = np.flatnonzero(~np.isfinite(outputs).reshape(len(outputs), -1).all(axis=1))
    if len(broken):
        examples = f"{len(broken):,} of {len(outputs):,} examples (the first is number {broken[0] + 1})"
        raise RunError(f"The model's outputs are not finite for {examples}. {DIVERGED}", kind="non-finite-scores")


def _true_class_ranks(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the rank of each example's true class, from 0. Ties go to the earlier class, as in argmax."""
    own = np.take_along_axis(scores, labels[:, None], axis=1)
    earlier = np.arange(scores.shape[1]) < labels[:, None]
    return np.count_nonzero((scores > own) | ((scores == own) & earlier), axis=1)


def _loss(scores: np.ndarray, labels: np.ndarray, logits: bool) -> float | None:
    if labels.ndim == 1:
        own = scores[np.arange(len(labels)), labels]
        return float(np.mean(np.logaddexp.reduce(scores, axis=1, dtype=np.float64) - own))
    scores = scores.astype(np.float64)
    if logits:
        return float(np.logaddexp(0, np.where(labels, -scores, scores)).mean())
    if scores.min() < 0 or scores.max() > 1:
        return None
    return float(-np.log(np.maximum(np.where(labels, scores, 1 - scores), _SMALLEST)).mean())


def _columns(scores: np.ndarray, labels: np.ndarray) -> Iterator[tuple[int, auc.Column]]:
    """Yield each class that has an AUC: its index, values that rank as its probabilities do, and its positives.

    Multi-label logits are used as they are, because the sigmoid preserves their order.
    """
    softmax = labels.ndim == 1 and scores.shape[1] > 1
    for index, column in enumerate(_log_odds(scores) if softmax else scores.T):
        positive = labels == index if labels.ndim == 1 else labels[:, index] != 0
        if positive.any() and not positive.all():
            yield index, (column.astype(np.float64), positive)


def _log_odds(scores: np.ndarray) -> Iterator[np.ndarray]:
    """Yield, per class, log(p / (1 - p)) of the softmax.

    It ranks as p does, but is never rounded to a tie at 0 or 1.
    """
    winner, top = scores.argmax(axis=1), scores.max(axis=1).astype(np.float64)
    log_losers = np.full(len(scores), -np.inf)  # the other classes' summed weight, where the winner's is 1
    for index, column in enumerate(scores.T):
        log_losers = np.logaddexp(log_losers, np.where(winner == index, -np.inf, column - top))
    losers = np.exp(log_losers)
    for index, column in enumerate(scores.T):
        own = column - top
        odds = own - np.log1p(np.maximum(losers - np.exp(own), 0))
        yield np.where(winner == index, -log_losers, odds)


def _curve(scores: np.ndarray, positive: np.ndarray) -> tuple[list[float], list[float]]:
    """Return the false and true positive rates of a ROC curve, at up to CURVE_POINTS points."""
    order = np.argsort(-scores)
    ends = np.append(np.flatnonzero(np.diff(scores[order])), len(order) - 1)  # tied scores make one point
    hits = np.cumsum(positive[order])[ends]
    true = np.append(0, hits / hits[-1])
    false = np.append(0, (ends + 1 - hits) / (len(order) - hits[-1]))
    # Sample evenly along the curve, not along an axis, to keep the steep start of a good curve.
    after = np.searchsorted(true + false, np.linspace(0, 2, CURVE_POINTS // 2))
    kept = np.unique(np.concatenate([after, np.maximum(after - 1, 0)]))
    return false[kept].round(5).tolist(), true[kept].round(5).tolist()
