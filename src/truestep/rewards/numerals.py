"""Numbers as people, spreadsheets and models write them. Everything here takes linear time."""

import re
import struct
from dataclasses import dataclass, replace
from decimal import Decimal
from fractions import Fraction
from unicodedata import normalize

_MOST_CHARACTERS = 200  # of what becomes a fraction, as reducing one takes quadratic time
_SCALES = {"hundred": 2, "thousand": 3, "lakh": 5, "million": 6, "crore": 7, "billion": 9, "trillion": 12}
SCALE_WORDS = "|".join(_SCALES)
ARITHMETIC_WORDS = "plus|minus|times|divided|multiplied|over|more|less|fewer|squared|cubed|factorial|to"

_COMMA_GROUPS = r"[1-9]\d{0,2}(?:,\d{3}(?!\d))++|[1-9]\d?(?:,\d\d){1,8},\d{3}(?!\d)"  # the second is India's
_UNSIGNED = rf"""(?:
    (?:{_COMMA_GROUPS})(?:\.\d++)?
  | [1-9]\d{{0,2}}(?:[ ']\d{{3}}(?!\d))++(?:[.,]\d++)?
  | [1-9]\d{{0,2}}\.\d{{3}}(?:(?:\.\d{{3}}(?!\d))++(?:,\d++)?|,\d++)
  | (?<!\d,)(?<![(\[])\d++,\d++(?![,.]\d)
  | \d++(?:\.\d++)?
  | (?<![\w.])\.\d++
)"""
_POWER = r"10\ ?\^\ ?(?:\{[-+]?\ ?\d{1,3}\}|\([-+]?\d{1,3}\)|[-+]?\d{1,3}(?!\.?\d))"
_NUMBER = re.compile(
    rf"""
    (?P<minus>(?<![\w)}}%-])-)?  # after an operand it is a subtraction or a hyphen
    (?:
        (?:(?P<whole>\d++)\ ?)?\\frac\{{(?P<above>-?{_UNSIGNED})\}}\{{(?P<below>{_UNSIGNED})\}}
      | (?P<units>\d++)\ (?P<part>\d{{1,2}})/(?P<parts>\d++)
      | (?P<power>{_POWER})
      | (?P<left>{_UNSIGNED})
        (?:
            \.?/(?P<right>{_UNSIGNED})
          | [eE](?P<exponent>[-+]?\d{{1,3}}(?!\d))
          | \ ?(?:\\times|\\cdot|[\u00d7·⋅x*])\ ?(?P<factor>{_POWER})
        )?
    )
    (?:\ (?P<scale>(?i:{SCALE_WORDS}))s?\b)?
    """,
    re.VERBOSE,
)
_BEFORE = re.compile(r"(?:(?i:about|approximately) |[~≈] ?|\\approx ?)?(?:(?:USD|EUR|GBP|CHF|INR|Rs\.?|US|R) ?)?\+?")
_UNIT = re.compile(r"(?:[^\W\d_]|[ %°/().'\"·-]|(?<=[^\W\d_])\^(?:-?\d|\{-?\d\}))*+")
_NO_UNIT = re.compile(
    rf"\b(?:{ARITHMETIC_WORDS}|{SCALE_WORDS}|or|and|not|dozen|half|halves|thirds?|fourths?|fifths?|tenths?"
    r"|pi|sqrt|root|sin|cos|tan|log|ln)\b|π|^[ (]*+(?:[^\W\dmgshlLdKCFVWJNA\u0400-\uffff]\b(?![ .]\w)|-)"
)
_UNIT_POWER = re.compile(r"(?<=[A-Za-z}])\^(?:-?\d(?!\d)|\{-?\d\})")
_SIGNS = str.maketrans(
    dict.fromkeys("\u2212\u2010\u2011\u2012\u2013\u2014\ufe63\uff0d", "-")
    | dict.fromkeys("\u00a0\u2007\u2009\u202f", " ")
    | dict.fromkeys("\u200b\u200e\u200f\ufeff", "")
    | {"\u2019": "'", "\u2044": "/", "\uff0e": ".", "\uff05": "%", "\u066b": ".", "\u066c": ","}
    | {sign: "\\frac{{{}}}{{{}}}".format(*normalize("NFKC", sign).split("\u2044")) for sign in "¼½¾⅓⅔⅕⅖⅗⅘⅙⅚⅛⅜⅝⅞"}
)
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺", "0123456789-+")
_RESPELLINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"(?<=\d)\*\*(?=-?\d)", "^"),
        (r"\\?\$|[€£¥¢₠-₿]|\\! ?|\*\*|`|\\[()\[\]]|\\displaystyle", ""),
        (r"\\(?:text(?:bf|rm|it)?|math(?:rm|bf)|mbox) ?\{([^{}]*+)\}", r" \1"),
        (r"\^ ?(?:\\circ|\{\\circ\})", "°"),
        (r"(?:\\[,;: ]|\\quad|(?<=[\d ])~| ){2,}|\\[,;: ]|(?<=\d)~", " "),
        (r"(?<=\{) | (?=[{}])", ""),
        (r"\\(%)|\{(,)\}", r"\1\2"),
        (r"\\[dt]?frac ?(?:(\d)|\{([^{}]*+)\}) ?(?:(\d)|\{([^{}]*+)\})", r"\\frac{\1\2}{\3\4}"),
    )
]


