"""What transcripts say about whose turn it is."""

import pytest

from duplex.turns.words import Ending, addresses_someone, ending, only_hails, picks_up, wants_the_floor

ENDINGS = {
    Ending.UNFINISHED: ["A table for, um.", "It was late and", "So what I have is...", "It's in the.", "Well, uhh"],
    Ending.DICTATED: [
        *("My number is 555.", "It's 415-555", "four one five", "9", "oh seven seven, double one.", "Forty, twelve."),
        *("It is spelled K.", "K. A.", "T as in tango.", "B for Bravo", "anna dot", "The one before is twenty one"),
    ],
    Ending.PART_DICTATED: ["My address is 12 Mill Lane.", "My e-mail is Anna Smith."],
    Ending.OPENER: ["Okay.", "Right, so.", "Hi.", "Hello, my name is Anna Smith."],
    Ending.CLOSER: ["That's all, thank you so much.", "Tuesday, please."],
    Ending.DOUBTFUL: ["I wanted to.", "We have"],
    Ending.PLAIN: [
        *("A table for two.", "At 7.", "At 10:30.", "It was $120.", "Yes.", "book a table", "", "Oh no."),
        *("I'll take the blue one.", "At 4 p.m.", "I can't.", "My e-mail is anna@example.com."),
    ],
    Ending.QUESTION: ["What is it for?", "Is it 555?", "几点？"],
}


@pytest.mark.parametrize(("text", "kind"), [(text, kind) for kind, texts in ENDINGS.items() for text in texts])
def test_endings(text, kind):
    assert ending(text) is kind


def test_english_words_do_not_hold_another_languages_turn_open():
    assert ending("Ich rufe morgen an.", "de") is Ending.PLAIN
    assert ending("Meine Nummer ist 030", "de") is Ending.DICTATED


@pytest.mark.parametrize(
    ("asked", "text", "kind"),
    [
        ("Thanks. What is your address?", "Twelve Mill Lane.", Ending.PART_DICTATED),
        ("Please spell your name.", "Kay.", Ending.PART_DICTATED),
        ("Is your address still the same?", "It is the same.", Ending.PLAIN),
        ("I have your address. What day suits you?", "Friday.", Ending.PLAIN),
        ("What is your name?", "My name is Anna.", Ending.PLAIN),
    ],
)
def test_the_agents_question_changes_what_is_whole(asked, text, kind):
    assert ending(text, asked=asked) is kind


def test_what_people_say_as_a_call_opens():
    hails, names = (
        ["Hello?", "Hi there.", "Yes, hello?", "Hallo!"],
        ["Anna Smith.", "Hello, this is Anna.", "Lee speaking"],
    )
    others = ["No.", "Now.", "Wait.", "Pardon?", "Operator!", "I lost my card.", "Hello, is that the bank?"]
    assert list(filter(picks_up, hails + names + others)) == hails + names
    assert list(filter(only_hails, hails + names + others)) == hails


def test_the_news_is_addressed_to_nobody():
    assert addresses_someone("And what about Friday?") and addresses_someone("I'd like a table.")
    assert not addresses_someone("The council has voted to repair the old bridge.") and not addresses_someone("")


@pytest.mark.parametrize(
    "text",
    ["", "Mm-hmm.", "Mhm", "Uh-huh.", "Okay!", "O.K.", "Yeah, yeah.", "Oh, I see.", "That’s right.", "Ja, genau."],
)
def test_agreement(text):
    assert not wants_the_floor(text)


@pytest.mark.parametrize(
    "text", ["No.", "Wait", "Huh?", "What?", "Sorry?", "Yeah, but", "Okay, stop.", "Not right.", "Tuesday.", "Nein"]
)
def test_objections_questions_and_anything_unknown(text):
    assert wants_the_floor(text)


@pytest.mark.parametrize(
    ("text", "wants"),
    [("Absol", False), ("Yeah, ye", False), ("That's ri", False), ("you", False), ("No", True), ("Can you", True)],
)
def test_speech_that_is_not_over_may_end_in_half_a_word(text, wants):
    assert wants_the_floor(text, whole=False) == wants


@pytest.mark.timeout(5)
def test_a_transcribers_loop_takes_no_time():
    assert wants_the_floor("No " + "m" * 20_000)
    assert not wants_the_floor("yeah " * 4000)
    assert ending("ok " * 6000 + "fine") is Ending.PLAIN
