"""Describes a public interface as JSON values, so that a release's can be stored and held against today's."""

import argparse
import dataclasses
import inspect

from sparkfeat.workflow.cli import _parser
from sparkfeat.workflow.config import Training


def parameters(function):
    """The name, the way to pass it, and the default of each parameter."""
    found = inspect.signature(function).parameters.values()
    return [[one.name, one.kind.name, None if one.default is one.empty else repr(one.default)] for one in found]


def member(owner, name):
    """The parameters of a method, or None for any other attribute."""
    found = getattr(owner, name)
    return parameters(found) if callable(found) else None


def flags():
    """For each command, the default of each flag and argument."""
    (commands,) = (one for one in _parser()._actions if isinstance(one, argparse._SubParsersAction))
    return {
        name: {(one.option_strings or [one.dest])[-1]: repr(one.default) for one in parser._actions}
        for name, parser in commands.choices.items()
    }


def training_defaults():
    return dataclasses.asdict(Training())
