from headrace.load_tests.server_process import find_entry

LOG = """\
Warning: a library is ready
{"event": "load", "level": "info"}
{"event": "ready", "level": "info", "url": "http://a"}
{"event": "failed", "level": "err"""


def test_foreign_and_unfinished_lines_are_passed_over():
    assert find_entry(LOG, event="ready")["url"] == "http://a"
    assert find_entry(LOG, level="error") is None
    assert find_entry(LOG + 'or"}\n', level="error")["event"] == "failed"
