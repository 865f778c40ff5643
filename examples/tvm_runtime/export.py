"""Writes a small network as model.so and model.params, for main.cc."""

import eingrad as eg
from eingrad import nn


def export(path="model.so"):
    model = nn.Sequential(nn.Linear(4, 16), nn.GELU(), nn.Linear(16, 3))
    program = eg.jit(lambda x: eg.softmax(model(x), -1)).compile(eg.zeros(1, 4))
    program.export_library(path)
    return program


if __name__ == "__main__":
    print(export()(eg.tensor([[1.0, 2.0, 3.0, 4.0]])))
