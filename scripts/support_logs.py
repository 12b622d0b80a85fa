"""Generate data/support.jsonl.gz: four weeks of logs of a help desk that matches keywords.

    python scripts/support_logs.py

A language model wrote the questions for this project. All else is drawn with a fixed seed.
"""

import gzip
import json
import random
from datetime import UTC, datetime, timedelta
from pathlib import Path

ARTICLES = {
    "refunds": "Send it back within 30 days, and we refund you within a week.",
    "delivery": "Parcels take 2 to 4 days. The link in your confirmation tracks yours.",
    "account": "Choose 'Forgot password' on the sign-in page, and we email you a link.",
    "payment": "We take all major cards. If yours is declined, ask your bank or try another.",
    "sizes": "Our size chart is on each product's page. Between two sizes, take the larger.",
    "stores": "Our stores are open from 9 to 7, Monday to Saturday.",
}
KEYWORDS = {
    "refunds": ["refund"],
    "delivery": ["deliver", "parcel", "ship", "arrive", "track", "order"],
    "account": ["password", "log in", "sign in", "account"],
    "payment": ["card", "pay", "checkout"],
    "sizes": ["size", "fit"],
    "stores": ["store", "open"],
}
NO_ARTICLE = "Sorry, I found no article on that."
QUESTIONS = {
    "refunds": """I would like a refund. | How long does a refund take?
        | I returned it last week. Where is my refund? | Can I get my money back?
        | I want to return what I bought. | How do I send it back and get my money back?
        | The seam split on day one, so I want my money back. | What is your return policy?
        | Is it too late to return this? | I sent my order back. When do I get my money?
        | Please reimburse me for the faulty item. | Do I need the receipt to return something?
        | The zip is broken. Can I return it for my money back? | Are returns free?
        | I changed my mind and want to return my order.""",
    "delivery": """Where is my parcel? | When will my order arrive? | How long does delivery take?
        | The tracking page has not changed for days. | Has my order been shipped yet?
        | My parcel is late. | Can you deliver by Friday? | How do I track my package?
        | It says delivered, but no package came. | How fast is standard shipping?
        | My order has still not arrived. | I never got a tracking number.
        | Any news on my package? | What day is my delivery due?""",
    "account": """I forgot my password. | I cannot log in. | How do I reset my password?
        | My account is locked. | The password reset email never came.
        | It keeps saying that my password is wrong. | Why can't I sign in to my account?
        | How do I change my password? | I am locked out of my account.
        | The login page rejects my username. | I lost access to my account.""",
    "payment": """My card was declined. | Which credit cards do you take? | The payment failed.
        | Can I pay with a debit card? | Checkout will not accept my card.
        | Why does my payment not go through? | What payment methods do you accept?
        | I get an error when I try to pay. | Do you accept prepaid cards?
        | My bank says that the card is fine, but you decline it.""",
    "sizes": """Which size should I take? | Do you have a size chart? | Do your sizes run small?
        | I am between two sizes. | What size is a medium in centimetres?
        | Does it fit true to size? | Should I go one size up? | How do I measure my size?
        | Is the large a loose fit or a slim fit?""",
    "stores": """When does the store open? | Are you open on Sunday? | What are your opening hours?
        | What time does the store close today? | Is the store open on public holidays?
        | How late are you open on Saturday? | Are your shops open in the evening?
        | What hours is the shop in town open?""",
}
ERRORS = ["TimeoutError: the search took more than 10 s", "RateLimitError: 429, too many requests"]
START, DAYS, SURGE_DAY, COUNT = datetime(2026, 3, 2, tzinfo=UTC), 28, 18, 2400


def answer(question: str) -> str:
    """The first article that has one of the question's words as a keyword."""
    found = (name for name, words in KEYWORDS.items() if any(w in question.lower() for w in words))
    return ARTICLES.get(next(found, ""), NO_ARTICLE)


def log(number: int, draw: random.Random) -> dict[str, object]:
    """One call. From the day of the surge, far more people ask for refunds."""
    day = DAYS * (number + draw.random()) / COUNT
    weights = [45 if day >= SURGE_DAY else 8, 30, 20, 16, 14, 12]
    [subject] = draw.choices(list(QUESTIONS), weights)
    question = draw.choice(QUESTIONS[subject].split("|")).strip()
    row = {
        "id": f"support-{number}",
        "created_at": (START + timedelta(days=day)).isoformat(timespec="seconds"),
        "model": "help-desk",
        "input": [
            {"role": "system", "content": "You are the help desk of a shop that sells clothes."},
            {"role": "user", "content": question},
        ],
    }
    if draw.random() < 0.02:
        return row | {"error": draw.choice(ERRORS)}
    output = answer(question)
    is_pleased = draw.random() < (0.97 if output == ARTICLES[subject] else 0.05)
    return row | {
        "output": output,
        "duration_ms": round(draw.lognormvariate(6.3, 0.4)),
        "cost": round((60 + len(question) + 4 * len(output)) * 1e-6, 6),
        "feedback": (1 if is_pleased else -1) if draw.random() < 0.6 else None,
    }


if __name__ == "__main__":
    draw = random.Random(0)
    lines = "".join(json.dumps(log(number, draw)) + "\n" for number in range(COUNT))
    path = Path(__file__).resolve().parents[1] / "data" / "support.jsonl.gz"
    path.write_bytes(gzip.compress(lines.encode(), mtime=0))
