import importlib

import pytest


@pytest.mark.parametrize("name", ["allocator", "allocator.planning", "allocator.training"])
def test_a_traceback_names_an_error_by_the_module_that_users_import(name):
    module = importlib.import_module(name)
    values = [getattr(module, each) for each in module.__all__]
    errors = [each for each in values if isinstance(each, type) and issubclass(each, Exception)]
    assert {error.__module__ for error in errors} == {name}
