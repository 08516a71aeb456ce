"""Heuristic detection of personal data in column names, values and free text."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

# Five or more digits, optionally separated by spaces, dashes or brackets.
LONG_DIGIT_RUN_PATTERN = re.compile(r"\d(?:[\W_]{0,3}\d){4,}")

_MIN_SURNAME_RATE = 0.2  # The fraction of a word's occurrences that follow a first name or a title.
_MIN_FIRST_NAME_RATE = 0.5  # The fraction of a word's occurrences that precede a surname.

# Common first names that are neither ordinary words nor locations. A few matches identify a column of names.
_FIRST_NAMES = """
    aarav abdul abdullah adam ade adebayo agnieszka ahmad ahmed aisha alan alejandro aleksandr alex alexander ali alice
    amanda amina amit amy ana andrea andreas andrew andrzej angela anil anita ann anna anne anthony antonio arjun ashley
    ayse barbara ben betty bob boris brian budi carlos carmen carol catherine charles chen chinedu chloe chris
    christopher claire claudia daniel daniela david deborah deepak dewi diana diego dmitri donald dorothy edward elena
    elizabeth emeka emily emma eric eva fatima felix fernando francesca francisco gabriel gary george giovanni giuseppe
    greta hannah hans hassan heather helen henry hiroshi hugo ibrahim ines irina isabel ivan jacob james jane jason
    javier jean jeffrey jennifer jessica joao joe john jonas jonathan jorge jose josef joseph joshua josé joão juan
    julia julie karen karl katarzyna kenneth kevin kimberly klaus kwame laura lena leon liam linda lisa luca lucas lucia
    luis lukas manuel marco margaret maria marie mario marta martin mary maría matthew mehmet melissa michael michelle
    miguel mohamed mohammad mohammed monika muhammad mustafa nancy natalia ngozi nguyen nicholas nicole noah olga oliver
    olivia omar pablo patricia patrick paul pavel pedro peter petr petra pierre piotr pooja priya rachel rahul raj
    rajesh ravi rebecca richard robert roberto ronald ryan sabine samuel sandra sanjay sara sarah sergei sharon siti
    sophia sophie stefan stephanie stephen steven sunil susan thomas timothy tom ursula vijay wei william wolfgang yuki
    yusuf zainab"""
_SURNAME_PREFIXES = "|".join([*_FIRST_NAMES.split(), "mr", "mrs", "herr", "frau"])
_EMAIL_PATTERN = r"[\pL\d]@[\pL\d]"  # Also matches a payment address, such as anna@okbank.
# Seven digits of any script, a masked card number, or a hash.
_LONG_NUMBER_PATTERN = r"\p{Nd}(?:[^\pL\p{Nd}]{0,3}\p{Nd}){6}|[*xX•]{2}[ -]?\d{4}|[0-9a-fA-F]{16}"
_DATE_OR_RANGE_PATTERN = (
    r"^\d{4}-\d\d-\d\d$|^[(\[][-\d.]+, [-\d.]+[)\]]$|^\D?[\d,.]*0[01] ?(?:-|–|to) ?\D?[\d,.]*(?:00|99)$"
)
_NAME_PATTERN = rf"(?i)(?:^|\PL)(?:{_SURNAME_PREFIXES})\.?[ ._]\pL|(?:^|, ?)(?:{_SURNAME_PREFIXES})$"
_STREET_PATTERN = (
    r"(?i)\d\pL?,? (?:\pL+ ){1,3}(?:st|street|rd|road|ave|avenue|lane|drive|way|blvd|close|court)\b"
    r"|\pL(?:stra(?:ss|ß)e|str\.|weg|gasse|straat) ?\d|\b(?:rue|calle|rua|ulica|jalan) .*\d|[路街巷]\d+号"
)
_CHINESE_SURNAMES = "王李张刘陈杨黄赵吴周徐孙马朱胡郭何林罗高郑梁谢宋唐许韩邓冯曹彭曾肖田董潘袁蔡蒋余于杜叶程"
_CHINESE_NAME_PATTERN = rf"^[{_CHINESE_SURNAMES}][\p{{Han}}*]{{1,2}}$"

# These patterns are matched against the result of `tokenize_column_name`.
_CATEGORY_COLUMN_PATTERN = re.compile(
    r"\b(type|typ|tipo|kind|category|categories|cat|class|status|state|channel|currency|country|region|city|district"
    r"|department|dept|segment|brand|genre|group|level|tier|band|plan|method|operation|action|mcc|bank|model"
    r"|os|version|domain|provider)s?\b|kategorie|类型|类别|分类|状态|渠道"
)
_FREE_TEXT_COLUMN_PATTERN = re.compile(r"\b(message|text|body|query|comment|review|note|memo|description)s?\b")
_ITEM_COLUMN_PATTERN = re.compile(
    r"\b(product|item|article|sku|upc|ean|gtin|isbn|app|package|coupon|campaign|movie|film|game|song)s?\b|商品|应用"
    r"|\b(merchant|store|shop|terminal|branch|atm) ?(id|no|nr|code|number)\b"
)
_PERSON_COLUMN_PATTERN = re.compile(
    r"\b(payee|payer|counter ?party|beneficiary|creditor|debtor|sender|recipient|receiver|caller|callee|contact|peer"
    r"|friend|holder|owner|user|customer|client|member|borrower|guarantor|surname|address|street|e ?mail|phone|msisdn"
    r"|iban|ssn|passport|nombre|nome|nom|vorname|nachname)s?\b|^(name|to|from)$"
    r"|\b(first|last|full|given|family|user|nick|account) ?name\b|\b(account|acct|card) ?(id|no|nr|num|number)\b"
    r"|empf(ä|ae)nger|auftraggeber|inhaber|姓名|户名|对方|地址|电话|手机|账号|卡号"
)


def tokenize_column_name(column_name: str) -> str:
    """Split `column_name` into lower-case tokens joined by spaces: `payeeName` gives `payee name`."""
    separated_name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column_name)
    return " ".join(re.findall(r"[^\W_]+", separated_name)).lower()


def is_item_column(column_name: str) -> bool:
    """Return whether the name denotes products, apps or similar items, whose short numbers are not user ids."""
    return bool(_ITEM_COLUMN_PATTERN.search(tokenize_column_name(column_name))) and not is_person_column(column_name)


def is_person_column(column_name: str) -> bool:
    """Return whether the name denotes people, or their addresses or account numbers."""
    tokens = tokenize_column_name(column_name)
    *prefixes, suffix = _PERSON_COLUMN_PATTERN.split(tokens)
    if not prefixes:
        return False
    # `sender_country`, `user_query` and `type_of_customer` are attributes of people, not identifiers.
    return not (
        _CATEGORY_COLUMN_PATTERN.search(suffix)
        or _FREE_TEXT_COLUMN_PATTERN.search(suffix)
        or re.search("(type|kind) of", tokens)
    )


def find_personal_values(values: pa.Array) -> np.ndarray:
    """Return a mask of the strings that contain a long number, an e-mail address, a name or a street address."""
    has_long_number = match_regex(values, _LONG_NUMBER_PATTERN) & ~match_regex(values, _DATE_OR_RANGE_PATTERN)
    return (
        has_long_number
        | match_regex(values, _EMAIL_PATTERN)
        | match_regex(values, _NAME_PATTERN)
        | match_regex(values, _STREET_PATTERN)
    )


def has_many_names(values: pa.Array) -> bool:
    """Return whether so many of a column's distinct `values` are names or streets that the rest probably are too."""
    name_count = match_regex(values, f"{_STREET_PATTERN}|{_NAME_PATTERN}").sum()
    if name_count >= max(3, len(values) / 10):
        return True
    return bool(match_regex(values, _CHINESE_NAME_PATTERN).sum() >= max(3, len(values) / 2))


