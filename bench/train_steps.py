"""Serves training steps to bench/train.py: one for each line that it reads."""

import inspect
import json
import resource
import sys
import time

import torch
import train_models

import allocator
from allocator import training

LEARNING_RATE = 1e-4


def in_pytorch(module):
    optimizer = torch.optim.AdamW(module.parameters(), LEARNING_RATE, fused=True)

    def step(batch):
        loss = module(*batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def in_trainer(module, providers, facts):
    trainer = training.Trainer(module, training.AdamW(LEARNING_RATE), providers=providers)
    names = list(inspect.signature(module.forward).parameters)

    def step(batch):
        feeds = dict(zip(names, batch, strict=True))
        if not facts:
            (plan,) = trainer.explain(feeds).plans.values()
            facts["slab_over_bound"] = plan.size / plan.lower_bound
        return trainer.step(feeds)

    return step


def start(contender, module, facts):
    kind, _, providers = contender.partition(":")
    if kind == "trainer":
        return in_trainer(module, providers.split("+"), facts)
    if kind == "planned":
        module = training.PlannedModule(module, providers=providers.split("+"), fallback=False)
    if kind == "checkpointing":
        module.net.gradient_checkpointing_enable()
    return in_pytorch(torch.compile(module) if kind == "compile" else module)


def ragged(batch, number):
    """As if padded to its longest sequence: every length from 64 to 127 comes once."""
    length = 64 + number * 27 % 64
    return [x[:, :length].contiguous() if x.ndim == 2 else x for x in batch]


def main(contender, name, threads, *options):
    torch.set_num_threads(int(threads))
    arena = allocator.default_arena()
    if contender == "arena" or "count" in options:
        allocator.install()
        arena.idle_delay = None  # it would give its pages back while the others take their turns
    module, batch = train_models.make(name)
    state = 2 * sum(parameter.nbytes for parameter in module.parameters())
    lasting, facts, step = arena.stats().live_bytes + state, {}, None
    print("ready", flush=True)
    for number, _ in enumerate(sys.stdin):
        fed = ragged(batch, number) if "ragged" in options else batch
        arena.reset_peaks()
        began = time.perf_counter()
        step = step or start(contender, module, facts)
        loss = step(fed)
        report = {
            "seconds": time.perf_counter() - began,
            "loss": loss,
            "transient_mib": (arena.stats().peak_live_bytes - lasting) / 2**20,
            "rss_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
        }
        print(json.dumps(report | facts), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
