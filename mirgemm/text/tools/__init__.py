"""Calls of tools. Each format is a file with a `ToolFormat`, and a place in the list here."""

from mirgemm.text.tokenizer import Tokenizer
from mirgemm.text.tools.format import ToolFormat
from mirgemm.text.tools.gemma4 import GEMMA4
from mirgemm.text.tools.harmony import HARMONY
from mirgemm.text.tools.hermes import HERMES
from mirgemm.text.tools.llama3 import LLAMA3
from mirgemm.text.tools.mistral import MISTRAL, MISTRAL_LIST
from mirgemm.text.tools.qwen_xml import QWEN_XML

# A format comes before any other whose signs it also has.
FORMATS = HARMONY, GEMMA4, QWEN_XML, HERMES, MISTRAL, MISTRAL_LIST, LLAMA3


def format_for(template: str, tokenizer: Tokenizer) -> ToolFormat:
    """The format that the chat template writes; else one whose marks are tokens; else the commonest."""
    written = (each for each in FORMATS if any(sign in template for sign in each.signs))
    known = (each for each in FORMATS if any(tokenizer.token_id(sign) in tokenizer.added for sign in each.signs))
    return next(written, None) or next(known, HERMES)
