"""Write an evaluation run with another tool, by scripted answers and scores.

python make_runs.py azure|deepeval|mlflow
"""

import json
import sys
from pathlib import Path

QUESTIONS = [f"Capital of {country}?" for country in ("France", "Peru", "Chad")]
CAPITALS = ["Paris", "Lima", "N'Djamena"]


def azure():
    from azure.ai.evaluation import F1ScoreEvaluator, RougeScoreEvaluator, RougeType, evaluate

    def target(query):
        return {"response": "Paris" if "France" in query else "It is Cusco"}

    def length(*, response):
        if "Cusco" in response:
            raise ValueError("no")
        return {"value": len(response), "short": len(response) < 6}

    def bare(*, response):
        return len(response)

    contexts, topics = (
        ["Paris is in France.", "Lima is in Peru.", ""],
        ["europe", "america", "africa"],
    )
    rows = [
        {"query": query, "ground_truth": truth, "context": context, "topic": topic}
        for query, truth, context, topic in zip(QUESTIONS, CAPITALS, contexts, topics, strict=True)
    ]
    Path("data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    built_in = {"f1": F1ScoreEvaluator(), "rouge": RougeScoreEvaluator(RougeType.ROUGE_1)}
    evaluators = built_in | {"length": length, "bare": bare}
    evaluate(data="data.jsonl", target=target, evaluators=evaluators, output_path="azure.json")


def deepeval():
    from deepeval import evaluate
    from deepeval.evaluate import AsyncConfig, ErrorConfig
    from deepeval.metrics import BaseMetric, ExactMatchMetric
    from deepeval.test_case import LLMTestCase, ToolCall

    class Brevity(BaseMetric):
        __name__, threshold = "Brevity", 0.5

        def measure(self, case, *args, **kwargs):
            if "Chad" in case.input:
                raise ValueError("judge is down")
            self.score, self.reason = 5 / len(case.actual_output), "By length."
            self.success = self.score >= self.threshold
            return self.score

        def is_successful(self):
            return self.success

    first = {
        "retrieval_context": ["Paris is in France."],
        "completion_time": 1.5,
        "token_cost": 0.002,
        "tools_called": [ToolCall(name="search", input_parameters={"q": "France"}, output="Paris")],
        "expected_tools": [ToolCall(name="search")],
        "tags": ["europe"],
        "metadata": {"level": 1},
    }
    answers, others = ["Paris", "It is Cusco, I think", "Abeche"], [first, {"name": "peru"}, {}]
    cases = [
        LLMTestCase(input=question, actual_output=answer, expected_output=capital, **more)
        for question, answer, capital, more in zip(
            QUESTIONS, answers, CAPITALS, others, strict=True
        )
    ]
    evaluate(
        cases,
        [ExactMatchMetric(), Brevity()],
        hyperparameters={"model": "small", "temperature": 0},
        async_config=AsyncConfig(run_async=False),
        error_config=ErrorConfig(ignore_errors=True),
    )
    Path(".deepeval/.latest_test_run.json").replace("deepeval.json")


def mlflow():
    import mlflow
    import pandas as pd
    from mlflow.entities import Feedback
    from mlflow.genai import scorer
    from mlflow.metrics import MetricValue, latency, make_metric

    @scorer
    def right(outputs, expectations):
        return outputs == expectations["expected_response"]

    @scorer
    def polite(inputs, outputs):
        if "Chad" in inputs["question"]:
            raise ValueError("judge is down")
        return Feedback(value="yes" if outputs == "Paris" else "no", rationale="By tone.")

    @scorer
    def length(outputs):
        return len(outputs)

    def graded(predictions, targets):
        return MetricValue([5, None], ["Right.", "Failed to score model on payload. Error: 429"])

    mlflow.set_tracking_uri("sqlite:///mlflow.db")
    answers = ["Paris", "Cusco", "Abeche"]
    data = [
        {
            "inputs": {"question": asked},
            "outputs": said,
            "expectations": {"expected_response": true},
        }
        for asked, said, true in zip(QUESTIONS, answers, CAPITALS, strict=True)
    ]
    result = mlflow.genai.evaluate(data=data, scorers=[right, polite, length])
    result.result_df.to_csv("mlflow_genai.csv.gz", index=False)
    metric = make_metric(
        eval_fn=graded, greater_is_better=True, name="answer_correctness", version="v1"
    )
    table = pd.DataFrame({"inputs": QUESTIONS, "ground_truth": CAPITALS, "said": answers})[:2]
    mlflow.models.evaluate(
        data=table, targets="ground_truth", predictions="said", extra_metrics=[metric, latency()]
    )
    next(Path().rglob("eval_results_table.json")).replace("mlflow_table.json")


if __name__ == "__main__":
    {"azure": azure, "deepeval": deepeval, "mlflow": mlflow}[sys.argv[1]]()
