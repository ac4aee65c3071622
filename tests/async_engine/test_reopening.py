"""An engine that has closed, or never opened, holds on to no more than it needs to answer."""

import gc
import platform
import shutil
import threading
import weakref

import anyio
import psutil
import pytest

from headrace import AsyncEngine, LoadError, SamplingParams, loading
from headrace.backends import reference
from headrace.backends.cpu import device as cpu
from headrace.backends.hf import cpu_runner
from headrace.sampler import grammar
from headrace.text.heap import trim_heap
from tests.support.fake_device import until
from tests.support.models import random_model, save_model
from tests.support.tokenizers import save_tokenizer, sentencepiece_backend

pytestmark = pytest.mark.anyio


@pytest.fixture
def folder(tiny_llama, tmp_path):
    """Its tokenizer is like that of no other test's engine."""
    copy = shutil.copytree(tiny_llama, tmp_path / "model")
    return save_tokenizer(copy, sentencepiece_backend(), chat_template=f"{{# {tmp_path} #}}")


@pytest.fixture
def alive(monkeypatch):
    """Names the large things that were loaded and are not freed. The collector may not help."""
    made = []

    def watch(module, name, part=lambda whole: whole):
        make = getattr(module, name)

        def watched(*arguments, **keywords):
            result = make(*arguments, **keywords)
            made.append((name, weakref.ref(part(result))))
            return result

        monkeypatch.setattr(module, name, watched)

    watch(loading, "shared")
    watch(loading, "GuardedCompiler")
    watch(cpu, "NativeMemory", lambda memory: next(iter(memory.kv.values())))
    watch(reference, "allocate", lambda memory: next(iter(memory.kv.values())))
    watch(cpu_runner, "HfModel", lambda model: next(model._model.parameters()))
    gc.disable()
    yield lambda: sorted({id(ref()): name for name, ref in made if ref() is not None}.values())
    gc.enable()


@pytest.fixture
def trims(alive, monkeypatch):
    """What was alive each time that freed memory went back to the system."""
    noted = []
    monkeypatch.setattr(loading, "trim_heap", lambda: noted.append(alive()))
    return noted


@pytest.mark.parametrize("device", ["cpu", "reference", "fake:0", "hf"])
async def test_closed_engines_keep_one_tokenizer_and_nothing_else(folder, alive, trims, device):
    if device == "hf":
        save_model(folder, random_model("gpt2"))
        save_tokenizer(folder, sentencepiece_backend(), chat_template="for transformers")
    engines = [AsyncEngine(folder, device="cpu" if device == "hf" else device) for _ in range(2)]
    for engine in engines:
        async with engine:
            await engine.generate("hello", SamplingParams(max_tokens=2, ignore_eos=True))
        assert alive() == trims[-1] == ["shared"]

    for engine in engines:
        assert engine.tokenizer.decode(engine.tokenizer.encode("hello")) == "hello"
        assert (engine.stats().steps, engine.ready) == (2, False)
        assert engine.device
        assert engine.context_length
    del engine, engines
    await until(lambda: not alive())


@pytest.mark.parametrize("is_cut_off", [False, True])
async def test_a_closed_engine_keeps_no_grammar(folder, monkeypatch, is_cut_off):
    """Each refers to llguidance's copy of the tokenizer."""
    caches, make = weakref.WeakSet(), grammar.CompilationCache
    monkeypatch.setattr(grammar, "CompilationCache", lambda t: caches.add(c := make(t)) or c)
    params = SamplingParams(regex="a{99}" if is_cut_off else "a", max_tokens=99)
    async with AsyncEngine(folder, device="fake:1") as engine:
        async with engine.stream("hello", params) as stream:
            await anext(stream)
            assert len(caches) == 1
        del stream

    gc.collect()  # anyio leaves the frames of the cancelled stages in a cycle.
    assert not caches
    assert engine.stats().steps


async def test_another_template_or_vocabulary_is_another_tokenizer(folder):
    tokenizers = []
    for words, template in [(["▁a"], "one"), (["▁a"], "two"), (["▁b"], "two")]:
        save_tokenizer(folder, sentencepiece_backend(words), chat_template=template)
        async with AsyncEngine(folder, device="fake") as engine:
            tokenizers.append(engine.tokenizer)

    seen = [(each.info()["chat_template"], len(each.encode("a"))) for each in tokenizers]
    assert seen == [("one", 2), ("two", 2), ("two", 3)]


async def test_the_error_of_a_failed_load_keeps_nothing(folder, alive, trims):
    with pytest.raises(LoadError, match="KV cache") as kept:
        await AsyncEngine(folder, kv_cache_bytes=1).__aenter__()

    assert kept.value.__traceback__
    assert (alive(), trims) == ([], [[]])


async def test_a_load_that_ends_after_it_was_cancelled_is_closed(folder, alive, trims, monkeypatch):
    loaded, let_go, open_device = threading.Event(), threading.Event(), loading.open_device

    def held(*arguments):
        device = open_device(*arguments)
        loaded.set()
        let_go.wait(30)
        return device

    monkeypatch.setattr(loading, "open_device", held)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(AsyncEngine(folder, device="reference").__aenter__)
        await until(loaded.is_set)
        tasks.cancel_scope.cancel()
    let_go.set()

    await until(lambda: trims)
    assert trims[0] == ["shared"]


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only its heaps are trimmed")
def test_memory_that_was_freed_between_live_blocks_goes_back():
    blocks = [b"x" * (2**15 + number) for number in range(2000)]
    blocks = blocks[::50]
    before = psutil.Process().memory_info().rss
    trim_heap()
    assert before - psutil.Process().memory_info().rss > 2**24
