import shutil

import pytest

from headrace import AsyncEngine, InvalidRequest, SamplingParams


@pytest.mark.anyio
async def test_dummy_format_needs_only_a_config_and_gives_the_same_model_everywhere(
    tiny_llama, tmp_path
):
    shutil.copy(tiny_llama / "config.json", tmp_path)
    params, scores = SamplingParams(max_tokens=4, prompt_logprobs=0), []
    for device in ("cpu", "reference"):
        async with AsyncEngine(tmp_path, load_format="dummy", device=device) as engine:
            result = await engine.generate([3, 399, 7, 1], params)
            with pytest.raises(InvalidRequest, match="must be token ids"):
                await engine.generate("text")
        assert (len(result.token_ids), result.text) == (4, "")
        scores.append([entry.logprob for entry in result.prompt_logprobs[1:]])

    assert scores[0] == pytest.approx(scores[1], abs=0.05)
    assert len(set(scores[0])) == 3
