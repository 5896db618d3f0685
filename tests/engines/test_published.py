"""Published checkpoints give, on each engine, the outputs that their own libraries give."""

import csv

import numpy as np
import pytest
from PIL import Image

from gpubench.worker.batches.source import open_source
from gpubench.worker.weights.warm_start import scored_weights


def reference(real_data, name):
    return list(csv.DictReader((real_data / name).read_text().splitlines()))


def loaded(harness, file, **flags):
    model = harness.model_for(weights=str(file), **flags)
    model.write_weights(scored_weights(model, file, print))
    return model


def assert_top_classes(model, folder, rows):
    images = np.stack([np.asarray(Image.open(folder / row["file"]).convert("RGB")) for row in rows])
    batches = np.split(images, len(images) // 10)
    logits = np.concatenate([model.predict(model.batch_of(batch, np.zeros(10, np.int64))) for batch in batches])
    assert logits.argmax(axis=1).tolist() == [int(row["top_class"]) for row in rows]
    np.testing.assert_allclose(logits.max(axis=1), [float(row["top_logit"]) for row in rows], rtol=0, atol=1e-3)


def test_resnet50(harness, real_data, hub_file):
    model = loaded(harness, hub_file("timm/resnet50.a1_in1k", "resnet50"), model="resnet50", batch_size=10)
    assert model.parameters() == 25_557_032
    assert_top_classes(model, real_data / "imagenette", reference(real_data, "imagenette-resnet50-reference.csv"))


def test_vit(harness, real_data, hub_file):
    model = loaded(harness, hub_file("google/vit-base-patch16-224", "vit-base"), model="vit-base", batch_size=10)
    assert model.parameters() == 86_567_656
    assert_top_classes(model, real_data / "imagenette/val", reference(real_data, "imagenette-vit-reference.csv"))


@pytest.mark.parametrize(
    ("name", "parameters"), [("distilbert/distilgpt2", 81_912_576), ("openai-community/gpt2", 124_439_808)]
)
def test_gpt2(name, parameters, harness, real_data, hub_file):
    flags = {"model": name.split("/")[1], "batch_size": 8, "sequence_length": 128}
    model = loaded(harness, hub_file(name, flags["model"]), **flags)
    assert model.parameters() == parameters
    job = harness.job_for(dataset="text", data_dir=str(real_data / "tiny-shakespeare/input.txt"), **flags)
    inputs, targets = open_source(job.config, job.task, job.dataset, "test", training=False).cut(np.arange(8), None)
    rows = [row for row in reference(real_data, "tiny-shakespeare-gpt2-reference.csv") if row["model"] == name]
    assert [" ".join(map(str, window[:5])) for window in inputs] == [row["first_tokens"] for row in rows]
    losses = model.predict(model.batch_of(inputs, targets))
    np.testing.assert_allclose(losses, [float(row["loss"]) for row in rows], rtol=0, atol=1e-3)
