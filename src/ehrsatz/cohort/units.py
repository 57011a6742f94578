"""The units that may be typed beside a number. Only these product constants are stored with a model."""

# ruff: noqa: RUF001
CURRENCY = r"[A-Z]{0,2}[$€£¥₹₩₽₺₪￥]|USD|EUR|GBP|CHF|CAD|AUD|SEK|NOK|DKK|JPY|CNY|INR|kr\.?|Rs\.?"

# Each quantity's units, with their spellings and the scale and offset that convert them to the first.
_CONVERSIONS: list[dict[str, tuple[float, float]]] = [
    {"kg kgs kilo kilos kilogram kilograms кг 公斤": (1, 0), "lb lbs pound pounds": (0.45359237, 0)},
    {"cm см 厘米": (1, 0), "m м": (100, 0), 'in inch inches "': (2.54, 0)},
    {"°c ºc ℃ degc": (1, 0), "°f ºf ℉ degf": (5 / 9, -160 / 9)},
    {"years year yrs yr y yo y/o jahre ans años anos anni jaar år lat лет года год 歳 才 岁 세": (1, 0)},
    {"% percent pct": (1, 0)},
]
_BASE_UNITS = (
    r"[kmcdnpfuµμ]?(g|l|m|mol|eq|iu|u|gy|bq|hz|s|kat|osm)[23²³]?|mcg|cc|oz|st|ft|mi|mm ?hg|cm ?h2o|kpa|k?cal|kj|bpm"
    r"|rpm|db|°|‰|ppm|secs?|seconds?|mins?|minutes?|h|hrs?|hours?|24 ?h|d|days?|wks?|weeks?|mo|months?|units?"
    r"|cells|copies|beats|breaths|tabs?|tablets?|puffs?|drops?|points?|pts|1[.,]73 ?m[2²]|x? ?10[\^*e]\d\d?|hpf"
    r"|zł|kč|руб|lei|tl"
    r"|tage?|wochen?|monate?|std|jours?|semaines?|mois|d[ií]as?|semanas?|meses|giorni|settimane|mesi|dagen|dagar"
    r"|г|мг|мл|л|мм|ммоль|дней|мес|日|日間|週|か月|ヶ月|分|回|円|元|天|周|个月|次|일|개월|원"
)
_SPELLINGS = "|".join(spellings.replace(" ", "|") for quantity in _CONVERSIONS for spellings in quantity)
UNIT_PATTERN = rf"(?i)^({CURRENCY}|{_SPELLINGS}|({_BASE_UNITS})?(/({_BASE_UNITS}))*)$"


def list_conversions(target_unit: str) -> dict[str, tuple[float, float]]:
    """Return the scale and offset that convert each unit of the same quantity to `target_unit`."""
    for quantity in _CONVERSIONS:
        factors = {unit: factor for spellings, factor in quantity.items() for unit in spellings.split()}
        if target_unit in factors:
            target_scale, target_offset = factors[target_unit]
            return {
                unit: (scale / target_scale, (offset - target_offset) / target_scale)
                for unit, (scale, offset) in factors.items()
            }
    return {}
