"""Written text into spoken words."""

import random
import subprocess
import sys

import pytest

from duplex.backends.tts.clauses import Clauses
from duplex.options import SessionOptions
from duplex.text.locales import load_language
from duplex.text.reader import Reader
from duplex.text.tokens import MAX_CHARACTERS, Tokens

PHONE = "four one five, five five five, zero one three two"
THOUSAND = "one thousand two hundred fifty"
OVERDRAWN = "minus seven dollars and twenty-five cents"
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
    "Your refund is 49,90 EUR.": "Your refund is forty-nine euros and ninety cents.",
    "EUR 1.250,50": f"{THOUSAND} euros and fifty cents",
    "1\u202f250,50 €": f"{THOUSAND} euros and fifty cents",
    "CHF 1'250, 49,- €": f"{THOUSAND} Swiss francs, forty-nine euros",
    "1.250.000 EUR": "one million two hundred fifty thousand euros",
    "€1,5 million, 2,5%": "one point five million euros, two point five percent",
    "€1,50-€2,50": "one euro and fifty cents to two euros and fifty cents",
    "1.250 EUR, options 1,2": "one point two five zero euros, options one, two",
    "$5 365 days, €5 100%": "five dollars three hundred sixty-five days, five euros one hundred percent",
    # Signs
    **dict.fromkeys(("$-7.25", "–$7.25", "−$7.25", "$ -7.25", "$7.25-", "-7,25 $", "**$‑7.25**"), OVERDRAWN),
    "It is - $7.25. Tea - $2": f"It is {OVERDRAWN}. Tea— two dollars",
    "7.25 USD-, 7€-": "minus seven US dollars and twenty-five cents, minus seven euros",
    "USD -7, -EUR 7, $-.50": "minus seven US dollars, minus seven euros, minus fifty cents",
    "$-5 million, -$5-$9": "minus five million dollars, minus five dollars to nine dollars",
    "x=-5, -1/2, -5--2, -2,5": "x equals minus five, minus one half, minus five to minus two, minus two point five",
    # Letters and codes
    "That is K-A-R-A-N.": "That is K, A, R, A, N.",
    "a-n-n-a or A N A": "A, N, N, A, or A, N A",
    "A as in apple. A plan A is A1": "A, as in apple. A plan A, is A, one",
    "Your postcode is LS6 3AS.": "Your postcode is L S six three, A, S.",
    "N1 4GB, LS6 2ND, 4GB": "N one four G B, L S six two N D, four gigabytes",
    "Flat 2M, 14 Mill Lane.": "Flat two M, fourteen Mill Lane.",
    "Apt. 4L, seat 12a, 2M users": "apartment four L, seat twelve A, two M users",
    "X7K92B, CAD-123, IN-20-X": "X seven K nine two B, C, A, D one two three, I N, two zero, X",
    "The reference is QUIZ, code ob12it": "The reference is Q U I Z, code O B one two I T",
    "J-O N-G, postcode 1012 AS": "J, O, N, G, postcode one zero one two A, S",
    "2L Mill Lane, 2L": "two L Mill Lane, two liters",
    "Bring: - 2 towels, digits 1-9": "Bring:— two towels, digits one to nine",
    "Last four of your SSN: 6789": "Last four of your SSN: six seven eight nine",
    "COVID-19, SAVE20": "COVID nineteen, SAVE twenty",
    # Cards and accounts
    "The last four digits are 4821.": "The last four digits are four eight two one.",
    "The last 4 of your card are 4200": "The last four of your card are four two zero zero",
    "A card ends in 2019. A lease ends in 2019": "A card ends in two zero one nine. A lease ends in twenty nineteen",
    "ending in 4821 or 1234": "ending in four eight two one or one two three four",
    "****4821, •••• 4821, x4821": "four eight two one, four eight two one, four eight two one",
    "sort code 20-45-67, PIN 48 21": "sort code two zero, four five, six seven, PIN four eight, two one",
    "The code is 12 digits long": "The code is twelve digits long",
    "The limit on your card is 250": "The limit on your card is two hundred fifty",
    "Your card expires 09/28.": "Your card expires September twenty twenty-eight.",
    "Visa, valid thru 10/30": "Visa, valid thru October twenty thirty",
    "It expires on 09/28, or 12/25": "It expires on oh nine slash twenty-eight, or twelve slash twenty-five",
    "Your card is due on 09/28": "Your card is due on September twenty-eighth",
    "Your IBAN is DE44 5001 0517 5407 3249 31.": "Your IBAN is D E four four, five zero zero one, zero five one seven, "
    "five four zero seven, three two four nine, three one.",
    "GB29 NWBK 6016 13 is it": "G B two nine, N W B K, six zero one six, one three is it",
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
    "007, XK4471, B12": "zero zero seven, X K four four seven one, B twelve",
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
    "Cuesta 120,50 € el 03/04/2027, Dr. Ruiz: 5 km, 15%": "Cuesta ciento veinte euros con cincuenta "
    "el 3 de abril de 2027, Dr. Ruiz: 5 km, 15%",
    "Es sind 1.000.000 am 03.04.2027 um 9:30": "Es sind un millón am 3 de abril de 2027 um 9:30",
    "**Hola** 😊 [la web](https://x.es/a) o https://www.x.es/a?b=1.": "Hola la web o x.es.",
    "Llame al 415-555-0132, pulse *": "Llame al 4 1 5, 5 5 5, 0 1 3 2, pulse *",
    "价格是120元。谢谢": "价格是120元。 谢谢",
}
NUMBERS = {
    ("de", "Ihr Termin ist am 3. Oktober."): "Ihr Termin ist am dritten Oktober.",
    ("de", "Der 1. Mai. Montag, 3. Okt. 2027"): "Der erste Mai. Montag, dritter Oktober 2027",
    ("de", "vom 3. bis 5. Mai in der 2. Etage"): "vom dritten bis fünften Mai in der zweiten Etage",
    ("de", "am 03.04.2027 um 9:30 Uhr, am 3.10."): "am dritten April 2027 um neun Uhr 30, am dritten zehnten.",
    ("de", "Es sind 3. Drücken Sie die 1. Danke"): None,
    ("de", "7,25 EUR-"): "minus sieben Euro fünfundzwanzig",
    ("de", "1 €, €-7.25, 49,- Euro"): "ein Euro, minus sieben Euro fünfundzwanzig, neunundvierzig Euro",
    ("de", "2,5 Mio. Euro, –5 °C"): "2,5 Millionen Euro, minus 5 °C",
    ("de", "Der Code ist 4821, DE44 5001 31"): "Der Code ist 4 8 2 1, D E 4 4, 5 0 0 1, 3 1",
    ("es", "Son 1250500 pesos."): "Son un millón doscientos cincuenta mil quinientos pesos.",
    ("es", "$2000001, 2,000,001 habitantes"): "dos millones un $, dos millones uno habitantes",
    ("es", "Llame al 5551234 para más"): "Llame al 5 5 5, 1 2 3 4 para más",
    ("es", "912 345 678"): "9 1 2, 3 4 5, 6 7 8",
    ("es", "-7,25 €, -5 grados, el 1.º"): "menos siete euros con veinticinco, menos 5 grados, el primero",
    (
        "fr",
        "1\u202f250,50 €, 12 500 places",
    ): "mille deux cent cinquante euros cinquante, douze mille cinq cents places",
    ("fr", "la 2e, le 01/04/2027 à 1h30"): "la deuxième, le premier avril 2027 à une heure 30",
    ("fr", "06 12 34 56 78"): "0 6, 1 2, 3 4, 5 6, 7 8",
    ("pl", "-2 zł, 5 zł"): "minus dwa złote polskie, pięć złotych polskich",
    ("pt", "-R$ 2,5 milhões"): "menos 2,5 milhões Reais brasileiros",
    ("sv", "2027-03-01"): "första mars 2027",
    ("ja", "合計は１，２５０円です。"): "合計は1250円です。",
    ("ja", "残高は－５円、１０：３０、3日-5日"): "残高はマイナス5円、 10:30、 3日-5日",
    ("zh", "共1，250元，房间101，202"): "共1250元， 房间101，202",
    ("de", "Ihr 2. Termin, Ihre 3. Rate, zum 100. Mal"): "Ihr zweiter Termin, Ihre dritte Rate, zum einhundertsten Mal",
    ("de", "Die Karte endet auf 4821"): "Die Karte endet auf 4 8 2 1",
    ("es", "1,250.50 pesos, número 1250500"): "1250,50 pesos, número 1 2 5, 0 5 0 0",
    ("ko", "-5 km"): None,
    ("xx", "-5 €, 3. Mai"): None,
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
    "$ 5 each": "five dollars each",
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


@pytest.mark.parametrize(("language", "text"), NUMBERS, ids=ascii)
def test_numbers_are_read_in_the_calls_language(language, text):
    check(text, NUMBERS[language, text], language=language)


@pytest.mark.parametrize(
    ("language", "text"),
    [("de", "Ihr Termin ist am 3. Oktober."), ("ja", "合計は１，２５０円です。"), (None, "合計は１，２５０円です。")],
)
def test_no_clause_ends_inside_a_number(language, text):
    clauses, taken = Clauses(Reader(SessionOptions(language=language))), []
    for count, character in enumerate(text, 1):
        clauses.add(character, final=count == len(text))
        taken.append("".join(word.written for word in clauses.take(hurry=False)))
    assert list(filter(None, taken)) == [f" {text}"]


@pytest.mark.parametrize(("text", "count"), [("K-A-R-A-N", 2), ("LS6 3AS", 1), ("Seat 2A is", 1), ("AA12 to A7", 3)])
def test_espeak_says_each_letter_a_by_its_name(text, count):
    espeak = pytest.importorskip("piper.phonemize_espeak").EspeakPhonemizer()
    words = "".join(map("".join, espeak.phonemize("en-us", aloud(read(text))))).replace(",", " ").split()
    assert words.count("ˈeɪ") == count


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
    parts = [word for text in (*ENGLISH, *OTHER, *PRONOUNCED, *(text for _, text in NUMBERS)) for word in text.split()]
    parts += [*"0123456789$-/:.,*#[]()%²½٣\0İß。|", "](", "00", "9" * 30, "th", "&#0;", *[" "] * 150, *["\n"] * 15]
    for _ in range(3000):
        text = "".join(rng.choices(parts, k=rng.randint(1, 14)))
        options = {
            "language": rng.choice(["en", "en", "en", "de", "fr", "ja"]),
            "pronounce": rng.choice([{}, PRONOUNCE]),
        }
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


def test_without_locale_data_an_amount_is_left_to_the_voice(monkeypatch):
    monkeypatch.setitem(sys.modules, "babel", None)
    monkeypatch.setattr("duplex.text.reader.load_language", load_language.__wrapped__)
    check("Es sind -7,25 € am 03.04.2027", None, language="de")
