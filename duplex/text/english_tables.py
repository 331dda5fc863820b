"""What English says for currencies, units, abbreviations and symbols."""

from typing import NamedTuple


class Noun(NamedTuple):
    one: str
    many: str


def _table(text: str) -> dict[str, str]:
    """From entries such as `km KM = kilometer`, with semicolons between them."""
    entries = (entry.rsplit(" = ", 1) for entry in text.split(";"))
    return {written: spoken.strip() for forms, spoken in entries for written in forms.split()}


def _nouns(text: str) -> dict[str, Noun]:
    """A noun is `foot/feet`, or has a `+` where its plural takes an s."""
    return {
        written: Noun(*spoken.split("/")) if "/" in spoken else Noun(spoken.replace("+", ""), spoken.replace("+", "s"))
        for written, spoken in _table(text).items()
    }


CURRENCIES = _nouns("""
    $ = dollar+; US$ USD = US dollar+; C$ CA$ CAD = Canadian dollar+; A$ AU$ AUD = Australian dollar+;
    NZ$ NZD = New Zealand dollar+; HK$ HKD = Hong Kong dollar+; S$ SGD = Singapore dollar+; € EUR = euro+;
    £ GBP = pound+; ¥ JPY = yen; CN¥ CNY RMB = yuan; ₹ INR Rs = rupee+; ₩ KRW = won; ₽ RUB = ruble+;
    CHF = Swiss franc+; R$ BRL = real/reais; MX$ MXN = Mexican peso+; ₱ = peso+; ₪ ILS = shekel+; ₺ = lira;
    ₦ NGN = naira; ₴ UAH = hryvnia+; ₫ VND = dong; ฿ THB = baht; PLN = zloty; ZAR = rand; AED = dirham+;
    SEK = Swedish krona/Swedish kronor; NOK = Norwegian krone/Norwegian kroner; DKK = Danish krone/Danish kroner;
    ₿ BTC = bitcoin; ¢ = cent+""")
# By the last word of a currency's name. One that is missing is read with a decimal point.
HUNDREDTHS = _nouns("""
    dollar euro rand = cent+; pound = penny/pence; rupee = paisa/paise; ruble = kopek+; franc = centime+;
    real peso = centavo+""")
SCALES = _table("""
    k K thousand = thousand; m M mn MM million = million; b B bn billion = billion; T tn trillion = trillion;
    hundred = hundred; lakh = lakh; crore = crore""")

UNITS = _nouns("""
    % = percent; ‰ = per mille; ° = degree+; °C ºC ℃ = degree+ Celsius; °F ºF ℉ = degree+ Fahrenheit;
    km = kilometer+; m = meter+; cm = centimeter+; mm = millimeter+; µm μm = micrometer+; nm = nanometer+;
    mi = mile+; yd yds = yard+; ft = foot/feet; in = inch/inches; sqft = square foot/square feet; ha = hectare+;
    kg kgs = kilogram+; g = gram+; mg = milligram+; µg μg mcg = microgram+; lb lbs = pound+; oz = ounce+;
    l L = liter+; ml mL = milliliter+; dl dL = deciliter+; gal = gallon+; tsp = teaspoon+; tbsp Tbsp = tablespoon+;
    ms = millisecond+; s sec secs = second+; min mins = minute+; h hr hrs = hour+; wk wks = week+; mo mos = month+;
    yr yrs = year+; mph MPH = mile+ per hour; kph kmh = kilometer+ per hour; mpg = mile+ per gallon;
    rpm = revolution+ per minute; bpm = beat+ per minute; fps = frame+ per second; psi = pound+ per square inch;
    kB KB = kilobyte+; MB = megabyte+; GB = gigabyte+; TB = terabyte+; kbps Kbps = kilobit+ per second;
    Mbps = megabit+ per second; Gbps = gigabit+ per second; Hz = hertz; kHz = kilohertz; MHz = megahertz;
    GHz = gigahertz; W = watt+; kW = kilowatt+; MW = megawatt+; Wh = watt hour+; kWh = kilowatt hour+; V = volt+;
    mA = milliamp+; mAh = milliamp hour+; Ω = ohm+; dB = decibel+; cal = calorie+; kcal = kilocalorie+;
    hp = horsepower; mmHg = millimeter+ of mercury; kPa = kilopascal+; hPa = hectopascal+; px = pixel+""")
