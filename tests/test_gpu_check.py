from benchmarks import gpu_check


def test_it_goes_on_past_a_failure_and_a_hang_and_records_both(tmp_path):
    hang = "timeit -n 1 -r 1 __import__('time').sleep(60)"
    report = tmp_path / "new/results.md"
    assert not gpu_check.check([["no_such_module", hang], ["calendar 2020"]], report, limit=3)
    text = report.read_text()
    assert "no_such_module: FAILED" in text and "No module named" in text
    assert "sleep(60): TIMED OUT" in text
    assert "calendar 2020: passed" in text and "January" in text
    assert gpu_check.check([["calendar 2020"]], report, limit=30)
