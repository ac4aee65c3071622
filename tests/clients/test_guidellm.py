import json

import pytest


@pytest.mark.parametrize("route", ["chat/completions", "completions", "responses"])
def test_a_benchmark_completes_with_the_lengths_it_asked_for(
    run, server, model_folder, tmp_path, route
):
    run(
        "harnesses",
        "guidellm",
        "run",
        f"--backend=kind=openai_http,target={server.url},request_format=/v1/{route}",
        f"--tokenizer=kind=huggingface_auto,model={model_folder}",
        "--profile=kind=concurrent,streams=2",
        "--constraint=kind=max_requests,count=6",
        "--data=kind=synthetic_text,prompt_tokens=32,output_tokens=12",
        "--output=kind=json,path=report.json",
        "--disable-console-interactive",
    )

    [benchmark] = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert (requests["errored"], requests["incomplete"]) == ([], [])
    assert [request["output_tokens"] for request in requests["successful"]] == [12] * 6
    for request in requests["successful"]:
        assert request["prompt_tokens"] >= 32
        assert request["time_to_first_token_ms"] is not None
