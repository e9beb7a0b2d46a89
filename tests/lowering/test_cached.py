import threading
from concurrent.futures import ThreadPoolExecutor

from lowering.cached import cached_property


def test_a_property_is_computed_once_and_holds_up_no_other_instance():
    both_inside = threading.Barrier(2)

    class Meeting:
        @cached_property
        def place(self):
            return both_inside.wait(timeout=60)

    meetings = Meeting(), Meeting()
    with ThreadPoolExecutor(2) as pool:
        places = list(pool.map(lambda meeting: meeting.place, meetings))
    assert sorted(places) == [0, 1]
    assert [meeting.place for meeting in meetings] == places
