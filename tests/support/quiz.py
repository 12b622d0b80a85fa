"""A task for optimizer tests, whose best prompt is known.

A case asks about a topic. It is answered rightly if the topic is `easy`, or if the system message
names it. So each of the three other topics is worth a quarter.
"""

import evalkit as ek

TOPICS = ("easy", "bees", "cats", "dogs")
BASELINE = ek.Prompt("quiz", system="Answer.")


def cases(count=200, start=0):
    return [
        {"scenario": f"q{n}", "input": f"{TOPICS[n % 4]} #{n};", "expected": "right"}
        for n in range(start, start + count)
    ]


def reply(system, question):
    topic = question.split()[0]
    return "right" if topic == "easy" or topic in system else "wrong"


def script(request):
    return reply(request.system, request.text)


def answer(input, prompt):
    return reply(prompt.instructions, input)


def name_a_topic(prompt, failures):
    topic = failures["input"].iloc[0].split()[0]
    return prompt.replace(system=f"{prompt.system}\nMind {topic}.")


def optimize(ws, name="quiz", prompt=BASELINE, **settings):
    usual = {"train": cases(), "evaluators": [ek.ExactMatch()], "proposer": name_a_topic}
    if "model" not in settings:
        usual["target"] = answer
    return ws.optimize(name, prompt, **usual | settings)
