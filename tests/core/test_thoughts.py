import pytest

from evalkit.core.thoughts import without_thoughts


@pytest.mark.parametrize(
    "reply",
    [
        "<think>Oslo? No.</think>Bergen",
        "\n<think>\nOslo?\n</think>\n\nBergen\n",
        "<think></think>Bergen",
        "Oslo? No.\n</think>\n\nBergen",
        "Oslo? No. </think> Bergen",
        "<THINKING>Oslo?</THINKING> Bergen",
        "<think>Oslo?</think><think>No.</think>Bergen",
        "<think>I end with </think> and say Oslo.</think>Bergen",
        "Bergen\n<think>Or was it Oslo?</think>",
        "Bergen\n<think>Or was it Os",
        "<think>A stray ` and ``` Oslo</think>Bergen",
        "<thought>Oslo?</thought>Bergen",
        "<reasoning>Oslo?</reasoning>Bergen",
        "<seed:think>Oslo?</seed:think>Bergen",
        "[THINK]Oslo?[/THINK]Bergen",
        "◁think▷Oslo?◁/think▷Bergen",
        "<|begin_of_thought|>Oslo?<|end_of_thought|><|begin_of_solution|>Bergen<|end_of_solution|>",
        "<|channel|>analysis<|message|>Oslo?<|end|>"
        "<|start|>assistant<|channel|>final<|message|>Bergen<|return|>",
    ],
)
def test_thoughts_are_left_out(reply):
    assert without_thoughts(reply) == "Bergen"


@pytest.mark.parametrize(
    "reply", ["<think>It may be 12", "<think>12</think>\n", "12</think>", " <reasoning>12"]
)
def test_thoughts_alone_hold_no_answer(reply):
    assert without_thoughts(reply) == ""


@pytest.mark.parametrize(
    "reply",
    [
        " I think 1 < 2. ",
        "Qwen writes a <think> tag first.",
        "Put them between <think> and </think>.",
        "Split on `</think>`, then strip.",
        'It ends at "</think>" each time.',
        "```html\n<think>a</think>\n```",
        '{"reply": "a</think>b"}',
        "<review><reasoning>Short.</reasoning><grade>A</grade></review>",
    ],
)
def test_an_answer_that_only_speaks_of_tags_is_kept_whole(reply):
    assert without_thoughts(reply) == reply
    assert without_thoughts(f"<think>Hm.</think>{reply}") == reply.strip()
