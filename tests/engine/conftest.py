import pytest

from tests.support import emulated


@pytest.fixture(params=["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def machine(request):
    return request.param


@pytest.fixture
def providers(machine):
    with emulated.providers_of(machine) as chosen:
        yield chosen
