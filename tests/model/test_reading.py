"""Written text into spoken words."""

import random
import subprocess
import sys

import pytest

from duplex.backends.tts.clauses import Clauses
from duplex.options import SessionOptions
from duplex.text.reader import Reader
from duplex.text.tokens import MAX_CHARACTERS, Tokens

PHONE = "four one five, five five five, zero one three two"
ENGLISH = {
    # Money
    "$120.50": "one hundred twenty dollars and fifty cents",
    "$1, $0.99, $1.01 or $5.00": "one dollar, ninety-nine cents, one dollar and one cent or five dollars",
    "£3.5 and €1,250": "three pounds and fifty pence and one thousand two hundred fifty euros",
    "¥5000, 20€, 99¢, -$5": "five thousand yen, twenty euros, ninety-nine cents, minus five dollars",
    "15.50 EUR, USD 40, Rs. 500": "fifteen euros and fifty cents, forty US dollars, five hundred rupees",
    "$5 million, $1.5B, $20k": "five million dollars, one point five billion dollars, twenty thousand dollars",
    "$10-$20 or $9.99/month": "ten to twenty dollars or nine dollars and ninety-nine cents per month",
    "a $5 bill, $3.999": "a five dollar bill, three point nine nine nine dollars",
    "$1234567": "one million two hundred thirty-four thousand five hundred sixty-seven dollars",
    "$5-10 million, 10-20 USD": "five to ten million dollars, ten to twenty US dollars",
    # Digits that name something
    "4155550132": PHONE,
    "415-555-0132.": f"{PHONE}.",
    "415.555.0132": PHONE,
    "415 555 0132": PHONE,
    "(415) 555-0132": "(four one five) five five five, zero one three two",
    "+1 415 555 0132": f"plus one, {PHONE}",
    "+14155550132": f"plus one, {PHONE}",
    "+44 20 7946 0958": "plus four four, two zero, seven nine four six, zero nine five eight",
    "4111 2222 3333": "four one one one, two two two two, three three three three",
    "Your code is 482913": "Your code is four eight two, nine one three",
    "ending in 4242, CA 94103": "ending in four two four two, CA nine four one zero three",
    "Order #1234, order 42, call 911": "Order number one two three four, order forty-two, call nine one one",
    "007, XK4471, B12": "zero zero seven, XK four four seven one, B twelve",
    "192.168.0.1, v2.0.1": "one hundred ninety-two dot one hundred sixty-eight dot zero dot one, "
    "version two point zero point one",
    # Numbers
    "1,000,000 or 2000000": "one million or two million",
    "3.14, .5, -7, 1.5M": "three point one four, point five, minus seven, one point five million",
    "100 200 300": "one hundred two hundred three hundred",
    "1st, 22nd, 103rd": "first, twenty-second, one hundred third",
    "15%, 2.5 %, 10-20%": "fifteen percent, two point five percent, ten to twenty percent",
    "500-1000, 3–5 days": "five hundred to one thousand, three to five days",
    "1 1/2, ¾, 2½, 9/10, 24/7": "one and a half, three quarters, two and a half, nine out of ten, twenty-four seven",
    # Dates and times
    "03/04/2027": "March fourth twenty twenty-seven",
    "25/12/2027, 2027-03-04": "December twenty-fifth twenty twenty-seven, March fourth twenty twenty-seven",
    "Tue, Mar. 4, 1905": "Tuesday, March fourth, nineteen oh-five",
    "4 March, the 4th of July, on 3/4": "the fourth of March, the fourth of July, on March fourth",
    "March 3-5, Mon-Fri": "March third to fifth, Monday to Friday",
    "the 1990s, 2020-2024": "the nineteen nineties, twenty twenty to twenty twenty-four",
    "in 1984, 1984 km": "in nineteen eighty-four, one thousand nine hundred eighty-four kilometers",
    "3:05pm, 9:00, 14:30": "three oh five PM, nine o'clock, fourteen thirty",
    "9:00 a.m. today, or 3 p.m. Thanks": "nine AM today, or three PM. Thanks",
    "9am-5pm, 9:00 AM - 5:00 PM": "nine AM to five PM, nine AM to five PM",
    "2027-03-04T15:30:00Z": "March fourth twenty twenty-seven at fifteen thirty UTC",
    "In March 20 people order 250 boxes": "In March twenty people order two hundred fifty boxes",
    # Units
    "1 kg, 500mg, 72°F, -5 °C": "one kilogram, five hundred milligrams, seventy-two degrees Fahrenheit, "
    "minus five degrees Celsius",
    "100km/h, 20 m², 12 sq ft": "one hundred kilometers per hour, twenty square meters, twelve square feet",
    "a 5 km run at 5 in the morning": "a five kilometer run at five in the morning",
    # Abbreviations
    "Call Dr. Lee at 12 Oak Dr. today": "Call Doctor Lee at twelve Oak Drive today",
    "on Elm St. near St. Mary's": "on Elm Street near Saint Mary's",
    "Mr. Ng, e.g. tea etc. Then Apt. 4": "Mister Ng, for example tea et cetera. Then apartment four",
    "No. 5 people came.": "No. five people came.",
    # Symbols
    "Press the # key, then 5 * 3": "Press the pound key, then five times three",
    'Press *, "#", *67 or 1#.': 'Press star, "pound", star six seven or one pound.',
    "#": "pound",
    "5*3, 2+2=4, 10 - 3 = 7": "five times three, two plus two equals four, ten minus three equals seven",
    "It is 5 - 10 days, 9 - 2, a*b": "It is five to ten days, nine minus two, a star b",
    "R&D, C++, C#, yes/no, x < 5": "R and D, C plus plus, C sharp, yes or no, x less than five",
    # Emoji, Markdown and addresses
    "Great 😊! 👍🏽 Bye👨‍👩‍👧 🇫🇷 ❤️ 1️⃣": "Great! Bye one",
    "See [our site](https://example.com/a_(b)?x=1).": "See our site.",
    '![A cat](cat.png "my cat") sat': "A cat sat",
    "**Note:** *5 minutes*, _now_, `x`, ~~no~~, **$5**.": "Note: five minutes, now, x, no, five dollars.",
    "## Plan\n\n- eat well\n* Sleep\n---\n> Done": "Plan. eat well. Sleep. Done",
    "| Day | Fee |\n|---|---|\n| One | $2 |": "Day, Fee, One, two dollars,",
    "A line that is\nwrapped": "A line that is wrapped",
    "https://www.example.com/help, a.io/x9Zk?q=1": "example dot com slash help, a dot io",
    f"At https://example.com/{'x1' * 300} now": "At example dot com now",
    f"[Here](https://example.com/{'x1' * 300}) now": "Here now",
    "jo.doe+1@mail-box.com.": "jo dot doe plus one at mail dash box dot com.",
    # Left alone
    "I don't know, O'Brien's well-known café (in the U.S.) is \"fine\"... isn't it?": None,
    "May I? Sun and rain. He sat in a min; I am us.": None,
}
OTHER = {
    "Cuesta 120,50 € el 03/04/2027, Dr. Ruiz: 5 km, 15%": None,
    "Es sind 1.000.000 am 03.04.2027 um 9:30": None,
    "**Hola** 😊 [la web](https://x.es/a) o https://www.x.es/a?b=1.": "Hola la web o x.es.",
    "Llame al 415-555-0132, pulse *": "Llame al 4 1 5, 5 5 5, 0 1 3 2, pulse *",
    "价格是120元。谢谢": "价格是120元。 谢谢",
}
PRONOUNCE = {"Nguyen": "win", "SQL": "sequel", "US": "you ess", "New York": "the city", "new york times": "the paper"}
PRONOUNCE |= {
    "C++": "see plus plus",
    "#": "hash",
    "Dr. Who": "the Doctor",
    "um": "",
    "$5": "a fiver",
    "東京": "とうきょう",
}
PRONOUNCED = {
    "**NGUYEN's**, (nguyen).": "win's, (win).",
    "SQL-based, for us in the US": "sequel-based, for us in the you ess",
    "New York Times, New York! New, York": "the paper, the city! New, York",
    "C++, # Dr. Who um $5 $6": "see plus plus, hash the Doctor a fiver six dollars",
    "nguyen@x.com 東京へ": "win at x dot com とうきょうへ",
}


