"""Check that the offsets in a plan meet every constraint."""

import argparse
import json

from allocator._sizes import format_size


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="with the columns id,lower,upper,size,offset")
    parser.add_argument("--capacity", metavar="SIZE", help="the size that it must be within")
    parser.add_argument("--json", action="store_true", help="report as JSON")


def execute(arguments: argparse.Namespace) -> int:
    from allocator import planning

    lifetimes, offsets = planning.read_plan(arguments.file)
    try:
        planning.check(lifetimes, offsets, arguments.capacity)
    except planning.InvalidPlanError as error:
        figures = {"valid": False, "reason": str(error)}
        print(json.dumps(figures, indent=2) if arguments.json else f"Not valid: {error}")
        return 1
    size = int((offsets + lifetimes.size).max(initial=0))
    if arguments.json:
        print(json.dumps({"valid": True, "buffers": len(lifetimes), "size": size}, indent=2))
    else:
        print(f"Valid: {len(lifetimes):,} buffers in {size:,} bytes ({format_size(size)})")
    return 0
