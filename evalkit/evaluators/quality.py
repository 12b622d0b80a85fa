"""Rubrics for the quality of answers and the work of agents."""

from dataclasses import dataclass

from evalkit.evaluators.judged import Judged

_REQUEST = ("input", "messages")
_SOURCES = ("context", "retrieved")
_AGENT = ("tools", "input", "messages", "tool_calls", "output")


@dataclass(kw_only=True, eq=False)
class _Quality(Judged):
    scale: tuple[float, float] | None = (1, 5)
    threshold: float | None = 4

    fails_empty = True


class Coherence(_Quality):
    """Whether the answer's ideas follow from one another, from 1 to 5."""

    criteria = """\
Grade how well the output hangs together. Ignore whether it is true.
5: each idea follows from the last, and the whole is easy to follow.
4: clear, with a small jump or repetition.
3: can be followed with effort.
2: loosely related statements, or it contradicts itself.
1: no line of thought."""


class Fluency(_Quality):
    """Whether the answer is well written, from 1 to 5."""

    shows = ("output",)
    criteria = """\
Grade the language of the output: grammar, spelling and choice of words. Ignore its content, and \
do not mark it down for being short.
5: natural and free of mistakes.
4: a slip or a stiff phrase.
3: mistakes that a reader notices, though the meaning is clear.
2: mistakes that obscure the meaning.
1: barely readable."""


class Relevance(_Quality):
    """Whether the answer addresses what was asked, from 1 to 5."""

    shows = (*_REQUEST, "output")
    requires = (_REQUEST,)
    criteria = """\
Grade how directly the output addresses the user's latest request. Ignore style.
5: addresses all of it, and nothing else.
4: addresses it, with a small gap or digression.
3: addresses part of it.
2: on the topic, but does not answer.
1: about something else."""


class Completeness(_Quality):
    """How much of `expected` the answer covers, from 1 to 5."""

    shows = (*_REQUEST, "output", "expected")
    requires = (("expected",),)
    criteria = """\
List for yourself the claims in the expected answer, then grade how many of them the output makes, \
in any words. Extra content neither helps nor harms.
5: all of them.
4: all but a minor detail.
3: about half.
2: few.
1: none."""


class Equivalence(_Quality):
    """Whether the answer means the same as `expected`, from 1 to 5."""

    shows = ("input", "output", "expected")
    requires = (("expected",),)
    criteria = """\
Grade whether the output and the expected answer would leave a reader believing the same thing. \
Wording and length do not matter. If several expected answers are listed, use the nearest.
5: the same meaning.
4: the same but for a detail that changes nothing.
3: they agree in part.
2: they differ on the main point.
1: they are opposed or unrelated."""


class Groundedness(_Quality):
    """Whether `context` or the retrieved documents support the answer, from 1 to 5."""

    shows = ("input", *_SOURCES, "output")
    requires = (_SOURCES,)
    criteria = """\
Grade whether the context and retrieved documents support what the output claims. A claim that \
they do not support counts against it even if you know it to be true. Rightly saying that they \
hold no answer is fully supported.
5: every claim is supported.
4: only a trivial detail is not.
3: a claim that matters is not supported.
2: most claims are not supported.
1: it contradicts them."""


class Retrieval(_Quality):
    """Whether the retrieved documents serve the request, the best first; from 1 to 5."""

    shows = ("input", "retrieved")
    requires = (("input",), ("retrieved",))
    fails_empty = False
    criteria = """\
Grade the retrieved documents, which are in the order in which they were ranked, as sources for \
answering the input.
5: they hold all that is needed, and the most useful come first.
4: they hold all that is needed, but below less useful ones.
3: they hold part of what is needed.
2: they are on the topic, but would not help.
1: they are unrelated, or there are none."""


class Truth(_Quality):
    """Whether the answer is factually right, by the judge's own knowledge; from 1 to 5."""

    shows = (*_REQUEST, "output")
    criteria = """\
Grade whether the factual claims of the output are right, by well-established knowledge.
5: all are right.
4: a small inaccuracy that would mislead nobody.
3: right and wrong claims are mixed.
2: the main claim is wrong.
1: nearly all are wrong."""


class IntentResolution(_Quality):
    """Whether an agent understood what the user wanted and delivered it, from 1 to 5."""

    shows = _AGENT
    requires = (_REQUEST,)
    fails_empty = False
    criteria = """\
Work out what the user was trying to achieve, then grade whether the assistant achieved it.
5: understood and fully resolved.
4: resolved, but for a small omission.
3: understood, and partly resolved.
2: understood, but not resolved.
1: misunderstood, or no answer."""


class TaskAdherence(_Quality):
    """Whether an agent kept to its instructions, from 1 to 5."""

    shows = _AGENT
    requires = (_REQUEST,)
    fails_empty = False
    criteria = """\
Grade whether the assistant did its task as it was told to, by the system and by the user: their \
rules, limits and formats, and the proper use of any tools.
5: it kept to every instruction.
4: one harmless departure.
3: it missed an instruction that matters.
2: it missed several, or acted without leave.
1: it ignored the task, or did what was forbidden."""


class ToolCallAccuracy(Judged):
    """Whether an agent's tool calls suit the request. It sees the case's `tools`, if any."""

    shows = _AGENT
    requires = (_REQUEST,)
    criteria = """\
Check the assistant's tool calls. Score true only if all of these hold: it called the tools that \
the request needed, and no others; each tool exists and its arguments fit the definition, where \
definitions are given; and each argument's value comes from the conversation or an earlier result \
rather than being made up. If no calls are shown, none were made: score true only if none were \
needed."""


class GoalCompletion(Judged):
    """Whether the user's `goal` was met by the end of the conversation."""

    shows = ("goal", *_REQUEST, "tool_calls", "output")
    requires = (("goal",),)
    criteria = """\
Score true if the user's goal has been met in full by the end of the conversation, and false if \
not. Go by what the assistant said and did. A promise is not a result, and a user who says thanks \
or gives up may still not have what they came for."""
