from benchmarks import gpu_check


def test_it_goes_on_past_a_failure_and_a_hang_and_records_both(tmp_path):
    hang = "timeit -n 1 -r 1 'import time; time.sleep(60)'"
    report = tmp_path / "new/results.md"
    assert not gpu_check.check([["no_such_module", hang], ["calendar 2020"]], report, limit=3)
    text = report.read_text()
    assert "no_such_module: FAILED" in text and "No module named" in text
    assert "sleep(60)': TIMED OUT" in text
    assert "calendar 2020: passed" in text and "January" in text
    assert gpu_check.check([["calendar 2020"]], report, limit=30)


def test_shares_cover_the_selected_tests_once_each():
    def collected(share):
        command = f"{gpu_check.PYTEST} --co tests/test_formats.py -k int8 --share {share}"
        lines = gpu_check.run(command, 120, is_alone=False).output.splitlines()
        return [line for line in lines if "::" in line]

    whole = collected("1/1")
    assert len(whole) > 3 and collected("2/3") == whole[1::3]