def read(*pieces, **options):
    reader, words = Reader(SessionOptions(**options)), []
    for count, piece in enumerate(pieces, 1):
        reader.add(piece, final=count == len(pieces))
        words += iter(reader.next_word, None)
    assert len(reader) == 0
    return words


def aloud(words):
    return "".join(" " * word.is_audible + word.spoken for word in words).strip()


def check(text, spoken, **options):
    words = read(text, **options)
    assert aloud(words) == (spoken or text)
    assert "".join(word.written for word in words) == " " + " ".join(text.split())
    assert read(*text, "", **options) == words


@pytest.mark.parametrize("text", ENGLISH, ids=lambda text: ascii(text)[1:40])
def test_english_is_read_as_people_say_it(text):
    check(text, ENGLISH[text])


@pytest.mark.parametrize("text", OTHER, ids=ascii)
def test_other_languages_get_no_english_words(text):
    check(text, OTHER[text], language="es")


def test_another_script_gets_no_english_words_even_if_no_language_is_set():
    check("Это стоит 500 рублей", None)


@pytest.mark.parametrize("text", PRONOUNCED, ids=ascii)
def test_pronounce_comes_before_every_rule(text):
    check(text, PRONOUNCED[text], pronounce=PRONOUNCE)


def test_a_written_word_is_shown_only_once_its_last_spoken_word_begins():
    assert read("Pay $21.") == [("Pay", " Pay"), ("twenty-one", ""), ("dollars.", " $21.")]


