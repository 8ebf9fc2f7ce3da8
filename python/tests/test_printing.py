import pickle

import tutti


def test_an_id_is_bytes_that_print_without_their_secret(processes):
    def rank(_):
        made = tutti.new_id()
        carried = pickle.loads(pickle.dumps(made))
        shown = f"tutti.ID({made[:8].hex()}...)"
        assert f"{made} {made!r} {made!s} {[carried]}" == f"{shown} {shown} {shown} [{shown}]"
        assert isinstance(made, bytes) and bytes.fromhex(made.hex()) == made == carried
        tutti.init(carried, 1, 0).close()

    processes(1, rank)
