"""Runs the `>>>` examples in the docstrings. They are collected by public name, as the API reference shows them."""

import doctest

from docs.make_reference import MODULES, entries
from sparkfeat.features.base import KINDS

FEDERATED = "sparkfeat.tf.make_client_data"


def examples_of(modules):
    """The docstrings that have examples, by name. A method that several classes inherit comes once."""
    names = {}
    for module in modules:
        for public in entries(module):
            for entry in [public, *public.members]:
                if ">>>" in entry.docstring:
                    names.setdefault(entry.docstring, entry.name)
    return {name: docstring for docstring, name in names.items()}


TF_EXAMPLES = examples_of(["sparkfeat.tf"])
MLFLOW_EXAMPLES = examples_of(["sparkfeat.mlflow"])
TORCHREC_EXAMPLES = examples_of(["sparkfeat.torchrec"])
WITH_OWN_TARGETS = ("sparkfeat.tf", "sparkfeat.mlflow", "sparkfeat.torchrec")
OTHER_MODULES = [module for module in MODULES if module not in WITH_OWN_TARGETS]
OTHER_EXAMPLES = examples_of(OTHER_MODULES)


def uses_spark(docstring):
    examples = doctest.DocTestParser().get_examples(docstring)
    return any("spark" in compile(example.source, "example", "exec").co_names for example in examples)


def run_example(name, docstring, request):
    """Runs in an empty working directory. Spark starts only for an example that uses `spark`."""
    test = doctest.DocTestParser().get_doctest(docstring, {"__name__": "__main__"}, name, None, 0)
    if uses_spark(docstring):
        test.globs["spark"] = request.getfixturevalue("spark")
        request.getfixturevalue("folder")
    else:
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))

    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    report = []
    known_kinds = set(KINDS)
    try:
        failed, attempted = runner.run(test, out=report.append)
    finally:
        for kind in set(KINDS) - known_kinds:  # The example declared it.
            del KINDS[kind]
    assert attempted, f"Every example of {name} was skipped."
    assert not failed, "".join(report)
