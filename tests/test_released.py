"""A program that was written against the release keeps working. `golden/released.json` describes that release."""

import importlib
import json

import pytest

from sparkfeat.workflow.training.checkpoint import EARLIER_DEFAULTS
from tests.helpers import GOLDEN
from tests.interface import flags, member, parameters, training_defaults

RELEASED = json.loads((GOLDEN / "released.json").read_text())


def require_same_interface(name):
    released = RELEASED["names"][name]
    module, _, attribute = name.rpartition(".")
    found = getattr(importlib.import_module(module), attribute)
    if released["parameters"] is not None:
        require_compatible(parameters(found), released["parameters"], name)
    for method, expected in released["members"].items():
        if expected is None:
            assert hasattr(found, method), (name, method)
        else:
            require_compatible(member(found, method), expected, (name, method))


def require_compatible(found, released, name):
    """Every parameter stands as it did, and a new one comes after the positional ones and may be left out."""
    assert [one for one in released if one not in found] == [], name
    positional = [one for one in released if one[1] == "POSITIONAL_OR_KEYWORD"]
    assert found[: len(positional)] == positional, name
    assert [one for one in found if one not in released and one[2] is None and "VAR_" not in one[1]] == [], name


@pytest.mark.parametrize("name", [name for name in RELEASED["names"] if not name.startswith("sparkfeat.tf.")])
def test_a_public_name_keeps_its_signature(name):
    require_same_interface(name)


@pytest.mark.parametrize("name", RELEASED["saved_names"])
def test_a_class_is_found_by_the_name_that_saved_objects_give_it(name):
    module, _, attribute = name.rpartition(".")
    assert getattr(importlib.import_module(module), attribute).__name__ == attribute


def test_the_command_keeps_its_flags():
    for command, released in RELEASED["flags"].items():
        assert released.items() <= flags()[command].items(), command


def test_a_configuration_keeps_its_keys_and_an_old_checkpoint_its_defaults():
    assert RELEASED["train"].keys() <= training_defaults().keys() == EARLIER_DEFAULTS.keys()
    assert RELEASED["train"].items() <= EARLIER_DEFAULTS.items()
