"""What prompt-lookup speculation gains where it works, and loses where it cannot."""

import secrets
from collections.abc import AsyncIterator
from functools import partial

from headrace.load_tests.exchange import BenchError, UserTurn
from headrace.load_tests.suite.bench import GREEDY, Bench, TableRow, run_exactly, tokens_per_s
from headrace.load_tests.suite.workloads import CROWD, warm_url
from headrace.load_tests.targets.remote import remote

_CODE = """\
def summarize(orders):
    total = 0
    largest = None
    by_customer = {}
    for order in orders:
        if order.status == "cancelled":
            continue
        price = order.quantity * order.unit_price
        if order.discount:
            price -= price * order.discount
        total += price
        by_customer[order.customer] = by_customer.get(order.customer, 0) + price
        if largest is None or price > largest:
            largest = price
    average = total / len(orders) if orders else 0
    return {"total": total, "largest": largest, "average": average, "customers": by_customer}
"""
# It opens the answer, so that even a small model makes the edit and does not discuss it.
EDIT_PROMPT = (
    f"```python\n{_CODE}```\n\nThe same function, with `largest` renamed to `biggest`:\n\n"
    "```python\ndef summarize(orders):\n    total = 0\n    biggest = None\n    by_customer = {}"
)
# A little less than the copy takes, so that no token comes from after its end.
EDIT_TOKENS = 112


async def speculation(bench: Bench) -> AsyncIterator[TableRow]:
    urls = await warm_url(bench, "--speculate"), await warm_url(bench)
    texts: set[str] = set()

    async def edit(url: str) -> float:
        fields = GREEDY | {"cache_salt": secrets.token_hex(8)}
        turn = UserTurn(EDIT_PROMPT, bench.size(EDIT_TOKENS), fields)
        async with remote(url, "completions") as target:
            run = await run_exactly(target, iter([[turn]]), 1, 1)
        texts.add(text := run.exchanges[0].text)
        # A small model that loses its way repeats itself, which drafts predict just as well.
        if not _is_copy(text) and not bench.device.startswith("fake"):
            raise BenchError(f"this model does not copy the function: it wrote {text!r}")
        if len(texts) > 1:
            raise BenchError(f"speculation changed the text: {sorted(texts)}")
        return tokens_per_s(run)

    for name, rate in (("copy and edit", edit), ("crowd", partial(CROWD.rate, bench))):
        on, off = (partial(rate, url) for url in urls)
        yield await bench.compare(f"{name}, with speculation", "tokens/s", on, "without", off)


def _is_copy(text: str) -> bool:
    lines = [line for line in text.replace("biggest", "largest").splitlines() if line.strip()]
    return len({line for line in lines if line in _CODE}) > 0.75 * len(lines)
