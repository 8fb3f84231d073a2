import pytest

from tests.support import compiled


@pytest.fixture(scope="session")
def sample_folder(tmp_path_factory):
    """For sm_90. A test that changes it, or loads its library, works on a copy."""
    folder = tmp_path_factory.mktemp("compiled") / "sample"
    report = compiled.compiled(compiled.sample(), folder)
    assert len(report.engines) == 1 and not report.notes
    return folder
