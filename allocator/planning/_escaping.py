"""Keeps a spreadsheet from running a cell's text as a formula.

Such text is written between an apostrophe and a tab. The apostrophe alone would not do, since an
id may begin with one; but all other text is trimmed, so none ends in a tab. `Recorder::add_site`
in src/trace/recorder.cpp writes the same form.
"""

_FORMULA_STARTS = "=", "+", "-", "@", "\t", "\r"


def escape(text: str) -> str:
    """Leaves a negative whole number as it is, because other tools must read it as a number."""
    if not text.startswith(_FORMULA_STARTS):
        text = text.strip()
    is_formula = text.startswith(_FORMULA_STARTS) and not (text[0] == "-" and text[1:].isdecimal())
    return f"'{text}\t" if is_formula else text


def unescape(cell: str) -> str:
    is_escaped = cell[:1] + cell[-1:] == "'\t" and cell.startswith(_FORMULA_STARTS, 1, -1)
    return cell[1:-1] if is_escaped else cell.strip()
