import subprocess

from benchmarks import gpu_check


def test_it_goes_on_past_a_failure_and_a_hang_and_records_both(tmp_path, monkeypatch):
    hang = "timeit -n 1 -r 1 'import time; time.sleep(600)'"
    run, limits = gpu_check.run, {}

    def impatient_with_the_hang(command, limit, is_alone):
        limits[command] = limit
        return run(command, 1 if command == hang else limit, is_alone)

    monkeypatch.setattr(gpu_check, "run", impatient_with_the_hang)
    report = tmp_path / "new/results.md"
    assert not gpu_check.check([["no_such_module", hang], ["calendar 2020"]], report, limit=300)
    text = report.read_text()
    assert "no_such_module: FAILED" in text and "No module named" in text
    assert "sleep(600)': TIMED OUT" in text
    assert "calendar 2020: passed" in text and "January" in text
    assert limits[hang] <= 180 < limits["calendar 2020"] < 300
    assert gpu_check.check([["calendar 2020"]], report, limit=300)


def test_the_time_to_stop_in_is_part_of_the_limit(monkeypatch):
    wait, waits = subprocess.Popen.wait, []

    def never_in_time(job, timeout=None):
        if timeout is None:
            return wait(job)
        waits.append(timeout)
        raise subprocess.TimeoutExpired(job.args, timeout)

    monkeypatch.setattr(subprocess.Popen, "wait", never_in_time)
    for limit in (4, 100):
        assert gpu_check.run("calendar", limit, is_alone=True).verdict == "TIMED OUT"
    assert waits == [2, 2, 95, 5]


def test_shares_cover_the_selected_tests_once_each():
    def collected(share):
        command = f"{gpu_check.PYTEST} --co tests/test_formats.py -k int8 --share {share}"
        lines = gpu_check.run(command, 120, is_alone=False).output.splitlines()
        return [line for line in lines if "::" in line]

    whole = collected("1/1")
    assert len(whole) > 3 and collected("2/3") == whole[1::3]
