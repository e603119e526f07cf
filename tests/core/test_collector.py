from processes import python


def test_a_build_leaves_frozen_what_the_app_has_frozen():
    done = python(
        "-c",
        "import gc\n"
        "from aotpress.core.collector import freeze_once, frozen\n"
        "with frozen(): assert gc.get_freeze_count() > 1000\n"
        "assert gc.get_freeze_count() == 0\n"
        "freeze_once()\n"
        "with frozen(): pass\n"
        "assert gc.get_freeze_count() > 1000",
    )
    assert done.returncode == 0, done.stderr
