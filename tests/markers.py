"""Divides a test's parameters between `make test` and `make test-full`."""

import pytest


def full(*values):
    """Returns one set of parameters that only `make test-full` runs."""
    return pytest.param(*values, marks=pytest.mark.full)


def full_except(values, *quick):
    """Returns `values` as parameters, of which `make test` runs only those in `quick`."""
    assert all(each in values for each in quick), quick
    return [pytest.param(each) if each in quick else full(each) for each in values]
