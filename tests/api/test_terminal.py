"""`headrace chat` as a real process, against a server in this one whose tokens are scripted."""

import asyncio
import os
import pty
import shutil
import signal
import socket
from contextlib import asynccontextmanager, suppress

import anyio
import psutil
import pytest

from headrace import AsyncEngine
from headrace.api.app import listening
from headrace.api.response_settings import ResponseSettings
from headrace.api.served_model import ServedModel
from headrace.api.terminal.command import server_url
from headrace.requests.local_stream import LocalStream
from tests.support.chats import assistant, generated, user
from tests.support.fake_device import FakeDevice, until
from tests.support.families import save_family
from tests.support.server import HEADRACE, serving

pytestmark = pytest.mark.anyio

PIPE = asyncio.subprocess.PIPE


@pytest.fixture(scope="module")
def folder(tiny_llama, tmp_path_factory):
    return save_family(shutil.copytree(tiny_llama, tmp_path_factory.mktemp("chat") / "m"), "qwen3")


@pytest.fixture
def device(monkeypatch):
    return FakeDevice().install(monkeypatch)


@pytest.fixture
async def engine(folder, device):
    async with AsyncEngine(folder) as engine:
        yield engine


@pytest.fixture
def script(engine, device):
    def script(messages, reply):
        """Any other history gets noise, so the reply shows what the server was told."""
        prompt = tuple(engine.tokenizer.encode_chat(messages))
        device.model.scripts[prompt] = generated(engine.tokenizer, reply + "</s>")

    return script


@asynccontextmanager
async def chatting(url, *flags, **options):
    options = {"stdin": PIPE, "stdout": PIPE, "stderr": PIPE} | options
    process = await asyncio.create_subprocess_exec(
        HEADRACE, "chat", "--url", url, *flags, **options
    )
    try:
        with anyio.fail_after(60):
            yield process
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()


async def test_ctrl_c_ends_the_reply_and_the_conversation_keeps_what_was_shown(
    engine, device, script
):
    script([user("count")], "123é")
    script([user("count"), assistant("123"), user("again")], "Fine.")
    # The half of a character comes out as U+FFFD only after the cancel, and so is never shown.
    device.hold(after=4)

    async with serving(engine) as url, chatting(url) as process:
        process.stdin.write(b"count\n")
        await process.stdout.readuntil(b"123")
        await until(lambda: engine.stats().steps == 4)
        process.send_signal(signal.SIGINT)
        await process.stderr.readuntil(b"[interrupted]")
        assert engine.stats().running == 0
        device.release()
        rest, _ = await process.communicate(b"again\n")

    assert (rest, process.returncode) == (b"\nFine.\n", 0)


async def test_a_second_ctrl_c_drops_a_turn_that_the_server_does_not_end(
    engine, device, script, monkeypatch
):
    script([user("count")], "123")
    script([user("again")], "Fine.")
    device.hold(after=2)

    async with serving(engine) as url, chatting(url) as process:
        process.stdin.write(b"count\n")
        await process.stdout.readuntil(b"12")
        with monkeypatch.context() as deaf:
            aborts = []
            deaf.setattr(LocalStream, "abort", lambda stream: aborts.append(stream))
            process.send_signal(signal.SIGINT)
            await until(lambda: aborts)
        process.send_signal(signal.SIGINT)
        await process.stderr.readuntil(b"[abandoned]\n")
        await until(lambda: not engine.stats().running)
        device.release()
        assert await process.communicate(b"again\n") == (b"\nFine.\n", b"")


async def test_a_refused_turn_is_left_out_and_a_limit_is_announced(engine, script):
    script([user("hi")], "12345")

    async with serving(engine) as url, chatting(url, "--max-tokens", "3") as process:
        answers, notes = await process.communicate(b"x" * 2000 + b"\nhi\n")

    _, refusal, limit = notes.decode().splitlines()
    assert refusal.startswith("error: input is ")
    assert (answers, limit, process.returncode) == (b"123\n", "[cut off at the token limit]", 1)


