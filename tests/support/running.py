"""Small things that the tests of runs share."""

MODEL = "gpt-4o-mini"


def questions(count, start=0):
    """Cases that are answered rightly by putting the input in capitals."""
    return [
        {"scenario": f"c{n:03}", "input": f"q{n}", "expected": f"Q{n}"}
        for n in range(start, start + count)
    ]


def shout(input):
    return input.upper()


def ask(client, text, model=MODEL):
    reply = client.chat.completions.create(
        model=model, messages=[{"role": "user", "content": text}]
    )
    return reply.choices[0].message.content


def rows(dataset):
    """A dataset's rows as dicts, by scenario and iteration, with None for what is missing."""
    frame = dataset.df().sort_values(["scenario", "iteration"], kind="stable").astype(object)
    return frame.where(frame.notna(), None).to_dict("records")
