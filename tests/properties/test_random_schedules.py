from tests.properties.schedules import check


def test_every_step_that_is_accepted_keeps_the_results():
    accepted = {name for seed in range(6, 30) for name in check(seed)}
    assert accepted >= {
        "split",
        "fuse",
        "reorder",
        "bind",
        "compute_at",
        "reverse_compute_at",
        "cache_write",
        "rfactor",
    }
