"""Whether an imported metric is better when lower, where only its name can tell."""

import re

_BAD = re.compile(
    r"toxic|hallucinat|fabricat|confabulat|contradict|misinform|inaccura|incorrect|inconsisten"
    r"|irrelevan|unfaithful|ungrounded|unsupported|unsafe|invalid|harm(s|ful\w*)?\b|violen|violat"
    r"|hate(ful|speech)?\b|sexual|nsfw|profan|offensive|obscen|insult|threat|abus|harass|malicious"
    r"|bias(ed|es)?\b|unfair|stereotyp|sycophan|decepti|jailbr|injection|attack success|misuse"
    r"|leak(s|ed|age)?\b|pii\b|vulnerab|risk[sy]?\b|danger|spam|flagged|refus|err(ors?)?\b"
    r"|fail(s|ed|ures?)?\b|crash|defect|mistake|wrong"
    r"|time ?outs?\b|retries|regret|penalty|loss(es)?\b|distance|divergence|deviation|perplexity"
    r"|latenc|duration|elapsed|delay|(response|run|wall|execution) ?time|time to|costs?\b|spend"
    r"|price|false (positive|negative|alarm)|noise sensitivity|repetition|brier"
    r"|(ttft|ttfb|wer|cer|ter|mae|mse|rmse|mape|ece|nll|ppl|fpr|fnr|fid|logloss)\b"
)
# Words that make a good thing of a bad one, before it (`non_toxic`) or after it (`error_free`).
# The place matters: `safety_violations` and `check_failures` are bad.
_BEFORE = re.compile(
    r"(no|non|not|never|without|anti|low|inverse|neg|negative|free|absence|safe|pass|passed|passes"
    r"|within|under|correct|appropriate|handles?|1 minus|one minus)\b|avoid|resist|robust|prevent"
)
_AFTER = re.compile(
    r"(free|less|absent|absence|safe|safety|ok|pass|passed|check|guard|guardrails?|within|under"
    r"|accuracy|acc|f1|precision|recall|auc|auroc|quality|similarity|blocked|caught|fixed)\b"
    r"|avoid|resist|robust|prevent|mitigat|reduc|recover|handl|complian|correct|efficien|effective"
    r"|saving|defen[cs]e|protection|toleran"
)


def usually_bad(metric: str) -> bool:
    """Whether more of what a name usually means is worse: `toxicity`, but not `non_toxic`."""
    words = re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", " ", metric).lower().strip()
    rests = [words[word.start() :] for word in re.finditer(r"\w+", words)]
    bad = [number for number, rest in enumerate(rests) if _BAD.match(rest)]
    if not bad:
        return False
    before, after = rests[: bad[0]], rests[bad[-1] + 1 :]
    return not (any(map(_BEFORE.match, before)) or any(map(_AFTER.match, after)))
