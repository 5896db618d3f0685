"""Loss scaling for fp16. Keras' own looks at replica 0 alone, so an overflow elsewhere ruins the model."""

from typing import Any, NamedTuple

import tensorflow as tf

INITIAL_SCALE = 2.0**15
STEPS_TO_DOUBLE = 2000


class LossScale(NamedTuple):
    scale: Any
    good_steps: Any  # since the scale last changed
    skipped_steps: Any


def initial(setting: str) -> LossScale:
    scale = INITIAL_SCALE if setting == "dynamic" else float(setting)
    return LossScale(tf.constant(scale), tf.constant(0), tf.constant(0))


def overflow(gradients: list[Any]) -> Any:
    """1.0 if any of this replica's gradients is not finite, else 0.0."""
    finite = tf.reduce_all([tf.reduce_all(tf.math.is_finite(gradient)) for gradient in gradients])
    return 1 - tf.cast(finite, tf.float32)


def after_step(state: LossScale, applied: Any, setting: str) -> LossScale:
    skipped = state.skipped_steps + tf.cast(~applied, tf.int32)
    if setting != "dynamic":
        return state._replace(skipped_steps=skipped)
    good = tf.where(applied, state.good_steps + 1, 0)
    grown = tf.where(good == STEPS_TO_DOUBLE, tf.minimum(state.scale * 2, 2.0**64), state.scale)
    return LossScale(tf.where(applied, grown, state.scale / 2), good % STEPS_TO_DOUBLE, skipped)
