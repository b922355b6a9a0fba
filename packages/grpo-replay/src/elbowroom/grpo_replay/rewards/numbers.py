"""Finding the number that a completion gives as its answer."""

import re
from fractions import Fraction
from unicodedata import normalize

_LONGEST_NUMBER = 1000  # Python refuses to parse integers of many more characters than this.
_DECIMAL = r"(?:(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
# A minus straight after a word or a number is a hyphen or a subtraction. Commas group thousands.
_NUMBER = re.compile(
    r"(?P<sign>(?<![\w)])-[$\u20ac\u00a3]?)?"
    rf"(?:(?P<whole>\d+)(?: ?(?=\\frac)| (?=\d+/[1-9]))(?=\\frac\{{\d+\}}|\d+/))?"
    rf"(?:\\frac\{{(?P<top>-?{_DECIMAL})\}}\{{(?P<bottom>-?{_DECIMAL})\}}|(?P<value>{_DECIMAL}))"
    r"(?:[eE](?P<exponent>[-+]?\d{1,3})(?!\d)| ?\* ?10\^[{(]?(?P<power_of_ten>[-+]?\d{1,3})(?!\d)[})]?)?"
    r"(?:/(?P<divisor>[1-9]\d*(?:\.\d+)?))?"
    r"(?:\^[{(]?(?P<power>[-+]?\d{1,2})(?![\d.]\d|\d)[})]?)?",
    re.ASCII,
)
_SPELLINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"[\u2010-\u2013\u2212]", "-"),
        (r"\{,\}|,\\!", ","),
        (r"(?<=\d) / (?=\d)", "/"),
        (r"(?<=[A-Za-z])_\{?\d+\}?", ""),  # Drop a subscript.
        (r"(?<=\d)(?:\\[,!; ]|[\u2009\u202f])(?=\d{3}(?!\d))", ","),
        (r"\\(?=[$%])|\\[,!;]|\\left|\\right|\\displaystyle|\^\{?\\circ\}?", ""),
        (r"\\times|\\cdot|\u00d7|(?<=\d) x (?=10\^)", "*"),
        (r"\\[dt]?frac *(?:(\d)|\{ *([^{}]{0,100}?) *\}) *(?:(\d)|\{ *([^{}]{0,100}?) *\})", r"\\frac{\1\2}{\3\4}"),
        (r"(?<=[A-Za-z}])\^\{?-?\d\}?", ""),  # Drop a unit's power, as in m^2.
        (r"(?<![\w)] )(?<![\w)\n])- (?=[\d\\])", "-"),  # On a new line, it is a list's bullet.
    )
]
_RAISED = re.compile("[\u2070\u00b9\u00b2\u00b3\u2074-\u2079\u207b]+")
_VULGAR_FRACTION = re.compile("[\u00bc-\u00be\u2150-\u215e]")
_WORDS_IN_LATEX = re.compile(r"\\(?:text[a-z]*|math[a-z]+|mbox|boldsymbol|bm|q?quad|Omega|mu)\b")
_EQUALS = re.compile(r"(?<![<>!])=|\\approx\b|\u2248")
_SECOND_EQUATION = re.compile(r"=.*(?:[,;]\W*[A-Za-z]|\b(?:or|and)\b).*=", re.DOTALL)
# These make a number part of an expression when they come anywhere in its box, just before it, or just after it.
_SYMBOL = re.compile(r"\\(?!frac\{)[A-Za-z]|[<>=\u03c0\u221a\u00b1\u2260\u2264\u2265]|\b(?:sqrt|log|ln|sin|cos|tan)\b")
_OPERATOR_BEFORE = re.compile(r"[\w)}] *[-+*/^][ {(]*$|\b[a-z] *$")
_OPERATOR_AFTER = re.compile(r"[a-dfin-rt-z](?![A-Za-z])| +[nxyz]\b|[ )]*(?:[-+*^] *[\w({]|!|/ *[nxyz]\b)")
_INSIDE_EXPRESSION = re.compile(r"(?:(?:sqrt|\u221a) *[{(]?|\}\{|\\frac\{)$")
_BOX = re.compile(r"\\(?:boxed|fbox) *\{")


def last_box(text: str) -> str | None:
    r"""Return the content of the last `\boxed{}`, None if there is no box, or "" if it is never closed."""
    if not (boxes := list(_BOX.finditer(text))):
        return None
    start, depth = boxes[-1].end(), 1
    for brace in re.finditer(r"\\.|[{}]", text[start:]):
        if not (depth := depth + {"{": 1, "}": -1}.get(brace[0], 0)):
            return text[start : start + brace.start()]
    return ""


def final_number(text: str) -> Fraction | None:
    """Return the number in the last box, or with no box the text's last number.

    Return None if there is no such number, or if the box holds an expression or several numbers.
    """
    box = last_box(text)
    if box is None:
        plain = _plain(text)
    elif _SECOND_EQUATION.search(box[-_LONGEST_NUMBER:]):
        return None
    else:
        plain = _WORDS_IN_LATEX.sub(" ", _plain(_EQUALS.split(box)[-1].strip()))
    if not (matches := list(_NUMBER.finditer(plain))) or len((last := matches[-1])[0]) > _LONGEST_NUMBER:
        return None
    before, after = plain[max(last.start() - 20, 0) : last.start()], plain[last.end() :]
    if _INSIDE_EXPRESSION.search(before):
        return None
    if box is not None and (
        len(matches) > 1
        or "\\frac" in plain.replace(last[0], "")
        or _SYMBOL.search(plain)
        or _OPERATOR_BEFORE.search(before)
        or _OPERATOR_AFTER.match(after)
    ):
        return None  # It is an expression, or several guesses.
    return _value(last)


def expected_number(answer: object) -> Fraction:
    """Parse a row's answer: a number, or a worked solution with a box or a final `#### number`."""
    text = str(answer).rpartition("####")[2].strip()
    if last_box(text) is not None:
        value = final_number(text)
    elif re.fullmatch(r"-?0,\d+", text):  # No thousands start with 0, so that is a decimal comma.
        value = Fraction(text.replace(",", "."))
    else:
        match = _NUMBER.fullmatch(_plain(text).lstrip("+$\u20ac\u00a3").rstrip("%.$ "))
        value = None if match is None else _value(match)
    if value is None:
        raise ValueError(f"The answer {text[-80:]!r} is not a number. Write one like 1234.5 or 1,234.5.")
    return value


def _plain(text: str) -> str:
    """Rewrite Unicode and LaTeX spellings of numbers into the forms that `_NUMBER` matches."""
    text = _RAISED.sub(lambda match: "^{" + normalize("NFKC", match[0]) + "}", text)
    text = _VULGAR_FRACTION.sub(
        lambda match: "\\frac{" + normalize("NFKC", match[0]).replace("\u2044", "}{") + "}", text
    )
    for pattern, replacement in _SPELLINGS:
        text = pattern.sub(replacement, text)
    return re.sub(r"(?<![\d,.])0,(?=\d{3})", "0.", text)


def _value(match: re.Match[str]) -> Fraction | None:
    """Return the value of a match of `_NUMBER`, or None if it divides by zero."""

    def number(name: str, default: int) -> Fraction:
        return Fraction(match[name].replace(",", "")) if match[name] else Fraction(default)

    try:
        value = (number("value", 1) * number("top", 1) / number("bottom", 1)) ** int(number("power", 1))
        value *= Fraction(10) ** int(number("exponent", 0) + number("power_of_ten", 0))
        value = number("whole", 0) + value / number("divisor", 1)
    except ZeroDivisionError:
        return None
    return -value if match["sign"] else value
