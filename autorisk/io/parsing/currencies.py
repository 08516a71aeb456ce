"""Currency symbols, and the patterns that match a currency next to an amount."""

import re

# Space-separated symbols, and the ISO 4217 codes (and RMB) that each of them can denote.
_CODES_BY_SYMBOL_GROUP = {
    "$": "USD CAD AUD NZD SGD HKD TWD MXN ARS CLP COP BRL",
    "US$ U$": "USD",
    "R$": "BRL",
    "€": "EUR",
    "£": "GBP EGP",
    "¥ ￥": "CNY RMB JPY",
    "元": "CNY RMB TWD",
    "円": "JPY",
    "₩ 원": "KRW",
    "₹": "INR",
    "Rs ₨": "INR PKR LKR NPR",
    "Tk ৳": "BDT",
    "Rp": "IDR",
    "RM": "MYR",
    "₱ Php": "PHP",
    "฿ บาท": "THB",
    "₫ đ": "VND",
    "KSh Ksh Kshs KShs Kes": "KES",
    "TSh Tsh": "TZS",
    "USh Ush": "UGX",
    "₦": "NGN",
    "₵ GH₵ GH¢": "GHS",
    "R": "ZAR",
    "FCFA CFA": "XOF XAF",
    "S/": "PEN",
    "Bs": "BOB VES",
    "kr Kr": "SEK NOK DKK ISK",
    "Fr": "CHF",
    "zł": "PLN",
    "Kč": "CZK",
    "Ft": "HUF",
    "lei Lei": "RON MDL",
    "лв": "BGN",
    "₽ руб р": "RUB BYN",
    "₴ грн": "UAH",
    "₸ тг": "KZT",
    "₺ TL": "TRY",
    "₪": "ILS",
    "د.إ": "AED",
    "ر.س": "SAR",
}
_CODES_BY_SYMBOL = {
    symbol: set(codes.split()) for symbols, codes in _CODES_BY_SYMBOL_GROUP.items() for symbol in symbols.split()
}
_SYMBOLS_IN_TEXT = "Tshs Ushs Shs GHC Birr Dhs SR QR KD MT ريال ریال دينار درهم جنيه جم دولار تومان"
CURRENCY_SYMBOLS = frozenset([*_CODES_BY_SYMBOL, *_SYMBOLS_IN_TEXT.split()])
# In free text, three capital letters are a currency only if they are one of these, unlike `OTP` or `REF`.
_OTHER_CODES = """AFN ALL AMD AOA AZN BAM BHD BIF BND BWP CDF CRC DJF DOP DZD ETB FJD GEL GMD GNF GTQ HNL HTG IQD IRR
    JMD JOD KGS KHR KWD LAK LBP LRD LSL LYD MAD MGA MKD MMK MNT MOP MUR MVR MWK MZN NAD NIO OMR PAB PGK PYG QAR RSD RWF
    SCR SDG SLE SOS SSP SYP SZL TJS TMT TND TTD UYU UZS XCD YER ZMW ZWG"""
ISO_CURRENCY_CODES = frozenset(_OTHER_CODES.split()).union(*_CODES_BY_SYMBOL.values())
_SYMBOL_PATTERN = "|".join(re.escape(symbol) for symbol in sorted(_CODES_BY_SYMBOL, key=len, reverse=True))
CURRENCY_PATTERN = rf"(?:[A-Z]{{0,2}}\p{{Sc}}|[A-Z]{{3}}|(?:{_SYMBOL_PATTERN})\.?)"
CURRENCY_CAPTURE_PATTERN = rf"(?P<symbol>[A-Z]{{0,2}}\p{{Sc}}|FCFA|[A-Z]{{3}}|{_SYMBOL_PATTERN})"


def get_currency_codes(symbol: str) -> set[str]:
    """Return the currency codes that `symbol` can denote. A code or an unknown symbol denotes itself."""
    return _CODES_BY_SYMBOL.get(symbol, {symbol})
