"""The file lock serialises writers."""

from concurrent.futures import ThreadPoolExecutor

from jaxcp.runtime.atomic_write import lock_file


def test_file_lock_is_mutually_exclusive(tmp_path):
    path = tmp_path / "counter"
    path.write_text("0")

    def increment_counter(_):
        with lock_file(path):
            path.write_text(str(int(path.read_text()) + 1))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(increment_counter, range(200)))
    assert path.read_text() == "200" and list(tmp_path.iterdir()) == [path]
