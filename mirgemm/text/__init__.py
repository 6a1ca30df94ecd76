"""Between text and tokens: tokenizers, chat templates, answers as they arrive, and grammars. No tensors."""
