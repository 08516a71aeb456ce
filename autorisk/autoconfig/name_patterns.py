"""Patterns that indicate a column's meaning by its name. They match the result of `tokenize_column_name`."""

import re


def compile_name_pattern(tokens: str, substrings: str = "") -> re.Pattern[str]:
    """Compile a pattern that matches any of the alternatives.

    Args:
        tokens: Space-separated regular expressions that must match at word boundaries.
        substrings: Space-separated regular expressions that may match anywhere, for compounds and Chinese names.
    """
    return re.compile("|".join([rf"\b(?:{'|'.join(tokens.split())})\b", *substrings.split()]))


# Data types.
ID = compile_name_pattern(
    r"ids? no nr num(?!.\w) number(?!.of) ref reference code key encoded upc sku ean token mcc zip uuid iban unnamed",
    "号 编码 nummer (?:user|customer|client|account|transaction|order)id",
)
CATEGORY = compile_name_pattern(
    "type kind category class status state channel year month week weekday hour", "类型 状态"
)
TIME = compile_name_pattern("time timestamp date datetime ts at dt fecha applied", "datum buchungstag 日期 时间")
DATE = compile_name_pattern("date fecha", "datum 日期")
DURATION = compile_name_pattern("duration length elapsed spent", "dauer 时长")
ZONE = compile_name_pattern("zone", "timezone")
AMOUNT = compile_name_pattern(
    "amount amt balance debit credit withdrawals? deposits? price value total sum gross net fee cost income salary "
    "quantity qty count paid monto importe valor montant",
    "betrag saldo 金额 余额",
)
FREE_TEXT = compile_name_pattern(
    "text body message memo description narration content title query", "zweck 商品 摘要 内容"
)
NUMERIC_ATTRIBUTE = compile_name_pattern("age score rating tenure limit")

# Users.
USER_BY_PRIORITY = [
    compile_name_pattern(
        "(?:user|customer|cust|client|cliente|account|acct|household|member|borrower|subscriber)(?:id|no)? uid",
        "用户 客户 账号 kunde konto",
    ),
    compile_name_pattern("applicant person card device sender caller msisdn"),
]
COUNTERPARTY = compile_name_pattern(
    "payee payer counter.?party beneficiary creditor debtor recipient receiver target destination dest to other",
    "对方 gegen",
)

# Times.
CUTOFF_BY_PRIORITY = [
    compile_name_pattern("as.?of cut.?off observation observed snapshot scored scoring reference"),
    compile_name_pattern("applied application apply app requested request submitted", "申请 antrag"),
    compile_name_pattern("decision decided granted approved approval originated origination disbursed issued?", "放款"),
]
INGESTION_TIME = compile_name_pattern("loaded known ingested inserted uploaded synced posted posting")
# Dates of something other than the row's creation, such as a loan's maturity.
LIFECYCLE_TIME = compile_name_pattern(
    "end due closed? closing expiry expires maturity default defaulted charged? written payoff repaid paid last next",
    "到期 还款",
)
UPDATE_TIME = compile_name_pattern("updated modified completed settled value exported extracted", "wertstellung valuta")
BIRTH_DATE = compile_name_pattern("birth dob born birthday birthdate", "出生 geburt")
TIMEZONE = compile_name_pattern("zone tz", "timezone 时区")

# Columns of sources.
SNAPSHOT = compile_name_pattern("apps? applist installed snapshot packages", "应用")
INSTALL_TIME = compile_name_pattern("install installed installation", "安装")
APP_UPDATE_TIME = compile_name_pattern("updated? used", "更新")
# Columns that change between snapshots although the item is the same.
SNAPSHOT_ATTRIBUTE = compile_name_pattern("version snapshot upload batch", "版本")
DEBIT = compile_name_pattern("debits? withdrawals? (?:paid|money).out outflow soll", "支出 借方")
CREDIT = compile_name_pattern("credits?(?!.limit) deposits? (?:paid|money).in inflow haben", "收入 贷方")

# Columns of the samples.
TARGET = compile_name_pattern(
    "default defaulted target(?!.(?:account|id|user)) label bad fraud churn y delinquent", "违约 逾期 标签"
)
OUTCOME = compile_name_pattern(
    "status outcome result final current latest closed dpd arrears collections? loss lgd recovery recovered "
    "written.?off write.?off charged?.?off",
    "状态",
)
PROTECTED = compile_name_pattern(
    "gender sex female male race ethnicity religion nationality age marital", "性别 年龄 民族 geschlecht"
)
SAMPLE_ID = compile_name_pattern("id no nr")
SAMPLE_WEIGHT = compile_name_pattern("sampl(?:e|ing).weight")
SPLIT = compile_name_pattern("test oot holdout split fold")
