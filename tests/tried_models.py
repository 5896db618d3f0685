"""Users' models and pipelines that would give a false figure if they were taken on trust."""

import random
from collections import namedtuple
from types import SimpleNamespace

import numpy as np

TOKENS, LENGTH = 12, 40


def ids(batch_size, split):
    return np.random.default_rng(len(split)).integers(TOKENS, size=(6, batch_size, LENGTH + 1))


def ignoring_a_prompt(targets):
    """Row r has its first 4r targets ignored, so rows weigh unequally."""
    return np.where(np.arange(LENGTH) < 4 * np.arange(len(targets))[:, None], -100, targets)


def batches_of(kind, batch_size, split):
    rows = ids(batch_size, split)
    return {
        "next": [(batch[:, :-1], batch[:, 1:]) for batch in rows],
        "same": [(batch[:, :-1], ignoring_a_prompt(batch[:, :-1])) for batch in rows],
        "tags": [(batch[:, :-1], batch[:, :-1] % 3) for batch in rows],
    }[kind]


def as_dataset(kind, batch_size, split):
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices(
        tuple(map(np.stack, zip(*batches_of(kind, batch_size, split), strict=True)))
    )


def torch_next(batch_size, split):
    return batches_of("next", batch_size, split)


def torch_same(batch_size, split):
    return batches_of("same", batch_size, split)


def torch_tags(batch_size, split):
    return batches_of("tags", batch_size, split)


def tensorflow_next(batch_size, split):
    return as_dataset("next", batch_size, split)


def tensorflow_same(batch_size, split):
    return as_dataset("same", batch_size, split)


def tensorflow_tags(batch_size, split):
    return as_dataset("tags", batch_size, split)


def tensorflow_bigram():
    import keras

    return keras.Sequential([keras.Input((None,), dtype="int64"), keras.layers.Embedding(TOKENS, TOKENS)])


def tensorflow_peeking():
    import keras

    model = tensorflow_bigram()
    model.add(keras.layers.Conv1D(TOKENS, 3, padding="same"))
    return model


def tensorflow_peeking_in_training():
    """Its dropout draws without Keras' generators, and what it sees ahead passes through weights that start at zero."""
    import keras
    import tensorflow as tf

    class Mix(keras.layers.Conv1D):
        def call(self, x, training=False):
            return tf.nn.dropout(x, 0.1) + super().call(x) if training else x

    model = tensorflow_bigram()
    model.add(Mix(TOKENS, 3, padding="same", kernel_initializer="zeros"))
    return model


def tensorflow_causal_with_dropout():
    model = tensorflow_peeking_in_training()
    model.layers[-1].padding = "causal"
    return model


def tensorflow_attention():
    import keras

    inputs = keras.Input((LENGTH,), dtype="int64")
    x = keras.layers.Embedding(TOKENS, 8)(inputs)
    x = keras.layers.MultiHeadAttention(2, 4)(x, x, use_causal_mask=True)
    return keras.Model(inputs, keras.layers.Dense(TOKENS)(x))


def module(forward, **parts):
    """Return a module with these submodules, whose `forward` takes it and the inputs."""
    import torch

    model = type("Net", (torch.nn.Module,), {"forward": forward})()
    for name, part in parts.items():
        setattr(model, name, part)
    return model


def torch_bigram():
    import torch

    return torch.nn.Embedding(TOKENS, TOKENS)


def torch_padded():
    """Token 0 is padding, whose row of zeros gives logits of zero."""
    import torch

    return torch.nn.Embedding(TOKENS, TOKENS, padding_idx=0)


def torch_splitting(batch_size, split):
    """It draws its split itself, and its labels are noise: only a leak scores above chance."""
    order = np.random.permutation(128)[slice(64) if split == "train" else slice(64, None)]
    inputs, labels = np.eye(128, dtype=np.float32)[order], np.random.default_rng(0).integers(8, size=128)[order]
    return [(inputs[at : at + batch_size], labels[at : at + batch_size]) for at in range(0, 64, batch_size)]


def tensorflow_splitting(batch_size, split):
    import tensorflow as tf

    (whole,) = torch_splitting(64, split)
    return tf.data.Dataset.from_tensor_slices(whole).batch(batch_size)


def tensorflow_two_heads():
    import keras

    inputs = keras.Input((8, 8, 1))
    x = keras.layers.Flatten()(inputs)
    return keras.Model(inputs, {"aux": keras.layers.Dense(10)(x), "logits": keras.layers.Dense(10)(x)})


def torch_peeking(when=lambda model: True):
    """Its convolution sees one token ahead, through weights that start at zero."""
    import torch

    def forward(self, x):
        x = self.table(x)
        return x + self.mix(x.mT).mT if when(self) else x

    mix = torch.nn.Conv1d(TOKENS, TOKENS, 3, padding=1)
    torch.nn.init.zeros_(mix.weight)
    return module(forward, table=torch_bigram(), mix=mix)


def torch_peeking_in_training():
    return torch_peeking(lambda model: model.training)


