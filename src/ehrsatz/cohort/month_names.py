"""Month names in other languages than English, and their translation to and from the English abbreviations."""

# ruff: noqa: RUF001
import polars as pl

MONTH_WORD = r"(\p{L}{3,}\.?)"
# Each spelling of the twelve months. No word stands for two months, so parsing needs no language.
SPELLINGS = [
    names.split()
    for names in (
        "Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec",
        "January February March April May June July August September October November December",
        "Jan. Feb. Mar. Apr. May Jun. Jul. Aug. Sep. Oct. Nov. Dec.",
        "Jan. Feb. March April May June July Aug. Sept. Oct. Nov. Dec.",
        "Jan Feb Mar Apr May Jun Jul Aug Sept Oct Nov Dec",
        # German
        "Januar Februar März April Mai Juni Juli August September Oktober November Dezember",
        "Jänner Februar März April Mai Juni Juli August September Oktober November Dezember",
        "Jan. Feb. März Apr. Mai Juni Juli Aug. Sept. Okt. Nov. Dez.",
        "Jan Feb Mär Apr Mai Jun Jul Aug Sep Okt Nov Dez",
        "Jan Feb Mrz Apr Mai Jun Jul Aug Sep Okt Nov Dez",
        # French
        "janvier février mars avril mai juin juillet août septembre octobre novembre décembre",
        "janvier fevrier mars avril mai juin juillet aout septembre octobre novembre decembre",
        "janv. févr. mars avr. mai juin juil. août sept. oct. nov. déc.",
        "jan fév mar avr mai juin juil aoû sep oct nov déc",
        # Spanish, Portuguese, Italian
        "enero febrero marzo abril mayo junio julio agosto septiembre octubre noviembre diciembre",
        "ene. feb. mar. abr. may. jun. jul. ago. sep. oct. nov. dic.",
        "janeiro fevereiro março abril maio junho julho agosto setembro outubro novembro dezembro",
        "jan. fev. mar. abr. mai. jun. jul. ago. set. out. nov. dez.",
        "gennaio febbraio marzo aprile maggio giugno luglio agosto settembre ottobre novembre dicembre",
        "gen feb mar apr mag giu lug ago set ott nov dic",
        # Dutch, Swedish, Danish, Norwegian
        "januari februari maart april mei juni juli augustus september oktober november december",
        "jan. feb. mrt. apr. mei jun. jul. aug. sep. okt. nov. dec.",
        "januari februari mars april maj juni juli augusti september oktober november december",
        "januar februar marts april maj juni juli august september oktober november december",
        "jan. feb. mar. apr. maj jun. jul. aug. sep. okt. nov. dec.",
        "januar februar mars april mai juni juli august september oktober november desember",
        "jan. feb. mar. apr. mai jun. jul. aug. sep. okt. nov. des.",
        # Polish, Russian
        "stycznia lutego marca kwietnia maja czerwca lipca sierpnia września października listopada grudnia",
        "styczeń luty marzec kwiecień maj czerwiec lipiec sierpień wrzesień październik listopad grudzień",
        "sty lut mar kwi maj cze lip sie wrz paź lis gru",
        "января февраля марта апреля мая июня июля августа сентября октября ноября декабря",
        "январь февраль март апрель май июнь июль август сентябрь октябрь ноябрь декабрь",
        "янв. февр. мар. апр. мая июн. июл. авг. сент. окт. нояб. дек.",
        "янв фев мар апр май июн июл авг сен окт ноя дек",
        # Turkish, Indonesian
        "Ocak Şubat Mart Nisan Mayıs Haziran Temmuz Ağustos Eylül Ekim Kasım Aralık",
        "Oca Şub Mar Nis May Haz Tem Ağu Eyl Eki Kas Ara",
        "Januari Februari Maret April Mei Juni Juli Agustus September Oktober November Desember",
        "Jan Feb Mar Apr Mei Jun Jul Agu Sep Okt Nov Des",
    )
]
ENGLISH_ABBREVIATIONS, ENGLISH_NAMES = SPELLINGS[:2]
ABBREVIATION_BY_WORD = {
    name.lower().rstrip("."): abbreviation
    for names in SPELLINGS
    for name, abbreviation in zip(names, ENGLISH_ABBREVIATIONS, strict=True)
}


def translate_to_english(text: pl.Expr) -> pl.Expr:
    """Replace the first word of `text` with its English abbreviation, if it names a month."""
    text = text.str.replace(r"^1(er|[º°]) ", "1 ")  # the first of a month is an ordinal in French and Italian
    word = text.str.extract(MONTH_WORD).str.to_lowercase().str.strip_chars_end(".")
    abbreviation = word.replace_strict(ABBREVIATION_BY_WORD, default=None, return_dtype=pl.String)
    return pl.when(abbreviation.is_null()).then(text).otherwise(text.str.replace(MONTH_WORD, abbreviation))


def translate_from_english(text: pl.Expr, month_names: list[str]) -> pl.Expr:
    return text.str.replace_many(dict(zip(ENGLISH_ABBREVIATIONS, month_names, strict=False)))
