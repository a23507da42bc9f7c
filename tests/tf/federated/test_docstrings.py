from tests.examples import FEDERATED, TF_EXAMPLES, run_example


def test_the_example_of_make_client_data_runs(request):
    run_example(FEDERATED, TF_EXAMPLES[FEDERATED], request)
