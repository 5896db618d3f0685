"""A user's models, pipelines and losses, for either engine. The points of two classes lie either side of a plane."""

import time

import numpy as np


def points(split, count=256):
    inputs = np.random.default_rng(len(split)).normal(size=(count, 5)).astype(np.float32)
    return inputs, (inputs[:, 0] + inputs[:, 1] > 0).astype(np.int64)


def torch_pipeline(batch_size, split):
    import torch
    from torch.utils import data

    return data.DataLoader(data.TensorDataset(*map(torch.tensor, points(split))), batch_size)


def tensorflow_pipeline(batch_size, split):
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices(points(split)).batch(batch_size)


def sleepy_pipeline(batch_size, split):
    from torch.utils import data

    def slowly(examples):
        time.sleep(0.05)
        return data.default_collate(examples)

    return data.DataLoader(torch_pipeline(batch_size, split).dataset, batch_size, collate_fn=slowly)


def empty_pipeline(batch_size, split):
    return []


def unpaired_pipeline(batch_size, split):
    return [{"inputs": points(split, batch_size)[0]}]


def ragged_pipeline(batch_size, split):
    inputs, targets = points(split, batch_size)
    return [(inputs, targets), (inputs[:, :4], targets)]


def oversized_pipeline(batch_size, split):
    return [points(split, batch_size + 1)]


def torch_linear(input_shape, classes):
    import torch

    return torch.nn.Linear(input_shape[0], classes)


def tensorflow_linear(input_shape, classes):
    import keras

    return keras.Sequential([keras.Input(input_shape), keras.layers.Dense(classes)])


def torch_bag(classes):
    import torch

    return torch.nn.Sequential(torch.nn.Embedding(10, 4), torch.nn.Flatten(), torch.nn.Linear(12, classes))


def tensorflow_bag(classes):
    import keras

    layers = [keras.layers.Embedding(10, 4), keras.layers.Flatten(), keras.layers.Dense(classes)]
    return keras.Sequential([keras.Input((3,), dtype="int64"), *layers])


def lopsided(outputs, targets):
    """It is least where the outputs are 3 above the targets, so a swap of the two shows."""
    return (outputs - targets - 3) ** 2


def squared_chance(logits, labels):
    assert logits.shape == labels.shape == (logits.shape[0], 1)
    return (logits - (2 * labels - 1)) ** 2


def torch_one_output(input_shape):
    return torch_linear(input_shape, 1)


def tensorflow_one_output(input_shape):
    return tensorflow_linear(input_shape, 1)


def torch_drifting_pipeline(batch_size, split):
    """More classes turn up only after the batches that are looked at."""
    inputs, targets = points(split, batch_size)
    return [(inputs, targets)] * 20 + [(inputs, targets + 2)]


def tensorflow_drifting_pipeline(batch_size, split):
    import tensorflow as tf

    inputs, targets = zip(*torch_drifting_pipeline(batch_size, split), strict=True)
    return tf.data.Dataset.from_tensor_slices((np.stack(inputs), np.stack(targets)))


def masked_pipeline(batch_size, split):
    tokens = np.arange(batch_size * 4).reshape(batch_size, 4) % 9
    return [(tokens, np.where(tokens == 3, -1, tokens))]


def prices_pipeline(batch_size, split):
    return [(points(split, batch_size)[0], 500 + 7 * np.arange(batch_size))]


def patchy_pipeline(batch_size, split):
    return [points(split, batch_size), points(split, 2)] * 2


def segmentation_pipeline(batch_size, split):
    images = np.random.default_rng(len(split)).normal(size=(batch_size, 3, 4, 4)).astype(np.float32)
    return [(images, images.argmax(axis=1))]


def torch_segmenter():
    import torch

    return torch.nn.Conv2d(3, 3, 1)


def pixel_loss(outputs, targets):
    import torch

    return torch.nn.functional.cross_entropy(outputs, targets)


def torch_tutorial(classes):
    """A depthwise convolution, flattened as PyTorch's tutorials do it."""
    import torch

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.widen, self.depthwise = torch.nn.Conv2d(1, 8, 1), torch.nn.Conv2d(8, 8, 3, groups=8)
            self.head = torch.nn.Linear(8 * 6 * 6, classes)

        def forward(self, x):
            return self.head(self.depthwise(self.widen(x)).view(len(x), -1))

    return Net()


def large_ids_pipeline(batch_size, split):
    return [(np.full((batch_size, 3), 10), np.arange(batch_size) % 2)]


def leaking_pipeline(batch_size, split):
    return torch_pipeline(batch_size, "train")


def last_rank_scores_pipeline(batch_size, split):
    """Its scored parts are one shard, which goes to the last rank."""
    from torch import distributed

    is_last = not distributed.is_initialized() or distributed.get_rank() == distributed.get_world_size() - 1
    return torch_pipeline(batch_size, split) if is_last or split == "train" else []
