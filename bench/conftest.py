import peers


def pytest_addoption(parser):
    peers.add_option(parser.addoption)
    peers.add_baseline_option(parser.addoption)


def pytest_terminal_summary(terminalreporter):
    """Prints one row for each case, as docs/benchmarks.md has them."""
    reports = terminalreporter.getreports("passed")
    rows = dict(row for report in reports for row in report.user_properties)
    if not rows:
        return
    names = next(iter(rows.values()))
    write = terminalreporter.write_line
    write(f"\n| ns for a free and an allocation | {' | '.join(names)} |")
    write("|---|" + "--:|" * len(names))
    for label, cells in rows.items():
        write(f"| {label} | {' | '.join(cells.values())} |")
