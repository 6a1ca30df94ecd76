from array import array

from hypothesis import given
from hypothesis import strategies as st

from mirgemm.engine.speculation.ngrams import Ngrams


@given(st.lists(st.integers(0, 2), min_size=1, max_size=40), st.lists(st.integers(0, 2), max_size=40))
def test_a_continuation_is_what_followed_the_tokens_that_it_says_it_matched(prompt, answer):
    ngrams = Ngrams(tokens := array("i", prompt), range(2, 5))
    for token in answer:
        tokens.append(token)
        if found := ngrams.continuation(3):
            text, pattern = bytes([*tokens, *found.tokens]), bytes([*tokens[-found.matched :], *found.tokens])
            assert found.matched >= 2 and text.find(pattern) < len(tokens) - found.matched


def test_a_passage_is_found_in_the_prompt_and_in_the_answer_after_the_table_has_grown():
    ngrams = Ngrams(tokens := array("i", range(1000, 3000)), range(2, 5))
    assert ngrams.continuation(3) is None
    for first, known in (1500, ()), (20_050, range(20_000, 20_100)), (1700, range(30_000, 40_000)):
        tokens.extend([*known, *range(first, first + 5)])
        assert ngrams.continuation(3) == ([first + 5, first + 6, first + 7], 5)


def test_a_passage_that_is_being_copied_is_followed_past_a_later_one_that_begins_alike():
    ngrams = Ngrams(tokens := array("i", [*range(100), *range(40, 60), 999, *range(20)]), range(2, 5))
    for token in range(20, 90):
        assert ngrams.continuation(2).tokens == [token, token + 1]
        tokens.append(token)


def test_a_pattern_goes_on_past_the_end():
    assert Ngrams(array("i", [9, 1, 2, 1, 2]), range(2, 5)).continuation(5).tokens == [1, 2, 1, 2, 1]
