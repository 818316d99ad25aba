from compatibility import c_abi


def test_a_program_built_for_the_last_release_finds_the_same_abi():
    """Additions pass, since they cannot break a program that is already built."""
    released = set(c_abi.RELEASED.read_text().splitlines())
    assert sorted(released - set(c_abi.facts())) == [], "see docs/compatibility.md"
