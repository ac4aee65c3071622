"""The option `quantization`. Its kernels are tested with the other quantized weights."""

import pytest

from headrace import AsyncEngine, LoadError
from headrace.load_tests.perplexity import TEXT, compare
from tests.support import SMOLLM


@pytest.mark.anyio
async def test_perplexity_of_a_real_model_stays_within_one_percent():
    # The whole text: on one window, chance alone moves the ratio by 0.4%.
    exact, rounded = await compare(SMOLLM, TEXT.read_text())
    assert 5 < exact < 40
    assert 0 < abs(rounded / exact - 1) < 0.01


@pytest.mark.anyio
async def test_other_devices_refuse_it(tiny_llama):
    with pytest.raises(LoadError, match="quantization needs device cpu"):
        await AsyncEngine(tiny_llama, device="reference", quantization="int8").__aenter__()
