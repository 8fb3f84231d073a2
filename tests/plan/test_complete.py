from tests.soak import folders


def test_random_regions_have_a_plan_or_a_message_for_every_call():
    folders.check_regions(4)
