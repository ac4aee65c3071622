"""lm-eval scores a small local task through the server, and with transformers."""

import json
import math
from collections import namedtuple

import pytest

from tests.support import SMOLLM
from tests.support.server import run_server

# The last few are hard enough that the scores are not simply 1.
CAPITALS = {
    "France": "Paris",
    "Japan": "Tokyo",
    "Italy": "Rome",
    "Germany": "Berlin",
    "Egypt": "Cairo",
    "Peru": "Lima",
    "Turkey": "Ankara",
    "Palau": "Ngerulmud",
    "Burundi": "Gitega",
    "Côte d'Ivoire": "Yamoussoukro",
}
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "score": {
        "output_type": "loglikelihood",
        "doc_to_target": " {{capital}}",
        "metric_list": [{"metric": "perplexity"}, {"metric": "acc"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_target": " {{capital}}",
        "generation_kwargs": {"until": [".", ",", "\n"], "max_gen_toks": 8, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}
ACCURACIES = [("choose", "acc"), ("choose", "acc_norm"), ("score", "acc"), ("write", "exact_match")]


def write_tasks(folder):
    cities = list(CAPITALS.values())
    documents = [
        {"country": country, "capital": capital, "choices": [*cities[i:], *cities[:i]][:4]}
        for i, (country, capital) in enumerate(CAPITALS.items())
    ]
    data = folder / "capitals.jsonl"
    data.write_text("\n".join(map(json.dumps, documents)))
    common = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}},
        "test_split": "test",
        "doc_to_text": "The capital of {{country}} is",
        "doc_to_target": 0,
    }
    for name, task in TASKS.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name, **common, **task}))


Scores = namedtuple("Scores", ["accuracies", "perplexity", "logprobs"])


@pytest.fixture
def evaluate(run, tmp_path):
    write_tasks(tmp_path)

    def evaluate(name, back_end, settings):
        tasks = ",".join(f"{task}.yaml" for task in TASKS)
        flags = f"--model {back_end} --tasks {tasks} --device cpu --output_path {name}"
        run("harnesses", "lm_eval", *flags.split(), "--log_samples", "--model_args", settings)
        [report] = (tmp_path / name).rglob("results_*.json")
        [samples] = (tmp_path / name).rglob("samples_choose_*.jsonl")
        results = json.loads(report.read_text())["results"]
        answers = [json.loads(line)["filtered_resps"] for line in samples.read_text().splitlines()]
        scores = Scores(
            [results[task][f"{metric},none"] for task, metric in ACCURACIES],
            results["score"]["perplexity,none"],
            [float(logprob) for answer in answers for logprob, _ in answer],
        )
        print(name, scores)
        return scores

    return evaluate


@pytest.mark.timeout(900)
def test_scores_equal_those_of_the_hf_back_end(evaluate, server, model_folder, tmp_path):
    def served_by(server):
        return f"model={SMOLLM},base_url={server.base_url}/completions,num_concurrent=4"

    exact = evaluate("hf-float32", "hf", f"pretrained={model_folder},dtype=float32")
    rounded = evaluate("hf-bfloat16", "hf", f"pretrained={model_folder},dtype=bfloat16")
    ours = evaluate("default", "local-completions", served_by(server))
    with run_server(tmp_path, SMOLLM, "--device", "reference", "--dtype", "float32") as precise:
        precise.wait_ready()
        ours_exact = evaluate("float32", "local-completions", served_by(precise))

    assert len(exact.logprobs) == 4 * len(CAPITALS)
    assert 0 < min(exact.accuracies) < 1
    assert ours.accuracies == ours_exact.accuracies == exact.accuracies
    assert ours_exact.logprobs == pytest.approx(exact.logprobs, abs=1e-3)
    assert ours_exact.perplexity == pytest.approx(exact.perplexity, rel=1e-3)
    # In bfloat16, the measure of rounding is what it costs transformers itself.
    assert math.dist(ours.logprobs, exact.logprobs) <= math.dist(rounded.logprobs, exact.logprobs)
