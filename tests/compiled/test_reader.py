from tests.soak import archives


def test_a_damaged_archive_is_refused_or_safe_to_run(sample_folder):
    archives.check(1000, sample_folder)
