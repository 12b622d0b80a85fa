from hypothesis import given
from hypothesis import strategies as st

from evalkit.display.diff import word_diff


def changed(pieces):
    return [text for text, flag in pieces if flag]


def test_only_the_words_that_differ_are_marked():
    diff = word_diff("Refunds take 30 days, by card.", "Refunds take two full weeks, by card.")
    assert changed(diff.old) == ["30 days"]
    assert changed(diff.new) == ["two full weeks"]


def test_text_without_spaces_is_compared_by_character():
    diff = word_diff("退款需要三天", "退款需要五天")
    assert (changed(diff.old), changed(diff.new)) == (["三"], ["五"])


def test_one_changed_word_is_found_in_a_very_long_text():
    filler = "so it goes " * 20_000
    diff = word_diff(f"{filler}left {filler}", f"{filler}right {filler}")
    assert (changed(diff.old), changed(diff.new)) == (["left"], ["right"])


@given(st.text("ab <\n。三"), st.text("ab <\n。三"))
def test_the_pieces_give_each_text_back(old, new):
    diff = word_diff(old, new)
    assert "".join(text for text, _ in diff.old) == old
    assert "".join(text for text, _ in diff.new) == new
    assert (old == new) == (not changed(diff.old + diff.new))


def test_a_difference_in_white_space_alone_is_marked():
    assert changed(word_diff("yes", "yes\n").new) == ["\n"]


def test_repetitive_text_is_matched_word_by_word():
    diff = word_diff("a b " * 2000, "a c " * 2000)
    assert (changed(diff.old), changed(diff.new)) == (["b"] * 2000, ["c"] * 2000)


@given(st.lists(st.sampled_from("abcd")), st.lists(st.sampled_from("abcd")))
def test_as_few_words_as_possible_are_marked(old, new):
    longest = [0] * (len(new) + 1)
    for word in old:
        above = longest.copy()
        for place, other in enumerate(new):
            grown = above[place] + (word == other)
            longest[place + 1] = max(grown, above[place + 1], longest[place])
    diff = word_diff(" ".join(old), " ".join(new))
    kept = [" ".join(text for text, flag in side if not flag).split() for side in diff]
    assert kept[0] == kept[1]
    assert len(kept[0]) == longest[-1]
