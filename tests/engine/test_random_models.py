from tests.soak import engines


def test_random_models_on_the_twins():
    engines.check(12, "cpu")


def test_a_random_model_on_its_kernels(machine, providers):
    assert engines.check_model(2, providers, 40 if machine == "cuda" else 3)