@pytest.mark.parametrize(
    ("so_far", "spoken"),
    [
        ("Hello there ", "Hello there"),
        ("Hello the", "Hello"),
        ("It is $5, ", "It is five dollars,"),
        ("It is $5 ", "It is"),  # "million" may follow
        ("See [our new ", "See our new"),
        ("**Very good ", "Very good"),
    ],
)
def test_only_what_may_still_change_is_held_back(so_far, spoken):
    reader = Reader(SessionOptions())
    reader.add(so_far, final=False)
    assert aloud(list(iter(reader.next_word, None))) == spoken


def test_no_rule_looks_from_one_whole_text_into_the_next():
    reader = Reader(SessionOptions())
    reader.add("It is $5", final=True)
    reader.add("million thanks", final=True)
    assert aloud(list(iter(reader.next_word, None))) == "It is five dollars million thanks"


def test_any_text_in_any_pieces_gives_the_same_words_and_keeps_its_written_form():
    rng = random.Random(0)
    parts = [word for text in (*ENGLISH, *OTHER, *PRONOUNCED) for word in text.split()]
    parts += [*"0123456789$-/:.,*#[]()%²½٣\0İß。|", "](", "00", "9" * 30, "th", "&#0;", *[" "] * 150, *["\n"] * 15]
    for _ in range(1500):
        text = "".join(rng.choices(parts, k=rng.randint(1, 14)))
        options = {"language": rng.choice(["en", "en", "de"]), "pronounce": rng.choice([{}, PRONOUNCE])}
        cuts = sorted(rng.choices(range(len(text) + 1), k=4))
        words = read(text, **options)
        assert read(*map(text.__getitem__, map(slice, [0, *cuts], [*cuts, None])), **options) == words, text
        assert "".join(word.written for word in words).split() == text.split(), text


@pytest.mark.parametrize("unit", ["9", "1 ", "😊 ", "[", "](", "*", "1,", "a.", "$1-", "x ", "\n# ", "1.2"])
def test_one_clause_of_hostile_text_reads_only_a_little_of_it(unit, monkeypatch):
    parsed, parse = [], Tokens._parse
    monkeypatch.setattr(Tokens, "_parse", lambda *arguments: parsed.append(arguments[2]) or parse(*arguments))
    clauses = Clauses(Reader(SessionOptions(pronounce={"x": "y" * 10_000, "x " * 11 + "z": "z"})))
    clauses.add(unit * (20_000 // len(unit)), final=True)
    assert 0 < len(aloud(clauses.take(hurry=False))) + len(parsed) < 3 * MAX_CHARACTERS
    assert len(parsed) < 80 and max(map(len, parsed)) <= MAX_CHARACTERS


def test_without_the_library_the_voice_gets_the_figures():
    code = """
import sys
sys.modules["unicode_rbnf"] = None
from duplex.text.reader import Reader
from duplex.options import SessionOptions
(reader := Reader(SessionOptions())).add("Pay $21.", final=True)
print(*(word.spoken for word in iter(reader.next_word, None)))"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "Pay 21 dollars.\n"
