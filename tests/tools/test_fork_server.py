import multiprocessing

from tests.helpers import get_forked_python, run_process


def test_the_server_outlives_a_forked_loader_worker():
    python = get_forked_python()
    worker = multiprocessing.get_context("fork").Process(target=int)
    worker.start()
    worker.join()
    assert run_process("-c", "print(6 * 7)", prefix=python).assert_success().out == "42\n"
