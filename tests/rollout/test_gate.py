import threading

from verl_compat.rollout.threads import Gate, in_new_thread


def test_being_alone_waits_for_batches_in_flight_and_goes_before_new_ones():
    gate, events = Gate(), []

    def sync():
        with gate.alone():
            events.append("sync")

    def late_batch():
        with gate.shared(lambda: events.append("late batch")):
            pass

    with gate.shared(lambda: None), gate.shared(lambda: None):
        waiting = [in_new_thread(sync)]
        while not gate._entry.locked():
            threading.Event().wait(0.001)
        waiting.append(in_new_thread(late_batch))
        events.append("early batches")
    for future in waiting:
        future.result(timeout=10)
    assert events == ["early batches", "sync", "late batch"]