@dataclass(frozen=True)
class Quantity:
    value: Decimal | Fraction
    spelling: str
    scale: int = 0
    """The power of ten that a word such as "million" adds."""
    unit: str = ""

    @property
    def scaled(self) -> Decimal | Fraction:
        if isinstance(self.value, Fraction):
            return self.value * Fraction(10) ** self.scale
        sign, digits, exponent = self.value.as_tuple()
        return Decimal((sign, digits, int(exponent) + self.scale))

    def equals(self, other: "Quantity") -> bool:
        """Units do not count, and "million" is one where the other has no such word."""
        if self.scale and other.scale:
            return self.scaled == other.scaled
        return _same(self.value, other.value) or self.scaled == other.scaled

    def __str__(self) -> str:
        return str(self.scaled) if isinstance(self.scaled, Fraction) else f"{self.scaled:f}"


def with_ascii_signs(text: str) -> str:
    if text.isascii():
        return text
    text = re.sub("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺]+", lambda raised: f"^{{{raised[0].translate(_SUPERSCRIPTS)}}}", text)
    return text.translate(_SIGNS)


def read_number(text: str) -> Quantity | None:
    """None unless all of `text` is one number, with at most a currency and a unit."""
    if text.isdecimal():
        return Quantity(Decimal(text), text)
    if "\n" in text.strip():
        return None
    text = _plain(text).strip().removesuffix(".")
    if text.startswith("- ") and text[-1] in "0123456789}":  # before words it is a list's bullet
        text = "-" + text[2:]
    before = _BEFORE.match(text)
    text = text[before.end() if before else 0 :]
    number = _NUMBER.match(text)
    unit = text[number.end() :] if number else ""
    if not number or not _is_unit(unit):
        return None
    quantity = _quantity(number)
    return replace(quantity, unit=unit.strip()) if quantity and unit else quantity


def first_number(text: str) -> Quantity | None:
    """Only if `text` starts with it."""
    number = _NUMBER.match(_plain(text).lstrip())
    return _quantity(number) if number else None


def last_number(text: str) -> Quantity | None:
    numbers = list(_NUMBER.finditer(_UNIT_POWER.sub("", _plain(text))))
    return _quantity(numbers[-1]) if numbers else None


def only_number(text: str) -> Quantity | None:
    """None for a list of guesses, and for an expression whose value is not the number in it."""
    text = _UNIT_POWER.sub("", _plain(text))
    numbers = list(_NUMBER.finditer(text))
    return _quantity(numbers[0]) if len(numbers) == 1 and not re.search(r"\\sqrt|\\pi|[√π]", text) else None


def decimal_mark(digits: str) -> str:
    """Empty if there is none. Where both readings are possible, as in 1,234 and 1.234, the English one holds."""
    if "," in digits and "." in digits:
        return max(",.", key=digits.rfind)
    if "," in digits:
        return "" if re.fullmatch(_COMMA_GROUPS, digits) else ","
    return "." if digits.count(".") == 1 else ""


def _is_unit(text: str) -> bool:
    """Words that leave the value of the number before them as it is."""
    if not _UNIT.fullmatch(text) or text.count("(") != text.count(")"):
        return False
    return bool(re.fullmatch(r" times| \([\w -]{3,}\)", text)) or not _NO_UNIT.search(text)


def _plain(text: str) -> str:
    """Without currency signs, emphasis and LaTeX's spacing."""
    text = with_ascii_signs(text)
    for pattern, replacement in _RESPELLINGS if re.search(r"[^\w.,-]", text) else ():
        text = pattern.sub(replacement, text)
    return text


def _quantity(number: re.Match[str]) -> Quantity | None:
    minus, scale = number["minus"] or "", _SCALES.get((number["scale"] or "").lower(), 0)
    above = _digits(number["above"] or number["part"] or number["left"] or "1")
    below = number["below"] or number["parts"] or number["right"]
    if not below:
        power = (number["power"] or number["factor"] or "^0").partition("^")[2]
        exponent = number["exponent"] or re.sub(r"[{}() ]", "", power)
        return Quantity(Decimal(f"{minus}{above}e{exponent}"), number[0], scale)
    if len(number[0]) > _MOST_CHARACTERS or not Decimal(_digits(below)):
        return None
    size = int(number["whole"] or number["units"] or 0) + Fraction(above) / Fraction(_digits(below))
    return Quantity(-size if minus else size, number[0], scale)


def _digits(spelled: str) -> str:
    if spelled.isdecimal():
        return spelled
    mark = decimal_mark(spelled.lstrip("-"))
    return "".join("." if sign == mark else sign for sign in spelled if sign == mark or sign not in " ',.")


def _same(one: Decimal | Fraction, other: Decimal | Fraction) -> bool:
    if one == other:
        return True
    if max(len(str(one)), len(str(other))) > _MOST_CHARACTERS:
        return False
    return abs(Fraction(one) - Fraction(other)) < max(_rounding(one), _rounding(other))


def _rounding(value: Decimal | Fraction) -> Fraction:
    """How far off a long decimal may be: programs write a third, or 0.1 + 0.2, with as many digits as they keep."""
    if isinstance(value, Fraction):
        return Fraction(0)
    digits, last_place = len(value.as_tuple().digits), int(value.as_tuple().exponent)
    if digits < 10 or last_place > -6:
        return Fraction(0)
    if digits >= 15 and abs(value) < 1e38 and struct.unpack("f", struct.pack("f", value))[0] == float(value):
        return abs(Fraction(value)) / 2**23  # it was stored in 32 bits
    return Fraction(10) ** max(last_place, value.adjusted() - 14)
