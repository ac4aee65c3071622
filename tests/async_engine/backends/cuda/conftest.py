import pytest

from tests.support.gpu import ON_CARD, poisoned_memory, use_stand_in

collect_ignore = [] if ON_CARD else ["test_on_card.py"]


@pytest.fixture(autouse=True)
def card_or_interpreter(monkeypatch):
    if not ON_CARD:
        use_stand_in(monkeypatch)
    with poisoned_memory():
        yield
