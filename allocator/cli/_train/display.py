"""Progress: a line for each epoch, and on a terminal a bar as well."""

import sys
from collections.abc import Mapping
from typing import Any, TextIO

try:
    from tqdm import tqdm  # type: ignore[import-untyped, unused-ignore]
except ModuleNotFoundError:
    raise ModuleNotFoundError("it needs tqdm: install the 'train' extra", name="tqdm") from None


class Display:
    def __init__(self, epochs: int, steps: int, done: int, lines: TextIO) -> None:
        self._epochs, self._lines = epochs, lines
        is_hidden = not sys.stderr.isatty()
        self._bar = tqdm(total=steps, initial=done, unit="step", leave=False, disable=is_hidden)

    def step(self, loss: float) -> None:
        self._bar.set_postfix_str(f"loss {loss:.4g}", refresh=False)
        self._bar.update()

    def epoch(self, figures: Mapping[str, Any]) -> None:
        line = f"epoch {figures['epoch']}/{self._epochs}: loss {figures['loss']:.4g}"
        if "validation_loss" in figures:
            loss = figures["validation_loss"]
            line += f", validation loss {'not finite' if loss is None else format(loss, '.4g')}"
        if "validation_accuracy" in figures:
            line += f", accuracy {figures['validation_accuracy']:.2%}"
        self._bar.write(line, file=self._lines)
        self._lines.flush()

    def close(self) -> None:
        self._bar.close()
