"""The commands with their options, and the keys of what they report as JSON."""

import argparse
import contextlib
import io
import json
import tempfile
import warnings
from pathlib import Path
from unittest import mock

from support import cli, write_classifier

from allocator.cli import _parser, main

#: Between them they give every key.
REPORTS = [
    "devices",
    "plan plan.csv --capacity 1",
    "check plan.csv",
    "check plan.csv --capacity 1",
    "replay plan.csv --limit 1",
    "report plan.csv -o page.html",
    "train m.onnx d.npz --providers cpu --explain",
    "train m.onnx d.npz --providers cpu --epochs 1 --validate 0.25",
]
#: Their keys are names from the model, or of our transformers.
OPEN_ENDED = "feeds", "transformers"


def options(parser=None, command="allocator"):
    positions = iter(range(1, 10))
    for action in (parser or _parser())._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                yield from options(inner, f"{command} {name}")
            continue
        for word in action.option_strings or [f"argument {next(positions)}"]:
            yield f"{command} {word}{details_of(action)}"
            yield from (f"{command} {word} {choice}" for choice in action.choices or ())


def details_of(action):
    details = {
        f"takes {action.nargs or 1}": action.option_strings and action.nargs != 0,
        "repeatable": isinstance(action, argparse._AppendAction),
        "required": action.required,
        f"default {action.default}": action.nargs != 0 and action.default not in (None, []),
    }
    said = ", ".join(text for text, holds in details.items() if holds)
    return f": {said}" if said else ""


def json_keys():
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        write_classifier("m.onnx", "d.npz")
        Path("plan.csv").write_text("id,lower,upper,size,offset,fixed\na,0,2,64,0,0\n")
        for line in REPORTS:
            yield from keys_in(report_of(line), f"allocator {line.split()[0]}: ")
    program = "--json", "--limit", "1GiB", "-c", "pass"
    yield from keys_in(json.loads(cli("run", *program).stderr), "allocator run: ")
    yield from keys_in(json.loads(cli("compare", *program).stdout), "allocator compare: ")


def report_of(line):
    with (
        contextlib.redirect_stdout(io.StringIO()) as printed,
        contextlib.redirect_stderr(io.StringIO()),
        mock.patch.object(warnings, "formatwarning"),
    ):
        main([*line.split(), "--json"])
    return json.loads(printed.getvalue())


def keys_in(value, path):
    if isinstance(value, list):
        for each in value:
            yield from keys_in(each, f"{path}[]")
    elif isinstance(value, dict):
        for key, each in value.items():
            yield f"{path}.{key}"
            if key not in OPEN_ENDED:
                yield from keys_in(each, f"{path}.{key}")