@pytest.mark.parametrize(("store_bytes", "resends"), [(2**20, False), (0, True)])
async def test_turns_chain_and_a_forgotten_parent_is_sent_again(
    engine, script, monkeypatch, store_bytes, resends
):
    first = [{"role": "system", "content": "Be brief."}, user("one")]
    script(first, "First.")
    script([*first, assistant("First."), user("two")], "Second.")
    prompts, accept = [], engine._accept
    monkeypatch.setattr(engine, "_accept", lambda o: prompts.extend(o.prompts) or accept(o))

    async with (
        serving(engine, ResponseSettings(store_bytes=store_bytes)) as url,
        chatting(url, "--system", "Be brief.") as process,
    ):
        answers, _ = await process.communicate(b"one\n\ntwo\n")

    assert (answers, process.returncode) == (b"First.\nSecond.\n", 0)
    assert bool(prompts[1].earlier_token_ids) != resends


async def test_model_text_cannot_drive_the_terminal_and_torch_is_not_imported(engine, script):
    script([user("hi")], "<think>a\x1b[2J</think>\x1b]0;title\x07\r\x9b\x08\u202e\té")
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1", "PYTHONUTF8": "1"}

    async with serving(engine) as url, chatting(url, env=environment) as process:
        answers, notes = await process.communicate(b"hi\n")

    assert answers.decode() == r"\x1b]0;title\x07\x9b\x08\u202e" + "\té\n"
    assert rb"a\x1b[2J" in notes
    assert b" aiohttp\n" in notes
    assert b" torch\n" not in notes


async def test_on_a_terminal_ctrl_c_at_the_prompt_does_not_leave(engine, script):
    script([user("hi")], "Hello.")
    ours, theirs = pty.openpty()
    os.set_blocking(ours, False)
    seen = bytearray()

    def shows(text):
        with suppress(BlockingIOError):
            seen.extend(os.read(ours, 4096))
        return text in seen

    def prompts_after(text):
        return shows(text) and b"> " in seen.partition(text)[2]

    terminal = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    async with serving(engine) as url, chatting(url, **terminal) as process:
        os.write(ours, b"never mind")
        await until(lambda: shows(b"> never mind"))
        # Python would not notice a signal that came between two of readline's waits.
        await until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_SLEEPING)
        process.send_signal(signal.SIGINT)
        await until(lambda: prompts_after(b"[Ctrl-D leaves]"))
        os.write(ours, b"hi\n")
        await until(lambda: prompts_after(b"Hello."))
        os.write(ours, b"\x04")
        assert await process.wait() == 0
    os.close(ours)
    os.close(theirs)


async def test_a_server_that_goes_away_is_reported_and_may_come_back(engine, device, script):
    script([user("one")], "First.")
    script([user("one"), assistant("First."), user("lost")], "123")
    script([user("one"), assistant("First."), user("two")], "Second.")

    def server_at(port):
        served = ServedModel(engine.model)
        served.attach(engine)
        return listening(served, "127.0.0.1", port)

    first_server = server_at(0)
    url = await first_server.__aenter__()
    async with chatting(url) as process:
        process.stdin.write(b"one\n")
        await process.stdout.readuntil(b"First.\n")
        await until(lambda: not engine.stats().held_blocks)
        device.hold(after=2)
        process.stdin.write(b"lost\n")
        await process.stdout.readuntil(b"12")
        await first_server.__aexit__(None, None, None)
        await process.stderr.readuntil(f"error: the server at {url} went away\n".encode())
        device.release()
        async with server_at(int(url.rpartition(":")[2])):
            rest, _ = await process.communicate(b"two\n")

    assert (rest, process.returncode) == (b"\nSecond.\n", 1)


async def test_with_no_server_it_says_how_to_start_one():
    # Bound and not listening, so that nothing else can be there.
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{reserved.getsockname()[1]}"
        async with chatting(url) as process:
            _, notes = await process.communicate()

    [line] = notes.decode().splitlines()
    assert line.startswith(f"error: no server answers at {url}: start one with `headrace serve")
    assert process.returncode == 1


@pytest.mark.parametrize("given", ["host:1", "http://host:1/v1/", "ws://host:1/v1/responses"])
def test_the_url_may_be_spelled_as_for_any_client(given):
    assert server_url(given) == "http://host:1"