def classifier(finish, outputs=10):
    """A model of digits that returns `finish(itself, features, logits)`."""
    from torch import nn

    def forward(self, x):
        features = self.body(x)
        return finish(self, features, self.head(features))

    body = nn.Sequential(nn.Flatten(), nn.Linear(64, 16), nn.BatchNorm1d(16), nn.Dropout(0.1))
    return module(forward, body=body, head=nn.Linear(16, outputs), other=nn.Linear(16, outputs))


def with_logits_field():
    return classifier(lambda _, features, logits: SimpleNamespace(loss=None, features=features, logits=logits))


def with_mapping():
    return classifier(lambda _, features, logits: {"features": features, "out": logits})


def with_tuple():
    return classifier(lambda _, features, logits: (logits, features, None))


def with_auxiliary_head():
    both = namedtuple("Both", ["logits", "aux"])
    return classifier(lambda self, x, logits: both(logits, self.other(x)) if self.training else logits)


def features_first():
    return classifier(lambda _, features, logits: (features, logits))


def no_tensor():
    return classifier(lambda _, features, logits: logits.tolist())


def sigmoid_by_hand():
    return classifier(lambda _, features, logits: 1 / (1 + (-logits).exp()))


def small_positive_logits():
    return classifier(lambda _, features, logits: logits / 8 + 0.5)


def softmax_in_training():
    return classifier(lambda self, features, logits: logits.softmax(1) if self.training else logits)


def own_training_step():
    model = with_tuple()
    model.training_step = lambda batch: None
    return model


def skips_at_random():
    return classifier(lambda self, x, logits: logits + self.other(x) if random.random() < 0.5 else logits)


def takes_an_fft():
    import torch

    return classifier(lambda _, features, logits: torch.fft.fft(logits).real)


def checkpointed(reentrant):
    """Its second head is under a checkpoint."""
    from torch.utils.checkpoint import checkpoint

    return classifier(lambda self, x, logits: logits + checkpoint(self.other, x, use_reentrant=reentrant))


def reentrant():
    return checkpointed(True)


def not_reentrant():
    return checkpointed(False)


def frozen_encoder():
    import torch

    def forward(self, x):
        with torch.inference_mode():
            features = self.encoder.eval()(x[:, 0])
        return self.head(features.clone().mean(1))

    encoder = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).requires_grad_(False)
    return module(forward, encoder=encoder, head=torch.nn.Linear(8, 10))


def recurrent():
    from torch import nn

    return module(lambda self, x: self.lstm(x[:, 0])[0][:, -1], lstm=nn.LSTM(8, 10, batch_first=True))


def mixture_of_experts():
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2}
    return MixtralForCausalLM(MixtralConfig(vocab_size=TOKENS, num_hidden_layers=1, **sizes, **experts))


def padded_rows(split):
    """Row r ends in 4r tokens of padding, which is 0."""
    rows = ids(8, split)[0].clip(min=1)
    return np.where(np.arange(LENGTH + 1) > LENGTH - 4 * np.arange(8)[:, None], 0, rows)


def torch_padded_sentences(batch_size, split):
    return [(padded_rows(split), np.arange(8) % 3)]


def tensorflow_padded_next(batch_size, split):
    import tensorflow as tf

    rows = padded_rows(split)
    return tf.data.Dataset.from_tensors((rows[:, :-1], rows[:, 1:]))


def tensorflow_masking():
    import keras

    inputs = keras.Input((None,), dtype="int64")
    x = keras.layers.Embedding(TOKENS, 8, mask_zero=True, embeddings_initializer="he_normal")(inputs)
    x = keras.layers.MultiHeadAttention(2, 4)(x, x, use_causal_mask=True)
    return keras.Model(inputs, keras.layers.Dense(TOKENS)(x))


def bert_classifier():
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    return BertForSequenceClassification(BertConfig(vocab_size=TOKENS, num_labels=3, initializer_range=0.5, **sizes))


def encoder_decoder():
    from transformers import BartConfig, BartForConditionalGeneration

    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1}
    return BartForConditionalGeneration(BartConfig(vocab_size=TOKENS, **sizes))


def tensorflow_unlike_outputs():
    import keras

    inputs = keras.Input((8, 8, 1))
    x = keras.layers.Flatten()(inputs)
    return keras.Model(inputs, [keras.layers.Dense(10)(x), keras.layers.Dense(4)(x)])


def tensorflow_whole_numbers():
    import keras

    return keras.Sequential([keras.Input((8, 8, 1), dtype="int32"), keras.layers.Flatten(), keras.layers.Dense(10)])


def tensorflow_without_biases():
    """It returns zeros for a row of padding, whatever its weights."""
    import keras

    layers = [keras.layers.Embedding(TOKENS, 4, mask_zero=True), keras.layers.SimpleRNN(4, return_sequences=True)]
    return keras.Sequential([keras.Input((None,), dtype="int64"), *layers, keras.layers.Dense(TOKENS, use_bias=False)])
