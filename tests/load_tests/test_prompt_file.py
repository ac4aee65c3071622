import pytest

from headrace.load_tests.exchange import BenchError, UserTurn
from headrace.load_tests.prompt_file import read_prompts


def read(tmp_path, data, api="websocket"):
    (path := tmp_path / "prompts.jsonl").write_bytes(data)
    return read_prompts(path, api, 7, {})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_every_kind_of_line_is_read_however_the_file_was_saved(tmp_path, encoding, newline):
    lines = [
        '"café\u2028two"',
        "  ",
        '{"prompt": [1, 2], "max_tokens": 3.0, "id": 9}',
        '{"turns": ["a", "b"], "output_tokens": "5"}',
        '{"body": {"messages": [{"role": "user", "content": "q"}, {"role": "assistant"}]}}',
    ]
    assert read(tmp_path, newline.join(lines).encode(encoding)) == [
        [UserTurn("café\u2028two", 7)],
        [UserTurn([1, 2], 3)],
        [UserTurn("a", 5), UserTurn("b", 5)],
        [UserTurn("", 7, messages=[{"role": "user", "content": "q"}])],
    ]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"Hello", "one whole JSON value"),
        (b'{"question": "a"}', 'no "prompt"'),
        (b'{"prompt": "a", "max_tokens": 0}', "max_tokens"),
        (b'{"prompt": ""}', "prompt"),
        (b'[{"prompt": "a"}]', "JSON array"),
        (b'{"messages": [{"role": "user", "content": "a"}]}', "--api chat"),
        (b'"caf\xe9"', "UTF-8"),
    ],
)
def test_an_error_names_the_line_and_the_cause(tmp_path, line, cause):
    with pytest.raises(BenchError, match=f"prompts.jsonl, line 3: .*{cause}"):
        read(tmp_path, b'"fine"\n\n' + line + b"\n", "completions")


def test_an_empty_file_is_refused(tmp_path):
    with pytest.raises(BenchError, match="holds no prompts"):
        read(tmp_path, b"\n")