def remove_personal_words(texts: pa.Array, user_ids: pa.Array) -> pa.Array:
    """Return `texts` without `user_ids`, e-mail addresses and probable names. Words are split at whitespace."""
    word_lists = pc.utf8_split_whitespace(texts)
    # A spelling is a distinct raw word. A term is a distinct lower-case spelling without surrounding punctuation.
    spellings = word_lists.flatten().dictionary_encode()
    spelling_indices = spellings.indices.to_numpy()
    stripped_spellings = pc.replace_substring_regex(spellings.dictionary, r"^[^\pL\d]+|[^\pL\d]+$", "")
    term_indices = pc.utf8_lower(stripped_spellings).dictionary_encode().indices.to_numpy()[spelling_indices]
    term_counts = np.bincount(term_indices)

    is_capitalized = match_regex(stripped_spellings, r"^\p{Lu}")[spelling_indices]
    is_text_start = np.zeros(len(term_indices) + 1, bool)
    is_text_start[word_lists.offsets.to_numpy()] = True
    is_prefix = match_regex(spellings.dictionary, rf"(?i)(?:^|\PL)(?:{_SURNAME_PREFIXES})\.?$")[spelling_indices]
    follows_prefix = np.roll(is_prefix, 1) & is_capitalized & ~is_text_start[:-1]
    is_surname = np.bincount(term_indices, follows_prefix) > _MIN_SURNAME_RATE * term_counts
    # The surnames in turn identify first names that `_FIRST_NAMES` lacks.
    precedes_surname = np.roll(is_surname[term_indices], -1) & is_capitalized & ~is_text_start[1:]
    is_name = is_surname | (np.bincount(term_indices, precedes_surname) > _MIN_FIRST_NAME_RATE * term_counts)

    name_or_email_pattern = rf"(?i)(?:^|\PL)(?:{_SURNAME_PREFIXES})(?:\PL|$)|{_EMAIL_PATTERN}"
    has_name_or_email = match_regex(stripped_spellings, name_or_email_pattern)
    # Numbers are exempt because the tokenizer never stores their digits.
    is_user_id = match_user_ids(stripped_spellings, user_ids) & ~match_regex(stripped_spellings, r"^(\d+|.)$")
    is_personal = (has_name_or_email | is_user_id)[spelling_indices] | is_name[term_indices]
    redacted = pc.if_else(pa.array(is_personal), "", word_lists.flatten())
    return pc.binary_join(type(word_lists).from_arrays(word_lists.offsets, redacted), pa.scalar(" ", redacted.type))


def match_user_ids(values: pa.Array, user_ids: pa.Array) -> np.ndarray:
    """Return a mask of the `values` that are in `user_ids`."""
    return pc.is_in(values, user_ids.cast(values.type)).to_numpy(zero_copy_only=False)


def match_regex(values: pa.Array, pattern: str) -> np.ndarray:
    """Return a mask of the strings that contain a match of the RE2 `pattern`. Nulls do not match."""
    return pc.match_substring_regex(values, pattern).fill_null(False).to_numpy(zero_copy_only=False)
