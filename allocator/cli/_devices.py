"""List the kinds of memory, which of them can be served here, and where providers keep theirs."""

import argparse
import json
from typing import Any

from allocator import DeviceUnavailableError, MemoryType, device_for
from allocator._device import describe
from allocator._sizes import format_size

_PROVIDERS = ("cpu", "dnnl", "cuda", "tensorrt", "rocm", "migraphx")
_MEMORY_TYPES = (MemoryType.DEFAULT, MemoryType.CPU_INPUT, MemoryType.CPU_OUTPUT)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="report as JSON")


def execute(arguments: argparse.Namespace) -> int:
    providers = {
        provider: {role.name: str(device_for(provider, role)) for role in _MEMORY_TYPES}
        for provider in _PROVIDERS
    }
    names = dict.fromkeys(name for row in providers.values() for name in row.values())
    devices = [device for name in names for device in _examine_kind(name)]
    if arguments.json:
        print(json.dumps({"devices": devices, "providers": providers}, indent=2))
        return 0

    for device in devices:
        print(f"{device['device']:15}{_summarise(device)}")
    print()
    header = {"provider": {role.name: role.name for role in _MEMORY_TYPES}}
    for provider, row in (header | providers).items():
        print("".join(f"{cell:15}" for cell in (provider, *row.values())).rstrip())
    return 0


def _examine_kind(first: str) -> list[dict[str, Any]]:
    """Every device of that kind, or why there is not even the first."""
    found = [_examine(first)]
    while found[-1]["available"] and first != "cpu":
        found.append(_examine(f"{first.partition(':')[0]}:{len(found)}"))
    return found[:-1] or found


def _examine(name: str) -> dict[str, Any]:
    try:
        return {"device": name, "available": True, **describe(name)}
    except DeviceUnavailableError as error:
        return {"device": name, "available": False, "reason": str(error)}


def _summarise(device: dict[str, Any]) -> str:
    if not device["available"]:
        return str(device["reason"]).removeprefix(f"{device['device']} is ")
    features = [
        ("" if device[name] else "no ") + name.replace("_", " ")
        for name in ("huge_pages", "page_moves")
    ]
    return ", ".join([format_size(device["memory_bytes"]), *features])
