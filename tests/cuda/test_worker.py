import subprocess
import sys


def test_a_worker_ends_when_its_reader_has_gone():
    command = [sys.executable, "-m", "ort_ops.cuda.worker"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:
        worker.stdout.close()
        assert worker.wait(60) == 1
