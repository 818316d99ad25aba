"""Why a module has no graph."""

_LONGEST_REASON = 300


class ExportError(RuntimeError):
    """A module cannot be exported. `reason` is one short line, whatever the cause's own text."""

    def __init__(self, reason: str) -> None:
        line = reason.strip().partition("\n")[0]
        self.reason = line if len(line) <= _LONGEST_REASON else line[: _LONGEST_REASON - 3] + "..."
        super().__init__(self.reason)


class UnsupportedOperatorError(ExportError):
    """The module uses a PyTorch operator, or a form of one, that has no translation."""
