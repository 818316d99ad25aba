"""Write one HTML page on a trace: live bytes over time, who holds the peak, what a plan saves."""

import argparse
import json
from pathlib import Path

from allocator._files import writable


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="with the columns id,lower,upper,size")
    parser.add_argument("-o", "--output", metavar="FILE.html", required=True)
    parser.add_argument("--json", action="store_true", help="also print its figures as JSON")


def execute(arguments: argparse.Namespace) -> int:
    from allocator import planning, tracing

    source = Path(arguments.file)
    if writable(arguments.output) == source.resolve():
        raise ValueError(f"the page would replace {source}; name another file")
    figures = tracing.report(planning.read_csv(source), arguments.output, title=source.name)
    print(json.dumps(figures, indent=2) if arguments.json else f"Wrote {arguments.output}")
    return 0
