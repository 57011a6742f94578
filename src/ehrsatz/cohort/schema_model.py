"""The base class and the field types of every part of a schema."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict


def coerce_string_list(value: Any) -> list[str]:
    values = value if isinstance(value, list | tuple) else [] if value is None else [value]
    return [str(item) for item in values]


StringList = Annotated[list[str], BeforeValidator(coerce_string_list)]


class SchemaModel(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    def is_field_set(self, field: str) -> bool:
        return field in self.model_fields_set

    def apply_overrides(self, declared: Self) -> Self:
        return self.model_copy(update={field: getattr(declared, field) for field in declared.model_fields_set})
