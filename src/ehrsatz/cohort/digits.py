"""Digits and signs outside ASCII."""

import polars as pl

ZERO_DIGITS = "\uff10\u0660\u06f0\u0966\u09e6\u0e50"  # full-width, Arabic, Persian, Devanagari, Bengali, Thai
_DIGITS = {chr(ord(zero) + value): str(value) for zero in ZERO_DIGITS for value in range(10)}
_SIGNS = {chr(ord(sign) + 0xFEE0): sign for sign in "+,-./:%()"} | {"\u066b": ".", "\u066c": ",", "\u3000": " "}
NON_ASCII_DIGIT = f"[{''.join(_DIGITS)}]"


def convert_to_ascii(text: pl.Expr) -> pl.Expr:
    return text.str.replace_many(_DIGITS | _SIGNS)


def convert_from_ascii(text: pl.Expr, zero_digit: str) -> pl.Expr:
    return text.str.replace_many({str(value): chr(ord(zero_digit) + value) for value in range(10)})
