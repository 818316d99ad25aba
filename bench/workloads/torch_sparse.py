"""A 512 MiB key-value cache that is barely filled: the case in which huge pages lose."""

import torch

HEADS, CAPACITY, WIDTH = 256, 8192, 64


def build(threads):
    torch.manual_seed(0)
    tokens = torch.randn(HEADS, 16, WIDTH)

    def step(i):
        cache = torch.empty(HEADS, CAPACITY, WIDTH)
        for position in range(tokens.shape[1]):
            cache[:, position] = tokens[:, position] + i
            seen = cache[:, : position + 1]
            scores = torch.softmax(seen @ seen[:, -1, :, None], 1)
        return scores.square().sum().item()

    return step
