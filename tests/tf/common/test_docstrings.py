import pytest

from tests.examples import FEDERATED, TF_EXAMPLES, run_example


@pytest.mark.parametrize("name", [name for name in TF_EXAMPLES if name != FEDERATED])
def test_the_example_runs(name, request):
    run_example(name, TF_EXAMPLES[name], request)
