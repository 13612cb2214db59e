"""Every name, flag and option that a release had is still there, and is called in the same way."""

from tests.compatibility import surface
from tests.compatibility.recordings import assert_kept, each_release, read
from utilities.settings import Settings


def assert_still_callable(recorded, today):
    """Check that each callable keeps its parameters, and that any new one is optional."""
    assert_kept(recorded, today)
    newly_required = [
        f"{name}: {parameter}"
        for name, parameters in recorded.items()
        for parameter, facts in (today[name] or {}).items()
        if parameter not in parameters and "default" not in facts
    ]
    assert not newly_required


@each_release
def test_python_names_keep_their_signatures(release):
    recorded = read(release / "surface.json")["names"]
    assert_still_callable(recorded, {name: surface.signature_of(name) for name in recorded})


@each_release
def test_commands_keep_their_flags(release):
    assert_still_callable(read(release / "surface.json")["commands"], surface.commands())


@each_release
def test_options_keep_their_defaults(release):
    assert_kept(read(release / "surface.json")["option_defaults"], surface.option_defaults(), tolerance=0)


@each_release
def test_options_still_take_their_words(release):
    for name, words in read(release / "surface.json")["option_words"].items():
        for word in words:
            assert getattr(Settings.from_properties({name: word}), name) == word
