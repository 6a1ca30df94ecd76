"""gpt-oss: a message `to=functions.NAME`, whose text is the arguments."""

from mirgemm.text.tools.format import Call, Schemas, ToolFormat, checked_call


def _parse(body: str, schemas: Schemas) -> list[Call]:
    header, _, arguments = body.partition("\n")
    recipient = header.removeprefix("to=")
    if not recipient.startswith("functions.") and recipient not in schemas:
        raise ValueError("The recipient is a built-in tool.")
    return [checked_call(recipient.removeprefix("functions."), arguments)]


HARMONY = ToolFormat(
    signs=("<|channel|>",),
    opener=None,
    marks=("<|channel|>", "<|constrain|>", "<|message|>"),
    parse=_parse,
    layout="<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS",
)