WORDS_TOO = ("in", "s", "ha", "W", "V")  # so these are units only when they touch their number
POWERS = {"²": "square", "³": "cubic"}
FRACTIONS = _table("½ = 1/2; ⅓ = 1/3; ⅔ = 2/3; ¼ = 1/4; ¾ = 3/4; ⅕ = 1/5; ⅛ = 1/8; ⅜ = 3/8; ⅝ = 5/8; ⅞ = 7/8")

MONTHS = (
    *("January", "February", "March", "April", "May", "June"),
    *("July", "August", "September", "October", "November", "December"),
)
MONTH_NAMES = {form: month for month in MONTHS for form in (month, month[:3])} | {"Sept": "September"}
DAY_NAMES = _table("""
    Mon Monday = Monday; Tue Tues Tuesday = Tuesday; Wed Wednesday = Wednesday; Thu Thur Thurs Thursday = Thursday;
    Fri Friday = Friday; Sat Saturday = Saturday; Sun Sunday = Sunday""")

# These lead into a word, so their full stop never ends a sentence.
LEADING = _table("""
    Mr = Mister; Mrs = Missus; Ms = Miz; Prof = Professor; Mt = Mount; Capt = Captain; Sgt = Sergeant;
    Lt = Lieutenant; e.g E.g = for example; i.e I.e = that is; vs = versus; approx Approx = approximately;
    w/ = with; w/o = without; c/o = care of; incl = including; excl = excluding""")
TITLES = _table("Rev = Reverend; Gen = General; Gov = Governor; Sen = Senator; Rep = Representative; Ft = Fort")
TRAILING = _table("""
    etc = et cetera; Jr = Junior; Sr = Senior; Inc = Incorporated; Ltd = Limited; Corp = Corporation; Ave = Avenue;
    Blvd = Boulevard; Rd = Road; Ln = Lane; Hwy = Highway; Pkwy = Parkway; Dept dept = department;
    appt Appt = appointment; N/A n/a = not applicable; and/or = and or; 24/7 = twenty-four seven; sq = square;
    fl = fluid; 401k 401(k = four oh one K; Ph.D PhD = P H D""")
BEFORE_A_NAME = {"Dr": "Doctor", "St": "Saint"}
AFTER_A_NAME = {"Dr": "Drive", "St": "Street"}
BEFORE_A_NUMBER = _table("""
    No = number; Nos = numbers; ext Ext = extension; Apt apt = apartment; Ste = suite; Rm = room; Tel tel = telephone;
    p = page; pp = pages; Vol vol = volume; Fig fig = figure; Ch ch = chapter; Ref ref = reference""")

SYMBOLS = _table("""
    # = pound; * = star; & = and; @ = at; % = percent; + = plus; = == = equals; < = less than; > = greater than;
    ≤ <= = less than or equal to; ≥ >= = greater than or equal to; ≠ != = is not equal to; ≈ ~ = about;
    ± +/- = plus or minus; × = times; ÷ = divided by; − = minus; / = slash; \\ = backslash; ^ = caret;
    ° = degrees; § = section; √ = the square root of; π = pi; ∞ = infinity; ² = squared; ³ = cubed; № = number;
    → -> => = to; $ = dollar; € = euro; £ = pound; ¥ = yen; ₹ = rupee""")
BETWEEN_NUMBERS = _table("* x · = times; / = divided by; ^ ** = to the power of; - – = to")
IN_ADDRESSES = _table(". = dot; @ = at; - = dash; _ = underscore; + = plus; / = slash")
SIGNS = _table("- − – ‑ ‒ = minus; + = plus; ~ ≈ = about; < = less than; > = more than; ≤ = at most; ≥ = at least")

# After one of these, digits name something and count nothing.
LABELS = frozenset(
    _table("""
    code pin otp passcode password zip postcode id number no # extension ext room flight order account ticket card
    reference ref confirmation invoice booking tracking serial policy ending digits call dial text visa mastercard
    amex = label""")
)
