"""Eager PyTorch on the same models, with fused optimizers. It runs in an environment without gpubench.

In its favour: no weight decay, denormals flushed, and one batch that is already normalised.
"""

import json
import sys

import torch
from torch import nn

from benchmarks.contestants.turns import serve


def activated(channels):
    return [nn.BatchNorm2d(channels), nn.ReLU(inplace=True)]


def conv(before, after, size, stride=1):
    return nn.Conv2d(before, after, size, stride, size // 2, bias=False)


def head(channels, classes):
    return [*activated(channels), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes)]


class Residual(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        self.first = nn.Sequential(*activated(before))
        self.rest = nn.Sequential(conv(before, after, 3, after // before), *activated(after), conv(after, after, 3))
        self.shortcut = conv(before, after, 1, 2) if after != before else None

    def forward(self, x):
        ready = self.first(x)
        return self.rest(ready) + (self.shortcut(ready) if self.shortcut else x)


class Dense(nn.Sequential):
    def __init__(self, before):
        super().__init__(*activated(before), conv(before, 128, 1), *activated(128), conv(128, 32, 3))

    def forward(self, x):
        return torch.cat([x, super().forward(x)], 1)


def mlp():
    return [nn.Flatten(), nn.BatchNorm1d(784), nn.Linear(784, 50), nn.Linear(50, 50), nn.Linear(50, 10)]


def dnn():
    first, second = ([nn.Linear(*sizes), nn.ReLU(inplace=True), nn.Dropout(0.1)] for sizes in ((3072, 256), (256, 32)))
    return [nn.Flatten(), *first, *second, nn.Linear(32, 10)]


def cnn():
    features = [nn.Conv2d(1, 32, 3), nn.ReLU(inplace=True), nn.Conv2d(32, 64, 3), nn.ReLU(inplace=True)]
    top = [nn.Linear(9216, 128), nn.ReLU(inplace=True), nn.Dropout(0.5), nn.Linear(128, 10)]
    return [*features, nn.MaxPool2d(2), nn.Dropout(0.25), nn.Flatten(), *top]


def resnet20():
    widths = [16] * 4 + [32] * 3 + [64] * 3
    return [conv(3, 16, 3), *map(Residual, widths, widths[1:]), *head(64, 10)]


def densenet121():
    layers, channels = [conv(3, 64, 7, 2), *activated(64), nn.MaxPool2d(3, 2, 1)], 64
    for count in (6, 12, 24, 16):
        layers += [Dense(channels + 32 * index) for index in range(count)]
        channels += 32 * count
        if count != 16:
            layers += [*activated(channels), conv(channels, channels // 2, 1), nn.AvgPool2d(2)]
            channels //= 2
    return [*layers, *head(channels, 14)]


MODELS = {"mlp": mlp, "dnn": dnn, "cnn": cnn, "cifar-resnet20": resnet20, "densenet121": densenet121}


def main(settings, layout):
    settings, layout = json.loads(settings), getattr(torch, layout)
    torch.set_flush_denormal(True)
    model = nn.Sequential(*MODELS[settings["model"]]()).to(memory_format=layout)
    size, side, classes = settings["batch_size"], settings["image_size"], settings["classes"]
    images = torch.randn(size, settings["channels"], side, side).contiguous(memory_format=layout)
    if settings["multi_label"]:
        labels, loss = torch.randint(2, (size, classes)).float(), nn.BCEWithLogitsLoss()
    else:
        labels, loss = torch.randint(classes, (size,)), nn.CrossEntropyLoss()
    kind, options = {
        "adam": (torch.optim.Adam, {"fused": True}),
        "momentum": (torch.optim.SGD, {"momentum": 0.9, "fused": True}),
        "rmsprop": (torch.optim.RMSprop, {"alpha": 0.9, "foreach": True}),  # it has no fused kernel
    }[settings["optimizer"]]
    optimizer = kind(model.parameters(), settings["lr"], **options)

    def run_turn():
        for _ in range(settings["steps"]):
            optimizer.zero_grad()
            loss(model(images), labels).backward()
            optimizer.step()

    serve(run_turn, parameters=sum(parameter.numel() for parameter in model.parameters()))


if __name__ == "__main__":
    main(*sys.argv[1:])
